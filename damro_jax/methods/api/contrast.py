"""The rule that DAMRO, VCD and ICD share."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from damro_jax.inputs.settings import require
from damro_jax.methods.api.method import Logits, Method

MAX_ALPHA = 1e6


def cutoff(scores: Logits, full: Logits, beta: Any) -> Logits:
    """Rule out the tokens whose probability in the full branch is below `beta` times the top one."""
    return jnp.where(full >= full.max() + jnp.log(beta), scores, -jnp.inf)


def contrast(full: Logits, negative: Logits, alpha: Any, beta: Any) -> Logits:
    """Push away from the negative branch, among the tokens that the full branch finds plausible."""
    return cutoff((1 + alpha) * full - alpha * negative, full, beta)


@dataclass(frozen=True)
class Contrastive(Method):
    """A subclass says what the negative branch sees. An alpha of None takes DAMRO's for the family and task."""

    alpha: float | None = None
    beta: float = 0.1

    def __post_init__(self) -> None:
        require("alpha", self.alpha, 0, MAX_ALPHA)
        require("beta", self.beta, 0, 1)

    def combine(self, full: Logits, negative: Logits, step: Array) -> Logits:
        return contrast(full, negative, self.alpha, self.beta)
