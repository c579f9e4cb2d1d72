"""DAMRO, the methods that its paper compares, and the controls. A field of None takes the family's default."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from damro_jax.inputs.settings import require
from damro_jax.methods.base import Logits, Method
from damro_jax.methods.views import NOISE_STEPS, NoImage, Noised, Outliers, RandomPick, View

MAX_ALPHA = 1e6
# Past e**60 the M3ID weight leaves one token anyway, and scores still fit float32 at any temperature.
MAX_M3ID_EXPONENT = 60.0


def contrast(full: Logits, negative: Logits, alpha: Any, beta: Any) -> Logits:
    """Push away from the negative branch, among the tokens that the full branch finds plausible."""
    plausible = full >= full.max() + jnp.log(beta)
    return jnp.where(plausible, (1 + alpha) * full - alpha * negative, -jnp.inf)


@dataclass(frozen=True)
class Original(Method):
    name: ClassVar[str] = "original"


@dataclass(frozen=True)
class Contrastive(Method):
    """The rule that DAMRO and VCD share. A subclass says what the negative branch sees."""

    alpha: float | None = None
    beta: float = 0.1

    def __post_init__(self) -> None:
        require("alpha", self.alpha, 0, MAX_ALPHA)
        require("beta", self.beta, 0, 1)

    def combine(self, full: Logits, negative: Logits, step: Array) -> Logits:
        return contrast(full, negative, self.alpha, self.beta)


@dataclass(frozen=True)
class Damro(Contrastive):
    name: ClassVar[str] = "damro"
    outliers: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require("outliers", self.outliers, 1, whole=True)

    def negative(self) -> View:
        return Outliers(self.outliers)


@dataclass(frozen=True)
class RandomTokens(Damro):
    """A control: DAMRO with random image tokens, drawn per image and seed, in place of the outliers."""

    name: ClassVar[str] = "random-tokens"

    def negative(self) -> View:
        return RandomPick(self.outliers)


@dataclass(frozen=True)
class Vcd(Contrastive):
    name: ClassVar[str] = "vcd"
    alpha: float = 1.0
    noise_step: int = NOISE_STEPS - 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require("noise_step", self.noise_step, 0, NOISE_STEPS - 1, whole=True)

    def negative(self) -> View:
        return Noised(self.noise_step)


@dataclass(frozen=True)
class CutoffOnly(Method):
    """A control: the plausibility cutoff without contrast."""

    name: ClassVar[str] = "cutoff-only"
    beta: float = 0.1

    def __post_init__(self) -> None:
        require("beta", self.beta, 0, 1)

    def combine(self, full: Logits, negative: Logits, step: Array) -> Logits:
        return contrast(full, full, 0.0, self.beta)


@dataclass(frozen=True)
class M3id(Method):
    name: ClassVar[str] = "m3id"
    forgetting: Any = None
    threshold: float = 0.9

    def __post_init__(self) -> None:
        require("forgetting", self.forgetting, 0)
        require("threshold", self.threshold, 0, 1)

    def negative(self) -> View:
        return NoImage()

    def combine(self, full: Logits, negative: Logits, step: Array) -> Logits:
        seen, blind = jax.nn.log_softmax(full), jax.nn.log_softmax(negative)
        weight = jnp.expm1(jnp.minimum(self.forgetting * step, MAX_M3ID_EXPONENT))
        return jnp.where(jnp.exp(seen.max()) < self.threshold, seen + weight * (seen - blind), seen)


@dataclass(frozen=True)
class OutliersOnly(Method):
    """Plain decoding from the outlier tokens alone."""

    name: ClassVar[str] = "outliers-only"
    outliers: Any = None

    def __post_init__(self) -> None:
        require("outliers", self.outliers, 1, whole=True)

    def full(self) -> View:
        return Outliers(self.outliers)
