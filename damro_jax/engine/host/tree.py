"""All the sequences on one image, merged into a tree so that whatever they start with in common is read once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Tree(NamedTuple):
    """Tokens in depth-first order: token j is token i or one of its ancestors exactly if j <= i < ends[j]."""

    items: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    leaves: np.ndarray
    """The last token of each sequence, in the order given."""

    def path(self, leaf: int) -> np.ndarray:
        """The tokens of the sequence that ends at `leaf`."""
        return np.flatnonzero(self.ends[: leaf + 1] > leaf)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    shorter = min(len(first), len(second))
    differing = np.flatnonzero(first[:shorter] != second[:shorter])
    return int(differing[0]) if len(differing) else shorter


def merge(sequences: Sequence[np.ndarray]) -> Tree:
    """In sorted order, a sequence shares the most with the one just before it."""
    capacity = sum(map(len, sequences))
    items, (positions, ends) = np.empty(capacity, sequences[0].dtype), np.empty((2, capacity), np.int32)
    leaves = np.empty(len(sequences), np.int32)
    previous, path, size = np.empty(0, np.int32), np.empty(0, np.intp), 0
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
        sequence = sequences[index]
        shared = _common_length(previous, sequence)
        ends[path[shared:]] = size
        added = np.arange(size, size + len(sequence) - shared)
        items[added], positions[added] = sequence[shared:], np.arange(shared, len(sequence))
        previous, path, size = sequence, np.concatenate([path[:shared], added]), size + len(added)
        leaves[index] = path[-1]
    ends[path] = size
    return Tree(items[:size].copy(), positions[:size].copy(), ends[:size].copy(), leaves)
