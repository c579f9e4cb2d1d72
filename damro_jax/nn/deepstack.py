"""DeepStack: features that join the residual stream after each of the decoder's first blocks."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from damro_jax.nn.attention import take_tokens
from damro_jax.nn.hooks import Hooks


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeepStack:
    """A `Hooks` that adds to a block's output, and then lets a method's own hooks edit the sum."""

    additions: Float[Array, "B T blocks D"]
    """Zero for text."""
    then: Hooks | None
    layer: Any = 0

    def at_layer(self, layer: int) -> Self:
        return replace(self, then=self.then and self.then.at_layer(layer), layer=np.int32(layer))

    def restricted(self, queries: Array, keys: Array | None = None) -> Self:
        then = self.then and self.then.restricted(queries, keys)
        return replace(self, additions=take_tokens(self.additions, queries), then=then)

    def has(self, hook: str) -> bool:
        return hook == "block_output" or bool(self.then and self.then.has(hook))

    def edit(self, hook: str, values: Array, visible: Array | None = None) -> Array:
        if hook == "block_output":
            addition = jax.lax.dynamic_index_in_dim(self.additions, self.layer, axis=2, keepdims=False)
            values += jnp.where(self.layer < self.additions.shape[2], addition, 0)
        return self.then.edit(hook, values, visible) if self.then else values
