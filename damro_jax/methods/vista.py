"""VISTA (Li et al., 2025): steer every MLP toward what the picture adds, and mix in earlier layers' logits."""

from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array

from damro_jax.methods.api import EarlyLogits, Logits, Method, NoImage, Seen, Setup, Site, View, WholeImage, require


def unit(vector: Array) -> Array:
    return vector / jnp.maximum(jnp.linalg.norm(vector, axis=-1, keepdims=True), 1e-12)


@dataclass(frozen=True)
class Steered(WholeImage):
    strength: float

    def reads(self) -> tuple[View, ...]:
        return WholeImage(), NoImage()

    def prepare(self, *seen: Seen) -> Array:
        with_image, without = seen
        return unit(with_image.states[1:] - without.states[1:])

    def mlp_output(self, output: Array, site: Site) -> Array:
        direction = unit(output)
        gain = 1 + jnp.maximum(0, -(direction * site.prepared).sum())
        return jnp.linalg.norm(output) * unit(direction + self.strength * gain * site.prepared)


@dataclass(frozen=True)
class Vista(Method):
    name = "vista"
    strength: Any = None
    mix: float = 0.3
    first_layer: Any = None
    last_layer: Any = None

    def __post_init__(self) -> None:
        require("strength", self.strength, 0, 1e6)
        require("mix", self.mix, 0, 1)

    def with_defaults(self, setup: Setup) -> Self:
        strength = 0.01 if setup.yes_or_no else 0.17
        method = self.filled(strength=strength, first_layer=setup.scaled(26), last_layer=setup.layers - 1)
        require("first_layer", method.first_layer, 0, setup.layers, whole=True)
        require("last_layer", method.last_layer, method.first_layer, setup.layers, whole=True)
        return method

    def full(self) -> View:
        return Steered(self.strength)

    def negative(self) -> View:
        return EarlyLogits(tuple(range(self.first_layer, self.last_layer + 1)), norm=False)

    def combine(self, full: Logits, negative: Logits, step: Array) -> Logits:
        return (1 - self.mix) * full + self.mix * negative
