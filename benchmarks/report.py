"""Figures against their targets, as tables and as JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.timing import Timing


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most

    @property
    def verdict(self) -> str:
        if self.met is None:
            return ""
        bound = f"at least {self.at_least:g}" if self.at_most is None else f"at most {self.at_most:g}"
        return f"{bound}: {'met' if self.met else 'MISSED'}"


@dataclass
class Outcome:
    setting: str
    """The model and size that the figures hold for."""
    timings: list[Timing] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"figures": [asdict(figure) | {"met": figure.met} for figure in self.figures]}

    def show(self, name: str, console: Console) -> None:
        def number(value: float | None, scale: float = 1) -> str:
            return "" if value is None else f"{value / scale:.2f}"

        timings = Table("run", "work", "cold, s", "warm, s", "peak, GB", box=box.SIMPLE_HEAD, show_edge=False)
        for each in self.timings:
            timings.add_row(each.name, each.work, number(each.cold), number(each.warm), number(each.peak_bytes, 1e9))
        figures = Table("figure", "value", "target", box=box.SIMPLE_HEAD, show_edge=False)
        for figure in self.figures:
            figures.add_row(figure.name, f"{figure.value:.4g} {figure.unit}", figure.verdict)
        console.print(f"\n{name}: {self.setting}\n", style="bold")
        console.print(*([timings, ""] if self.timings else []), figures)
