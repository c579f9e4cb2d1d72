"""Scores with intervals, for any task and any number of ways to answer it."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from damro_jax.scoring.intervals import Statistic, jackknife_sums
from damro_jax.tasks.base import Answers, Column, Figures, Metrics, Task

Counts = dict[str, np.ndarray]
"""By split: [questions, counts]."""


@dataclass(frozen=True)
class Scores:
    """Of one set of answers, of their mean over seeds, or of the difference between two."""

    task: Task
    splits: dict[str, dict[str, Statistic]]
    """By split and overall, then by metric."""

    @property
    def overall(self) -> dict[str, Statistic]:
        return self.splits[self.task.overall_name]

    def __sub__(self, other: "Scores") -> "Scores":
        """The paired difference."""
        splits = {s: {m: each - other.splits[s][m] for m, each in row.items()} for s, row in self.splits.items()}
        return Scores(self.task, splits)

    @staticmethod
    def mean(repeats: Sequence["Scores"]) -> "Scores":
        splits = {
            split: {metric: Statistic.mean([each.splits[split][metric] for each in repeats]) for metric in row}
            for split, row in repeats[0].splits.items()
        }
        return Scores(repeats[0].task, splits)

    def headline(self) -> "Scores":
        return Scores(self.task, {s: {m: row[m] for m in self.task.headline} for s, row in self.splits.items()})

    def values(self) -> Figures:
        return {
            split: {name: each.value for name, each in row.items() if name not in self.task.tallies}
            for split, row in self.splits.items()
        }

    def intervals(self) -> dict[str, Any]:
        """For JSON."""
        return {split: {name: as_json(each) for name, each in row.items()} for split, row in self.splits.items()}


def as_json(statistic: Statistic) -> dict[str, float]:
    spread = {} if statistic.spread is None else {"spread": statistic.spread}
    return rounded(statistic.estimate._asdict() | spread)


def rounded(value: Any) -> Any:
    """To two decimals, which hides the last bits of probabilities: those can depend on how work was batched."""
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    return round(value, 2) + 0.0 if math.isfinite(value) else None


def count(task: Task, answers: Answers) -> Counts:
    return {split: task.counts(split, answers[split]) for split in task.splits}


def score(task: Task, counted: Mapping[Any, Counts]) -> dict[Any, Scores]:
    """All are measured on the same images, so their differences are paired."""
    places, strata = _images(task)
    replicates, shares, tops = {}, {}, {}
    for split, images in places.items():
        by_question = np.stack([counts[split] for counts in counted.values()], 1)
        by_image = np.zeros((len(strata), *by_question.shape[1:]))
        np.add.at(by_image, images, by_question)
        replicates[split] = _defined(task.metrics(jackknife_sums(by_image, strata)))
        # An image bears on a metric if it has a value of its own, as a caption that names no object has not.
        asked = np.bincount(images, minlength=len(strata))[:, None] > 0
        shares[split] = {name: _shares(asked & ~np.isnan(own)) for name, own in task.metrics(by_image).items()}
        limits = {column.metric: column.top for column in task.columns} | dict.fromkeys(task.tallies, len(images))
        tops[split] = {name: np.array(limits.get(name) or np.inf) for name in replicates[split]}
    overall = task.overall_name
    replicates[overall], tops[overall] = task.overall(list(replicates.values())), task.overall(list(tops.values()))
    shares[overall] = {name: _shares(sum(row[name] for row in shares.values())) for name in tops[overall]}

    def statistic(split: str, metric: str, number: int) -> Statistic:
        top = float(tops[split][metric])
        values, weights = (each[split][metric][:, number] for each in (replicates, shares))
        return Statistic(values, weights, top if top < np.inf else None)

    return {
        name: Scores(task, {split: {m: statistic(split, m, number) for m in row} for split, row in tops.items()})
        for number, name in enumerate(counted)
    }


def _defined(metrics: Metrics) -> Metrics:
    return {name: np.nan_to_num(values) for name, values in metrics.items()}


def _shares(weights: Any) -> np.ndarray:
    """[images, ...], scaled to sum to 1 over the images."""
    return weights / np.maximum(weights.sum(0), 1)


def _images(task: Task) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each question's image as a number, and each image's stratum. Splits that share an image share a stratum."""
    keys = {split: [task.image_key(split, question) for question in asked] for split, asked in task.splits.items()}
    # Sorted, so that no sum depends on the order of the questions.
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
