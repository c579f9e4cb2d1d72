"""How anything outside the decoder reaches into it."""

from typing import Protocol, Self

from jaxtyping import Array, Bool, Float, Int


class Hooks(Protocol):
    """A pytree that edits T tokens. A hook is attention_scores, attention_output, mlp_output or block_output."""

    def at_layer(self, layer: int) -> Self:
        """The layer must be held as an array, so that every layer runs one compiled program."""

    def restricted(self, queries: Int[Array, "B S"], keys: Int[Array, "B N"] | None = None) -> Self:
        """For some of the tokens, attending to some of the keys."""

    def has(self, hook: str) -> bool: ...

    def edit(self, hook: str, values: Float[Array, "B T ..."], visible: Bool[Array, "B T N"] | None = None) -> Array:
        """`values` as they are, where nothing edits them. Scores are [B, T, heads, N], and come with `visible`."""
