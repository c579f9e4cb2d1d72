"""Scores with intervals, for any task and any number of ways to answer it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from damro_jax.scoring.intervals import Estimate, estimate, resampled_sums
from damro_jax.tasks.base import Answers, Column, Metrics, Task

Counts = dict[str, np.ndarray]
"""By split: [questions, counts]."""
Estimates = dict[str, dict[str, Estimate]]
"""By split, then metric."""


@dataclass(frozen=True)
class Scores:
    """One set of answers, measured on the images as they are and on each resample."""

    task: Task
    draws: dict[str, Metrics]
    """By split, and overall."""

    @cached_property
    def estimates(self) -> Estimates:
        return {split: {name: estimate(row) for name, row in metrics.items()} for split, metrics in self.draws.items()}

    def __sub__(self, other: "Scores") -> "Scores":
        """The paired difference."""
        draws = {s: {m: row - other.draws[s][m] for m, row in metrics.items()} for s, metrics in self.draws.items()}
        return Scores(self.task, draws)

    def headline(self) -> "Scores":
        return Scores(self.task, {s: {m: row[m] for m in self.task.headline} for s, row in self.draws.items()})

    def values(self) -> dict[str, dict[str, float]]:
        return {
            split: {name: float(row[0]) for name, row in metrics.items() if name not in self.task.tallies}
            for split, metrics in self.draws.items()
        }

    def intervals(self) -> dict[str, Any]:
        """For JSON."""
        return {
            split: {name: rounded(found._asdict()) for name, found in metrics.items()}
            for split, metrics in self.estimates.items()
        }


def rounded(value: Any) -> Any:
    """To two decimals, which hides the last bits of probabilities: those can depend on how work was batched."""
    return {key: rounded(item) for key, item in value.items()} if isinstance(value, dict) else round(value, 2) + 0.0


def count(task: Task, answers: Answers) -> Counts:
    return {split: task.counts(split, answers[split]) for split in task.splits}


def score(task: Task, counted: Mapping[Any, Counts]) -> dict[Any, Scores]:
    """All are resampled alike, so their differences are paired."""
    places, strata = _images(task)
    width = next(iter(next(iter(counted.values())).values())).shape[1]
    counts = np.zeros((len(strata), len(counted), len(places), width))
    for row, by_split in enumerate(counted.values()):
        for column, (split, images) in enumerate(places.items()):
            totals = [np.bincount(images, weights, len(strata)) for weights in by_split[split].T]
            counts[:, row, column] = np.transpose(totals)
    sums = np.ascontiguousarray(resampled_sums(counts, strata).transpose(1, 2, 3, 0))
    return {name: _from_sums(task, [split.T for split in summed]) for name, summed in zip(counted, sums, strict=True)}


def plain_values(task: Task, counts: Counts) -> dict[str, dict[str, float]]:
    """The scores alone, with no resampling."""
    return _from_sums(task, [counts[split].sum(0, keepdims=True) for split in task.splits]).values()


def _from_sums(task: Task, sums: list[np.ndarray]) -> Scores:
    draws = {split: task.metrics(summed) for split, summed in zip(task.splits, sums, strict=True)}
    return Scores(task, draws | {task.overall_name: task.overall(list(draws.values()))})


def _images(task: Task) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each question's image as a number, and each image's stratum. Splits that share an image share a stratum."""
    keys = {split: [task.image_key(split, question) for question in asked] for split, asked in task.splits.items()}
    # Sorted, so that intervals do not depend on the order of the questions.
    images: list[Hashable] = sorted(set().union(*keys.values()), key=str)
    numbers = {image: number for number, image in enumerate(images)}
    places = {split: np.array([numbers[key] for key in keys[split]]) for split in keys}
    strata = np.arange(len(images))
    for members in places.values():
        strata[np.isin(strata, strata[members])] = strata[members].min()
    return places, strata


def shown_splits(task: Task) -> list[str]:
    return [*task.splits, task.overall_name] if len(task.splits) > 1 else list(task.splits)


def headline_columns(task: Task) -> list[Column]:
    return [column for column in task.columns if column.metric in task.headline]
