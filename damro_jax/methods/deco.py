"""DeCo (Wang et al., 2025): add the logits of the earlier layer that is surest of one of the likely tokens."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from damro_jax.methods.api import EarlyLogits, Logits, Method, Setup, View, require, static


@dataclass(frozen=True)
class Deco(Method):
    name = "deco"
    alpha: float = 0.6
    candidates: int = static(20)
    mass: float = 0.9
    first_layer: Any = None
    last_layer: Any = None

    def __post_init__(self) -> None:
        require("alpha", self.alpha, 0, 1e6)
        require("candidates", self.candidates, 1, 1000, whole=True)
        require("mass", self.mass, 1e-6, 1)

    def with_defaults(self, setup: Setup) -> Self:
        method = self.filled(first_layer=setup.scaled(20), last_layer=setup.scaled(28))
        require("first_layer", method.first_layer, 0, setup.layers, whole=True)
        require("last_layer", method.last_layer, method.first_layer, setup.layers, whole=True)
        return method

    def negative(self) -> tuple[View, ...]:
        return tuple(EarlyLogits(layer) for layer in range(self.first_layer, self.last_layer + 1))

    def combine(self, full: Logits, negative: Array, step: Array) -> Logits:
        shares, tokens = jax.lax.top_k(jax.nn.softmax(full), self.candidates)
        needed = jnp.cumsum(shares) - shares < self.mass
        early = jnp.exp(negative[:, tokens] - jax.nn.logsumexp(negative, axis=1, keepdims=True))
        sureness = jnp.where(needed, early, 0).max(axis=1)
        corrected = full[tokens] + self.alpha * sureness.max() * negative[sureness.argmax(), tokens]
        return jnp.full_like(full, -jnp.inf).at[tokens].set(jnp.where(needed, corrected, -jnp.inf))
