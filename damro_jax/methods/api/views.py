"""What a branch sees: which image tokens, which text, and which edits inside the decoder.

Branches share their work for as long as all of these are equal.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from jaxtyping import Array, Float, Int, PRNGKeyArray

from damro_jax.methods.api.fields import Fields, static

Messages = list[dict[str, Any]]
"""In transformers' chat form. Every `content` is a list of parts, and an image part holds its picture's number."""
HOOKS = ("attention_scores", "attention_output", "mlp_output", "block_output")


class Site(NamedTuple):
    """Where a hook is running. Every field is an array, so branch on one with `jnp.where`."""

    layer: Int[Array, ""]
    """The block, counted from 0."""
    position: Int[Array, ""]
    image_token: Int[Array, ""]
    """Which of its picture's tokens this one is; -1 for text."""
    prepared: Any = None
    """This layer's row of what `prepare` returned."""
    visible: Any = None
    """In `attention_scores`: True for the keys that this token attends to. The rest stay hidden."""
    image_keys: Any = None
    """In `attention_scores`: `image_token` for each visible key, and -1 for the rest."""


class Seen(NamedTuple):
    """What an earlier pass over the prompt computed at its last token."""

    states: Float[Array, "layers+1 width"]
    """Row k is the input of block k, and the last row is the last block's output."""
    attention: Float[Array, "layers image_tokens"] | None
    """With `reads_attention`: on the whole-image tile's tokens, averaged over heads."""


@dataclass(frozen=True)
class View(Fields):
    """Subclass `WholeImage`, `NoImage`, `Outliers` or `Edited`, and override only what should differ."""

    seeded: ClassVar[bool] = False
    """Whether the view draws from its key, which comes from the image and the seed."""
    reads_attention: ClassVar[bool] = False
    """Whether `prepare` needs the earlier passes' attention, which costs time."""
    edits = "all"
    """The tokens that the hooks run on: "all"; "last", the prompt's last and the new ones; or the "new" ones alone."""

    def rewrite(self, messages: Messages) -> Messages:
        """The conversation that this branch reads. Plain Python: it is not traced."""
        return messages

    def rewrite_query(self, question: str) -> str:
        """The text that InstructBLIP's Q-Former reads."""
        return question

    def attention_scores(self, scores: Float[Array, "heads keys"], site: Site) -> Float[Array, "heads keys"]:
        """One token's, after scaling and before the softmax."""
        return scores

    def attention_output(self, output: Float[Array, " width"], site: Site) -> Float[Array, " width"]:
        """One token's, before it joins the residual stream."""
        return output

    def mlp_output(self, output: Float[Array, " width"], site: Site) -> Float[Array, " width"]:
        """One token's, before it joins the residual stream."""
        return output

    def block_output(self, state: Float[Array, " width"], site: Site) -> Float[Array, " width"]:
        """One token's residual stream, as it leaves the block."""
        return state

    def reads(self) -> Sequence["View"]:
        """Views to run over the prompt first. `prepare` gets what they saw."""
        return ()

    def prepare(self, *seen: Seen) -> Float[Array, "layers ..."]:
        """A row for each layer, which that layer's hooks get as `site.prepared`."""
        raise NotImplementedError


def overrides(view: View, name: str) -> bool:
    return getattr(type(view), name) is not getattr(View, name)


def hooks_of(view: View) -> tuple[str, ...]:
    return tuple(name for name in HOOKS if overrides(view, name))


@dataclass(frozen=True)
class WholeImage(View):
    """Every image token: what the full branch sees."""


@dataclass(frozen=True)
class NoImage(View):
    """The text alone."""


@dataclass(frozen=True)
class Edited(View):
    """The whole image, encoded again after a change to its pixels."""

    seeded: ClassVar[bool] = True

    def edit(self, pixels: Float[Array, "height width 3"], key: PRNGKeyArray) -> Float[Array, "height width 3"]:
        """Change one tile's normalised pixels."""
        raise NotImplementedError


@dataclass(frozen=True)
class Outliers(View):
    """The `count` best-ranked tokens of the whole-image tile, best first."""

    count: int

    def rank(self, saliency: Float[Array, " tokens"], key: PRNGKeyArray) -> Float[Array, " tokens"]:
        """A score for each token; the highest are kept. Must not depend on `count`."""
        return saliency


@dataclass(frozen=True)
class EarlyLogits(View):
    """The output head on the input of block `layer`, or on the mean over several layers. It costs no decoder pass."""

    layer: int | tuple[int, ...] = static(0)
    norm: bool = True
    """Whether the decoder's final norm comes before the head."""
    of: View | None = None
    """The branch whose layers are read; by default the full one."""
