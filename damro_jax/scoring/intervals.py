"""95% intervals over images, since the questions on one image are not independent.

The variance is a jackknife's, so any function of summed counts has one. That alone fails where few images say
anything: eight clean captions show no variance at all. So until enough images have shown otherwise, an image is taken
to be all or nothing. For a score that gives the Clopper-Pearson interval, at an effective sample size. For a
difference it gives Student's interval, with one imaginary image added on either side.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

TAIL = 0.025
CAUTION = 5
"""With this many informative images, what they show weighs as much as the all-or-nothing assumption."""


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def jackknife_sums(counts: np.ndarray, strata: np.ndarray | None = None) -> np.ndarray:
    """From counts [images, ...], their sums [1 + images, ...]: as they are, then with each image in turn held back.

    An image gives way to the mean of its stratum, scaled so that the squared changes add up to the variance.
    """
    strata = np.zeros(len(counts), int) if strata is None else strata
    sums = np.repeat(counts.sum(0, keepdims=True, dtype=float), 1 + len(counts), 0)
    for stratum in np.unique(strata):
        members = np.flatnonzero(strata == stratum)
        scale = np.sqrt(len(members) / max(len(members) - 1, 1))
        sums[1 + members] -= scale * (counts[members] - counts[members].mean(0))
    return sums


@dataclass(frozen=True)
class Statistic:
    """A score, or the difference between two that were measured on the same images."""

    replicates: np.ndarray
    """Its value on each row of `jackknife_sums`."""
    shares: np.ndarray
    """[images]: each one's weight in it, summing to 1. An image that it does not depend on has none."""
    top: float | None
    """A score lies between 0 and this. None where there is no limit."""
    is_difference: bool = False
    spread: float | None = None
    """Of a mean over several seeds: their standard deviation."""

    @property
    def value(self) -> float:
        return float(self.replicates[0])

    @property
    def images(self) -> float:
        """How many equally weighted images it is worth."""
        return float(1 / (self.shares @ self.shares)) if self.shares.any() else 0.0

    def __sub__(self, other: "Statistic") -> "Statistic":
        fewer = min(self, other, key=lambda each: each.images)
        return Statistic(self.replicates - other.replicates, fewer.shares, self.top, is_difference=True)

    @staticmethod
    def mean(repeats: Sequence["Statistic"]) -> "Statistic":
        """Over seeds. Each image draws its own random numbers, so the variance over images includes their noise."""
        if len(repeats) == 1:
            return repeats[0]
        replicates = np.array([each.replicates for each in repeats])
        shares = np.mean([each.shares for each in repeats], 0)
        spread = float(replicates[:, 0].std(ddof=1))
        return Statistic(replicates.mean(0), shares / (shares.sum() or 1), repeats[0].top, spread=spread)

    @cached_property
    def estimate(self) -> Estimate:
        pulls = self.value - self.replicates[1:]
        if self.top is None or self.is_difference:
            low, high = self._student(pulls)
        else:
            ends = _clopper_pearson(self.value / self.top, pulls / self.top, self.images)
            low, high = (self.top * end for end in ends)
        top = np.inf if self.top is None else self.top
        low, high = max(low, -top if self.is_difference else 0), min(high, top)
        return Estimate(self.value, float(min(low, self.value)), float(max(high, self.value)))

    def _student(self, pulls: np.ndarray) -> tuple[float, float]:
        from scipy.special import stdtrit

        images, value = self.images, self.value
        if images < 1.5:
            return -np.inf, np.inf
        variance = pulls @ pulls
        if self.is_difference:
            # The imaginary images differ by as much as those that differ at all, or else by all that they can.
            parts = pulls + self.shares * value
            differing = _informative(parts)
            imaginary = _blend(parts @ parts / max(differing, 1), ((self.top or 0) / images) ** 2, differing)
            real = images / (images + 2)
            value, variance = real * value, real**2 * (variance + 2 * imaginary + 2 * (value / images) ** 2)
        margin = stdtrit(images - 1, 1 - TAIL) * np.sqrt(variance)
        return value - margin, value + margin


def between_groups(first: Statistic, second: Statistic) -> Estimate:
    """The difference between scores of two groups that rest on other images, at least in part.

    One group may be far smaller than the other, so this joins their own intervals, as Newcombe's method does.
    """
    one, other = (each.replicates[1:] - each.value for each in (first, second))
    correlation = one @ other / (np.sqrt((one @ one) * (other @ other)) + 1e-24)

    def joined(a: float, b: float) -> float:
        return float(np.sqrt(max(a**2 + b**2 - 2 * correlation * a * b, 0)))

    a, b = first.estimate, second.estimate
    value = a.value - b.value
    below, above = joined(a.value - a.low, b.high - b.value), joined(a.high - a.value, b.value - b.low)
    return Estimate(value, value - below, value + above)


def _clopper_pearson(rate: float, pulls: np.ndarray, images: float) -> tuple[float, float]:
    from scipy.special import betaincinv

    if not images:
        return 0, 1
    rate = min(max(rate, 0), 1)
    all_or_nothing = rate * (1 - rate) / images
    dispersion = _blend(pulls @ pulls / all_or_nothing, 1, _informative(pulls)) if all_or_nothing > 1e-15 else 1
    hits, misses = rate * images / dispersion, (1 - rate) * images / dispersion
    return betaincinv(hits, misses + 1, TAIL) if hits else 0, betaincinv(hits + 1, misses, 1 - TAIL) if misses else 1


def _informative(parts: np.ndarray) -> float:
    """How many of the parts are far from 0: all if they are of one size, and 1 if one dwarfs the rest."""
    squares = parts @ parts
    return np.abs(parts).sum() ** 2 / squares if squares > 1e-24 else 0.0


def _blend(seen: float, assumed: float, informative: float) -> float:
    doubt = 1 / (1 + (informative / CAUTION) ** 2)
    return doubt * assumed + (1 - doubt) * seen
