"""What a branch sees in place of the image. Equal views share their work."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

NOISE_STEPS = 1000


@dataclass(frozen=True)
class View:
    seeded: ClassVar[bool] = False
    """Whether the view draws from its key, which comes from the image and the seed."""


@dataclass(frozen=True)
class WholeImage(View):
    """Every image token: what the full branch sees."""


@dataclass(frozen=True)
class NoImage(View):
    """The text alone."""


@dataclass(frozen=True)
class Edited(View):
    """The whole image, encoded again after a change to its pixels."""

    seeded: ClassVar[bool] = True

    def edit(self, pixels: Float[Array, "height width 3"], key: PRNGKeyArray) -> Float[Array, "height width 3"]:
        """Change one tile's normalised pixels."""
        raise NotImplementedError


@dataclass(frozen=True)
class Outliers(View):
    """The `count` best-ranked tokens of the whole-image tile, best first."""

    count: int

    def rank(self, saliency: Float[Array, " tokens"], key: PRNGKeyArray) -> Float[Array, " tokens"]:
        """A score for each token; the highest are kept. Must not depend on `count`."""
        return saliency


@dataclass(frozen=True)
class RandomPick(Outliers):
    seeded: ClassVar[bool] = True

    def rank(self, saliency: Array, key: PRNGKeyArray) -> Array:
        return jax.random.uniform(key, saliency.shape)


@dataclass(frozen=True)
class Noised(Edited):
    """The forward diffusion of VCD, up to and including `step`."""

    step: int

    @property
    def signal_share(self) -> float:
        rates = 1e-5 + (5e-3 - 1e-5) / (1 + np.exp(-np.linspace(-6, 6, NOISE_STEPS)))
        return float(np.prod(1 - rates[: self.step + 1]))

    def edit(self, pixels: Array, key: PRNGKeyArray) -> Array:
        share = self.signal_share
        return share**0.5 * pixels + (1 - share) ** 0.5 * jax.random.normal(key, pixels.shape)
