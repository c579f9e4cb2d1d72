"""The arrays that describe answers in progress. B counts pictures, A answers, W an answer's beams and M branches."""

from enum import IntEnum
from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int, UInt32


class Status(IntEnum):
    IDLE = 0
    """No token: the answer is padding, has finished or is waiting for a lane."""
    GOING = 1
    ENDED = 2
    AT_LIMIT = 3
    STOPPED = 4
    """By a stop text."""
    NOT_FINITE = 5
    """The logits."""
    INVALID_SCORES = 6
    """The logits were finite, but the method made NaN of them, or ruled out every token."""


class SamplingParams(NamedTuple):
    """All that stays the same while one answer is drawn."""

    setting: Int[Array, ""]
    """Its row in its rule's table of settings."""
    key: UInt32[Array, "2"]
    limit: Int[Array, ""]
    fixed_length: Bool[Array, ""]
    image_span: Int[Array, "2"] | None
    """For a probe: where the whole-image tile starts in the cache, and its length."""
    prompt: Int[Array, " prompt"] | None
    """The prompt's ids, for a rule that looks at the tokens so far."""


class Progress(NamedTuple):
    """How far one answer has come. A sampled answer has one beam. What a rule does not need is None."""

    live: Bool[Array, " W"]
    token: Int[Array, " W"]
    """Drawn, and not yet read."""
    length: Int[Array, ""]
    answer: Int[Array, "W answer"] | None = None
    stop_state: Int[Array, " W"] | None = None
    totals: Float[Array, " W"] | None = None
    """Each beam's summed log-probability."""
    finished: Float[Array, " W"] | None = None
    """The scores of the best beams that have ended, best first."""


class Answers(NamedTuple):
    """Those that follow one rule, with leading axes [B, A]."""

    params: SamplingParams
    progress: Progress


class Branches(NamedTuple):
    """Every branch of every beam of every answer, rule after rule."""

    visible: Bool[Array, "B M N"]
    """The entries of the picture's cache that are its own past."""
    position: Int[Array, "B M"]
    last: Int[Array, "B M"]
    """Where its latest token lies in the cache. Branches that agree on this have the same past."""
    edit: Int[Array, "B M"] | None
    """The hooks that its new tokens go through; 0 for none."""
    context: Int[Array, "B M"] | None
    """Which of the picture's prepared arrays those hooks get."""


class SearchStep(NamedTuple):
    """What the host needs in order to follow a beam search, and to take it up again later."""

    parents: Int[Array, " W"]
    tokens: Int[Array, " W"]
    logprobs: Float[Array, " W"]
    totals: Float[Array, " W"]
    finished: Float[Array, " W"]
    best_parent: Int[Array, ""]
    """The beam that has just ended better than any before it, with the draw's token; -1 if none has."""
    best_status: Int[Array, ""]


class Draw(NamedTuple):
    token: Int[Array, ""]
    logprob: Float[Array, ""]
    status: Int[Array, ""]
    observed: dict[str, Array]
    search: SearchStep | None = None
