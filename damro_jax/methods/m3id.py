"""M3ID (Favero et al., 2024): contrast against the text alone, more strongly as the answer grows."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from damro_jax.methods.api import Logits, Method, NoImage, Setup, View, require

# Past e**60 the weight leaves one token anyway, and scores still fit float32 at any temperature.
MAX_EXPONENT = 60.0


@dataclass(frozen=True)
class M3id(Method):
    name = "m3id"
    forgetting: Any = None
    threshold: float = 0.9

    def __post_init__(self) -> None:
        require("forgetting", self.forgetting, 0)
        require("threshold", self.threshold, 0, 1)

    def with_defaults(self, setup: Setup) -> Self:
        return self.filled(forgetting=0.2 if setup.task == "pope" else 0.01)

    def negative(self) -> View:
        return NoImage()

    def combine(self, full: Logits, negative: Logits, step: Array) -> Logits:
        seen, blind = jax.nn.log_softmax(full), jax.nn.log_softmax(negative)
        weight = jnp.expm1(jnp.minimum(self.forgetting * step, MAX_EXPONENT))
        return jnp.where(jnp.exp(seen.max()) < self.threshold, seen + weight * (seen - blind), seen)
