"""H and F of the paper's Section 3, for hallucinated and true mentions, with intervals over images."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from damro_jax.runs.folder import load_task_for
from damro_jax.runs.hosts import Hosts
from damro_jax.scoring.intervals import estimate, resampled_sums
from damro_jax.support.files import PathName
from damro_jax.tasks.base import Task
from damro_jax.tasks.registry import StudiedTask

PROMPT = "What can you see in this image ?"
LEVELS = ("sentence", "object")
GROUPS = ("hallucinated", "true")


class Caption(NamedTuple):
    measures: np.ndarray
    """[tokens, 11]: H_1 to H_10, then F, at each token."""
    mentions: list[tuple[int, bool]]
    """For each object named: its first token, and whether it is hallucinated."""


def study_task(out: PathName, options: dict[str, Any], hosts: Hosts) -> Task:
    """The images and their true objects, under the study's prompt unless another is given."""
    prompt = PROMPT if options.get("prompt") is None else options["prompt"]
    return load_task_for(out, StudiedTask.name, options | {"prompt": prompt}, hosts)


def totals(caption: Caption) -> np.ndarray:
    """[level, group, 1 + measures]: how many units the caption adds to each group, and the sums of their measures."""
    counted = np.pad(caption.measures, ((0, 0), (1, 0)), constant_values=1)
    sums = np.zeros((len(LEVELS), len(GROUPS), counted.shape[1]))
    if len(counted):
        sums[0, 0 if any(hallucinated for _, hallucinated in caption.mentions) else 1] = counted.mean(0)
    for token, hallucinated in caption.mentions:
        sums[1, 0 if hallucinated else 1] += counted[token]
    return sums


def intervals(draws: np.ndarray) -> dict[str, Any]:
    """From [draws, measures]. A group with no members has None throughout."""
    found = [
        {name: None if np.isnan(value) else value for name, value in estimate(column)._asdict().items()}
        for column in draws.T
    ]
    return {"H": found[:-1], "F": found[-1]}


def summarise(captions: Sequence[Caption]) -> dict[str, Any]:
    """By level: each group's count, H and F, and the difference, hallucinated minus true."""
    sums = resampled_sums(np.stack([totals(caption) for caption in captions]))
    with np.errstate(invalid="ignore"):
        means = sums[..., 1:] / sums[..., :1]
    return {
        level: {
            **{
                group: {"count": int(sums[0, row, column, 0]), **intervals(means[:, row, column])}
                for column, group in enumerate(GROUPS)
            },
            "difference": intervals(means[:, row, 0] - means[:, row, 1]),
        }
        for row, level in enumerate(LEVELS)
    }
