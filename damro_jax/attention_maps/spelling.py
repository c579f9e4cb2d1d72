"""Which tokens spell which part of an answer. A token alone may be half a character, so prefixes are decoded."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

Decode = Callable[[Sequence[int]], str]


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))


class Spelling:
    def __init__(self, decode: Decode, token_ids: Sequence[int]) -> None:
        self.decode, self.token_ids = decode, token_ids
        self.text = decode(token_ids)

    def end_of(self, token: int) -> int:
        """How many characters are complete once this token is written."""
        return common_length(self.decode(self.token_ids[: token + 1]), self.text)

    def token_at(self, character: int) -> int:
        return bisect_right(range(len(self.token_ids)), character, key=self.end_of)

    def pieces(self) -> list[str]:
        """The text, cut into one piece for each token."""
        ends = accumulate(map(self.end_of, range(len(self.token_ids))), max, initial=0)
        return [self.text[start:end] for start, end in pairwise(ends)]
