"""A rehearsal's kernels, added up by stage."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from benchmarks.h100.rehearsal import Rehearsal


@dataclass
class Cost:
    seconds: float = 0
    kernels: float = 0
    bytes: float = 0
    flops: float = 0


@dataclass
class Stage(Cost):
    peak_bytes: int = 0
    programs: int = 0
    compile_seconds: float = 0
    scopes: dict[str, Cost] = field(default_factory=dict)
    """The parts of the stage that lie in each named scope."""


def by_stage(rehearsal: Rehearsal) -> tuple[Stage, dict[str, Stage]]:
    """The whole run, and its stages in the order in which they began. All figures are for one device."""
    whole, stages = Stage(), defaultdict[str, Stage](Stage)
    for program in rehearsal.programs:
        for name, runs in program.runs.items():
            stage = stages[name]
            for kernel in program.kernels:
                count = runs[kernel.site] * kernel.repeats
                for cost in (whole, stage, stage.scopes.setdefault(kernel.scope or name, Cost())):
                    cost.seconds += count * kernel.seconds
                    cost.kernels += count
                    cost.bytes += count * kernel.nbytes
                    cost.flops += count * kernel.flops
        for each in (whole, stages[next(iter(program.runs))]):
            each.programs += 1
            each.compile_seconds += program.compile_seconds
    for name, stage in stages.items():
        stage.peak_bytes = rehearsal.peaks[name]
        whole.peak_bytes = max(whole.peak_bytes, stage.peak_bytes)
    return whole, dict(stages)


def summary(rehearsal: Rehearsal) -> dict[str, Any]:
    whole, stages = by_stage(rehearsal)
    totals = {name: value for name, value in asdict(whole).items() if name != "scopes"}
    return totals | {
        "weight_bytes": rehearsal.weight_bytes,
        "counters": rehearsal.counters,
        "stages": {name: asdict(stage) for name, stage in stages.items()},
    }
