"""H and F of the paper's Section 3, for hallucinated and true mentions, with intervals over images."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from damro_jax.runs.folder import load_task_for
from damro_jax.runs.hosts import Hosts
from damro_jax.scoring.intervals import Estimate, Statistic, between_groups, jackknife_sums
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


def as_json(measures: Sequence[Estimate], measured: bool) -> dict[str, Any]:
    """A group with no members has None throughout."""
    found = [each._asdict() if measured else dict.fromkeys(Estimate._fields) for each in measures]
    return {"H": found[:-1], "F": found[-1]}


def group_means(counts: np.ndarray) -> list[Statistic]:
    """Each measure's mean over a group's units, from [images, 1 + measures]."""
    sums, has_units = jackknife_sums(counts), counts[:, 0] > 0
    means = sums[:, 1:] / np.where(sums[:, :1] > 0, sums[:, :1], 1)
    return [Statistic(replicates, has_units / max(has_units.sum(), 1), top=1) for replicates in means.T]


def summarise(captions: Sequence[Caption]) -> dict[str, Any]:
    """By level: each group's count, H and F, and the difference, hallucinated minus true."""
    counts, levels = np.stack([totals(caption) for caption in captions]), {}
    for row, level in enumerate(LEVELS):
        means = [group_means(counts[:, row, column]) for column in range(len(GROUPS))]
        sizes = counts[:, row, :, 0].sum(0)
        levels[level] = {
            group: {"count": int(size), **as_json([each.estimate for each in measures], size > 0)}
            for group, size, measures in zip(GROUPS, sizes, means, strict=True)
        } | {"difference": as_json(list(map(between_groups, *means)), sizes.all())}
    return levels
