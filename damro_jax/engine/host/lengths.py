"""The lengths that a group's batches are padded to. Each one is compiled, so one that saves little is not used."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

from damro_jax.engine.host.jobs import Job
from damro_jax.engine.host.shapes import FEW_JOBS, coarse_bucket, fine_bucket
from damro_jax.engine.host.tree_builder import PromptTree
from damro_jax.families.processor import Processor

MOST_LENGTHS = 4
# A compile is paid once and padding in every run, so one of the last few lengths goes only for this share of a compile.
LAST_LENGTHS_SHARE = 0.01
DEPTH_STEP = 128
# Small calls come again and again, and each pays for its padding, so it may cost only this share of a compile.
SMALL_CALL_SHARE = 0.1


def kept_lengths(needed: Iterable[int], compile_tokens: float) -> list[int]:
    """In order. Lengths are given up, cheapest first, for as long as their padding costs less than compiling them."""
    counts = Counter(needed)
    while len(counts) > 1:
        padding, short, long = min(((b - a) * counts[a], a, b) for a, b in pairwise(sorted(counts)))
        if padding > compile_tokens * (1 if len(counts) > MOST_LENGTHS else LAST_LENGTHS_SHARE):
            break
        counts[long] += counts.pop(short)
    return sorted(counts)


def round_up(needed: int, kept: Sequence[int]) -> int:
    return kept[bisect_left(kept, needed)]


def tile_lengths(batches: Sequence[Sequence[Job]], processor: Processor, compile_tokens: float) -> list[int]:
    """The first pictures of a batch's jobs are encoded together, then the second, and so on."""
    together = (each for jobs in batches for each in zip(*(job.group.layouts for job in jobs), strict=True))
    return kept_lengths((max(map(processor.tile_tokens, layouts)) for layouts in together), compile_tokens)


class TreeLengths:
    def __init__(self, batches: Sequence[Sequence[PromptTree]], token_step: int, compile_tokens: float) -> None:
        """`compile_tokens` is the padding, in each tree of a batch, that takes as long to read as a compile."""
        needed = [fine_bucket(max(tree.size for tree in trees), token_step) for trees in batches]
        self._kept = kept_lengths(needed, compile_tokens)
        if 0 < sum(map(len, batches)) <= FEW_JOBS:
            coarse = coarse_bucket(max(needed))
            if sum(coarse - each for each in needed) <= SMALL_CALL_SHARE * compile_tokens:
                self._kept = [coarse]
        self._depths = Counter[int]()
        for trees, tokens in zip(batches, needed, strict=True):
            length = self.length(trees)
            depth = DEPTH_STEP * (1 + max(int(each.tree.positions.max()) for each in trees) // DEPTH_STEP)
            # A tree that is nearly all one path gains nothing from its depth, and would compile anew for each.
            self._depths[length] = max(self._depths[length], depth if depth + 2 * DEPTH_STEP < tokens else length)

    def length(self, trees: Sequence[PromptTree]) -> int:
        return round_up(max(tree.size for tree in trees), self._kept)

    def depth(self, length: int) -> int:
        """A bound for every tree of that length."""
        return self._depths[length]
