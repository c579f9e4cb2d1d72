"""Tables of text, for a terminal or Markdown."""

import re
from dataclasses import dataclass, field

from damro_jax.analysis.statistics import Estimate

CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
MARKDOWN_SYNTAX = re.compile(r"[\\`*<>|&]|\](?=[(\[:])|\b_|_\b")


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return CONTROL_CHARACTERS.sub(" ", text)


def markdown_text(text: str) -> str:
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text))


def with_interval(estimate: Estimate, decimals: int = 2, *, signed: bool = False) -> str:
    value, low, high = (f"{number:{'+' if signed else ''}z.{decimals}f}" for number in estimate)
    return f"{value} [{low}, {high}]"


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    labels: int = 1
    """How many columns on the left hold names, not numbers."""

    def __str__(self) -> str:
        lines = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        aligned = [
            "  ".join((str.ljust if n < self.labels else str.rjust)(cell, widths[n]) for n, cell in enumerate(line))
            for line in lines
        ]
        return "\n".join(filter(None, [printable(self.title), *map(str.rstrip, aligned), *map(printable, self.notes)]))

    def markdown(self) -> str:
        lines = [[markdown_text(cell) for cell in row] for row in (self.header, *self.rows)]
        lines.insert(1, ["---" if n < self.labels else "--:" for n in range(len(self.header))])
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return "\n\n".join([f"### {markdown_text(self.title)}", grid, *map(markdown_text, self.notes)])


def as_text(tables: list[Table]) -> str:
    return "\n\n".join(map(str, tables))
