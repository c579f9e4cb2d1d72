"""PAI (Liu et al., 2024): more attention to the image, and guidance away from the text alone."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from damro_jax.methods.api import Logits, Method, NoImage, Setup, Site, View, WholeImage, cutoff, require


@dataclass(frozen=True)
class Attentive(WholeImage):
    alpha: float
    first_layer: int
    last_layer: int
    edits: str = "new"

    def attention_scores(self, scores: Array, site: Site) -> Array:
        in_layers = (self.first_layer <= site.layer) & (site.layer <= self.last_layer)
        return jnp.where(in_layers & (site.image_keys >= 0), scores + self.alpha * jnp.abs(scores), scores)


@dataclass(frozen=True)
class Pai(Method):
    name = "pai"
    alpha: float = 0.2
    gamma: float = 1.1
    beta: float = 0.1
    first_layer: Any = None
    last_layer: Any = None
    guidance: bool = True

    def __post_init__(self) -> None:
        require("alpha", self.alpha, 0, 1e6)
        require("gamma", self.gamma, 0, 1e6)
        require("beta", self.beta, 0, 1)

    def with_defaults(self, setup: Setup) -> Self:
        method = self.filled(first_layer=setup.scaled(2), last_layer=setup.layers - 1)
        require("first_layer", method.first_layer, 0, setup.layers - 1, whole=True)
        require("last_layer", method.last_layer, method.first_layer, setup.layers - 1, whole=True)
        return method

    def full(self) -> View:
        """In the official code, guidance switches the edit on once it has run, which it never does at gamma 1."""
        if self.guidance and self.gamma == 1:
            return WholeImage()
        return Attentive(self.alpha, self.first_layer, self.last_layer, "new" if self.guidance else "last")

    def negative(self) -> View | None:
        return NoImage() if self.guidance else None

    def combine(self, full: Logits, negative: Logits, step: Array) -> Logits:
        if not self.guidance:
            return full
        guided = self.gamma * jax.nn.log_softmax(full) - (self.gamma - 1) * jax.nn.log_softmax(negative)
        return jnp.where(self.gamma == 1, full, cutoff(guided, full, self.beta))
