"""DoLa (Chuang et al., 2024): contrast against the early layer that differs most from the last."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from damro_jax.methods.api import DamroError, EarlyLogits, Logits, Method, Setup, View, cutoff, require, static


def candidate_layers(layers: Any, setup: Setup) -> tuple[int, ...]:
    """As in transformers. With tied embeddings, the first layers' logits would only repeat the input token."""
    depth = setup.layers
    span = depth // 2 if depth <= 40 else 20
    first = min(2, depth - 1) if setup.tied_embeddings else 0
    if isinstance(layers, str):
        high_from = span if depth <= 40 else depth - span
        named = {"low": range(first, span, 2) or [first], "high": range(high_from, depth, 2)}
        if layers.lower() not in named:
            raise DamroError(f"layers must be low, high or a list of layers, not {layers!r}")
        return tuple(named[layers.lower()])
    listed = list(layers) if hasattr(layers, "__iter__") else [layers]
    for layer in listed:
        require("layers", layer, 0, whole=True)
    if not (kept := tuple(int(layer) for layer in listed if layer < depth)):
        raise DamroError(f"layers must include one below the decoder's {depth}")
    return kept


@dataclass(frozen=True)
class Dola(Method):
    name = "dola"
    layers: Any = static("low")
    beta: float = 0.1

    def __post_init__(self) -> None:
        require("beta", self.beta, 0, 1)

    def with_defaults(self, setup: Setup) -> Self:
        return self.with_fields(layers=candidate_layers(self.layers, setup))

    def negative(self) -> tuple[View, ...]:
        return tuple(EarlyLogits(layer, norm=False) for layer in self.layers)

    def combine(self, full: Logits, negative: Array, step: Array) -> Logits:
        final, early = jax.nn.log_softmax(full), jax.nn.log_softmax(negative)
        mixture = jnp.logaddexp(final, early) - jnp.log(2)
        # Both terms run from the mixture, as in the official code. Jensen-Shannon's run toward it.
        divergence = (jnp.exp(mixture) * (2 * mixture - final - early)).sum(axis=-1)
        return cutoff(final - early[divergence.argmax()], full, self.beta)
