"""What a method is: what each branch sees, and how their logits combine."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from damro_jax.methods.api.fields import Fields
from damro_jax.methods.api.views import View, WholeImage

Logits = Float[Array, " vocabulary"]
PUBLISHED_DEPTH = 32


@dataclass(frozen=True)
class Setup:
    """What a method's defaults may depend on: the model and the task."""

    family: str
    layers: int
    """Of the decoder."""
    tied_embeddings: bool
    has_qformer: bool
    task: str
    """One of "caption", "pope", "yes-or-no" and "other"."""
    alpha: float
    outliers: int
    """With `alpha`: DAMRO's settings for this family and task."""

    @property
    def yes_or_no(self) -> bool:
        return self.task in ("pope", "yes-or-no")

    def scaled(self, layer: int) -> int:
        """The layer that stands in this decoder where `layer` stands in one of 32."""
        return min(int(layer * self.layers / PUBLISHED_DEPTH + 0.5), self.layers - 1)


class Tokens(NamedTuple):
    """The token ids so far. Each array is padded at its end with -1."""

    prompt: Int[Array, " prompt"]
    """The full branch's, with the image token once for each run of image features."""
    answer: Int[Array, " answer"]


def count_tokens(ids: Array, vocabulary: int) -> Int[Array, " vocabulary"]:
    return jnp.zeros(vocabulary, jnp.int32).at[ids].add(1, mode="drop", wrap_negative_indices=False)


@dataclass(frozen=True)
class Method(Fields):
    """Subclass as a frozen dataclass. Inside `combine`, numeric fields are arrays, so new values compile nothing."""

    name: ClassVar[str] = "custom"

    def full(self) -> View:
        """What the full branch sees."""
        return WholeImage()

    def negative(self) -> View | Sequence[View] | None:
        """What the negative branch sees. With a tuple of views, `combine` gets their logits along a leading axis."""
        return None

    def combine(self, full: Logits, negative: Logits, step: Array) -> Logits:
        """The scores to sample from, in float32. `step` is 1 at the first new token.

        Add a parameter named `tokens` to be given the `Tokens` so far.
        """
        return full

    def with_defaults(self, setup: Setup) -> Self:
        """Fill the fields that depend on the model or the task. By default, `alpha` and `outliers` if they are None."""
        return self.filled(alpha=setup.alpha, outliers=setup.outliers)

    def filled(self, **defaults: object) -> Self:
        """A copy in which these values stand in the fields that are None."""
        unset = (each.name for each in fields(self) if getattr(self, each.name) is None)
        return self.with_fields(**{name: defaults[name] for name in unset if name in defaults})
