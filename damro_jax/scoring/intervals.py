"""95% intervals by resampling images, since the questions on one image are not independent.

A statistic is a function of counts summed over images, so a resample costs one row of a matrix product.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
TAIL = 0.025
SEED = 0
WEIGHTS_AT_ONCE = 1 << 22


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def resampled_sums(counts: np.ndarray, strata: Sequence[int] | np.ndarray | None = None) -> np.ndarray:
    """From counts [images, ...], their sums [1 + RESAMPLES, ...]: first over the images as they are, then resampled.

    Each stratum keeps its size. The draws depend only on the strata, so sums over the same images are paired.
    """
    flat = np.asarray(counts, np.float64).reshape(len(counts), -1)
    strata = np.zeros(len(flat), int) if strata is None else np.asarray(strata)
    sums = np.zeros((1 + RESAMPLES, flat.shape[1]))
    sums[0] = flat.sum(0)
    generator = np.random.default_rng(SEED)
    for stratum in np.unique(strata):
        members = flat[strata == stratum]
        size = len(members)
        step = max(1, WEIGHTS_AT_ONCE // size)
        for start in range(1, 1 + RESAMPLES, step):
            block = sums[start : start + step]
            picks = generator.integers(size, size=(len(block), size)) + size * np.arange(len(block))[:, None]
            block += np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape) @ members
    return sums.reshape(-1, *np.shape(counts)[1:])


def estimate(draws: np.ndarray) -> Estimate:
    """The percentile interval of a statistic of `resampled_sums`. Resamples where it is NaN are left out."""
    ordered = np.sort(draws[1:])
    defined = int(np.searchsorted(ordered, np.nan))
    if not defined:
        return Estimate(float(draws[0]), np.nan, np.nan)
    outside = int(TAIL * defined)
    return Estimate(float(draws[0]), float(ordered[outside]), float(ordered[defined - 1 - outside]))
