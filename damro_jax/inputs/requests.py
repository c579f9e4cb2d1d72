"""What goes into a model and what comes out."""

import html
import math
from dataclasses import dataclass, field
from os import PathLike
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from PIL.Image import Image

from damro_jax.inputs.messages import Conversation, read_messages, single_turn
from damro_jax.support.errors import DamroError

Picture = str | PathLike[str] | Image | np.ndarray | bytes | IO[bytes]
StopReason = Literal["eos", "length", "context", "stop"]


class Request(NamedTuple):
    image: Picture | tuple[Picture, ...]
    """A tuple holds any number of pictures."""
    prompt: str | Conversation

    @classmethod
    def from_messages(cls, messages: Any) -> "Request":
        """From a list in transformers' chat form."""
        return cls(*read_messages(messages))

    @property
    def pictures(self) -> tuple[Picture, ...]:
        return self.image if isinstance(self.image, tuple) else (self.image,)

    def with_system(self, system: str | None) -> "Request":
        if system is None:
            return self
        if not (isinstance(system, str) and isinstance(self.prompt, str)):
            raise DamroError("system must be text, and goes with a prompt that is text")
        return Request(self.image, single_turn(self.prompt, len(self.pictures), system))


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]
    """Includes the end token, or the tokens of the stop text, where the answer reached one."""
    logprobs: list[float]
    """Of each token, under the final distribution."""
    outlier_indices: list[int]
    """The image tokens that the method singled out, best first; empty where it singles out none."""
    stop_reason: StopReason | None
    """None while a streamed answer is still growing."""
    yes_no: tuple[float, float] = field(default=(0.0, 0.0), compare=False, repr=False)
    """The probability that the first token spells yes, and no, under the final distribution."""
    saliency: np.ndarray | None = field(default=None, compare=False, repr=False)
    """With a probe: the scores that rank the image tokens. Their softmax is the vision encoder's attention map."""
    observed: dict[str, np.ndarray] = field(default_factory=dict, compare=False, repr=False)
    """With a probe: what it returned, one row per token."""
    given_logprob: float | None = field(default=None, compare=False, repr=False)
    """Where an answer was given: the log-probability of its last token."""

    def _repr_html_(self) -> str:
        """For notebooks."""
        facts = f"{len(self.token_ids)} tokens, log-probability {sum(self.logprobs):.2f}, stop: {self.stop_reason}"
        text = f'<div style="white-space: pre-wrap">{html.escape(self.text)}</div>'
        return f'{text}<small style="opacity: 0.6">{facts}</small>'


@dataclass(frozen=True)
class Score:
    """How likely a method makes a given answer."""

    token_ids: list[int]
    logprobs: list[float]
    """Of each token, under the final distribution; -inf where the method rules it out."""
    is_greedy: bool
    """Whether each token is the likeliest one there."""
    logprob: float = field(init=False)
    """Of the whole answer."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "logprob", math.fsum(self.logprobs))

    def __float__(self) -> float:
        return self.logprob


class BranchLogits(NamedTuple):
    """In float32. Row i holds the logits that token i of a given answer follows from."""

    token_ids: list[int]
    full: np.ndarray
    """[tokens, vocabulary]"""
    negative: np.ndarray | None
    """The same, or [tokens, negatives, vocabulary] where the method has a tuple of them."""
    final: np.ndarray
    """The log-probabilities that a token would be drawn with."""
