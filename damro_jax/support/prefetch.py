"""Keeping background work a bounded distance ahead of its consumer."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import islice


def prefetched[Value](futures: Iterator[Future[Value]], ahead: int) -> Iterator[Value]:
    """The results in order. `futures` must submit its work as it is iterated."""
    pending = deque(islice(futures, ahead))
    while pending:
        pending.extend(islice(futures, 1))
        yield pending.popleft().result()
