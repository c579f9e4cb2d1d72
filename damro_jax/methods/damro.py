"""DAMRO (Gong et al., 2024), and the controls that test it. A field of None takes the family's default."""

from dataclasses import dataclass
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

from damro_jax.methods.api import Contrastive, Logits, Method, Outliers, View, cutoff, require


@dataclass(frozen=True)
class Damro(Contrastive):
    name = "damro"
    outliers: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require("outliers", self.outliers, 1, whole=True)

    def negative(self) -> View:
        return Outliers(self.outliers)


@dataclass(frozen=True)
class RandomPick(Outliers):
    seeded = True

    def rank(self, saliency: Array, key: PRNGKeyArray) -> Array:
        return jax.random.uniform(key, saliency.shape)


@dataclass(frozen=True)
class RandomTokens(Damro):
    """DAMRO with random image tokens, drawn per image and seed, in place of the outliers."""

    name = "random-tokens"

    def negative(self) -> View:
        return RandomPick(self.outliers)


@dataclass(frozen=True)
class CutoffOnly(Method):
    """The plausibility cutoff without contrast."""

    name = "cutoff-only"
    beta: float = 0.1

    def __post_init__(self) -> None:
        require("beta", self.beta, 0, 1)

    def combine(self, full: Logits, negative: Logits, step: Array) -> Logits:
        return cutoff(full, full, self.beta)


@dataclass(frozen=True)
class OutliersOnly(Method):
    """Plain decoding from the outlier tokens alone."""

    name = "outliers-only"
    outliers: Any = None

    def __post_init__(self) -> None:
        require("outliers", self.outliers, 1, whole=True)

    def full(self) -> View:
        return Outliers(self.outliers)
