"""What `damro inspect` keeps of one picture and prompt."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from damro_jax.checkpoint import Checkpoint
from damro_jax.inputs.requests import Result
from damro_jax.methods import Decoding


@dataclass(frozen=True)
class InspectedAnswer:
    """Every array has a row for each token of `result`."""

    decoding: Decoding
    result: Result
    tokens: list[str]
    """Each token's part of the text."""
    attention: np.ndarray
    """[tokens, image tokens]: the full branch's attention, as a share of all that it attends to, text included."""
    candidates: np.ndarray
    """[tokens, candidates]: token ids, with repeats. The full branch's favourite is first, and the chosen one last."""
    full: np.ndarray
    """The candidates' probabilities in the full branch."""
    negative: np.ndarray | None
    """And in the negative branch, where the method has one."""
    final: np.ndarray
    """And in the distribution that the token was drawn from."""

    @cached_property
    def changed(self) -> np.ndarray:
        """Whether the method put the chosen token ahead of the full branch's favourite."""
        return (self.final[:, -1] > self.final[:, 0]) & (self.candidates[:, -1] != self.candidates[:, 0])

    @cached_property
    def cutoff(self) -> np.ndarray:
        """The full-branch probability below which a candidate is dropped."""
        return getattr(self.decoding.method, "beta", 0.0) * self.full[:, 0]


@dataclass(frozen=True)
class Observations:
    checkpoint: Checkpoint
    prompt: str
    picture: Image.Image
    """As the vision encoder saw it: the whole-image tile."""
    vision_attention: np.ndarray
    """[grid, grid], summing to 1."""
    outlier_indices: list[int]
    """The tokens that the negative branch sees, or the top ones where the method picks none."""
    layer: int
    """The decoder layer that was read, counted from 0."""
    answers: dict[str, InspectedAnswer]
    """By method, `original` first."""
