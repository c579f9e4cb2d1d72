"""What a measurement holds, and the clocks that it is read from."""

import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import psutil


@dataclass(frozen=True)
class Timing:
    name: str
    work: str
    warm: float
    """Seconds for the whole job; scaled up from `work` where that is a sample."""
    cold: float | None = None
    """The first run, with nothing compiled."""
    peak_bytes: int | None = None
    """Of the accelerator, or of the process on a CPU."""
    counters: dict[str, int] = field(default_factory=dict)
    engine: float | None = None
    """The part of `warm` that is spent generating, without reading questions, scoring or plotting."""
    first_result: float | None = None
    """The part of `engine` that comes before its first result: in a stream, the first token."""


def seconds(call: Callable[..., Any], *args: Any, **keywords: Any) -> float:
    start = time.perf_counter()
    call(*args, **keywords)
    return time.perf_counter() - start


def median_seconds(repeats: int, call: Callable[..., Any], *args: Any) -> float:
    return median(seconds(call, *args) for _ in range(repeats))


def others_cpu_seconds() -> float:
    """A running count of the processor time that went to anything but this process and its finished children."""
    machine = psutil.cpu_times()
    return machine.user + machine.nice + machine.system - sum(os.times()[:4])


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
