"""VCD (Leng et al., 2024): contrast against a noised picture."""

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from damro_jax.methods.api import Contrastive, Edited, View, require

NOISE_STEPS = 1000


@dataclass(frozen=True)
class Noised(Edited):
    """Forward diffusion, up to and including `step`."""

    step: int

    @property
    def signal_share(self) -> float:
        rates = 1e-5 + (5e-3 - 1e-5) / (1 + np.exp(-np.linspace(-6, 6, NOISE_STEPS)))
        return float(np.prod(1 - rates[: self.step + 1]))

    def edit(self, pixels: Array, key: PRNGKeyArray) -> Array:
        share = self.signal_share
        return share**0.5 * pixels + (1 - share) ** 0.5 * jax.random.normal(key, pixels.shape)


@dataclass(frozen=True)
class Vcd(Contrastive):
    name = "vcd"
    alpha: float = 1.0
    noise_step: int = NOISE_STEPS - 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require("noise_step", self.noise_step, 0, NOISE_STEPS - 1, whole=True)

    def negative(self) -> View:
        return Noised(self.noise_step)
