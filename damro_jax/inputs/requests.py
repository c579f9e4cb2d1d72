"""What goes into a model and what comes out."""

from dataclasses import dataclass, field
from os import PathLike
from typing import Literal, NamedTuple

import numpy as np
from PIL.Image import Image

Picture = str | PathLike[str] | Image
StopReason = Literal["eos", "length", "context"]


class Request(NamedTuple):
    image: Picture
    prompt: str


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]
    """Includes the end token where the answer reached it."""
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
