"""Tables of text, for a terminal or Markdown."""

import re
import shutil
import sys
from dataclasses import dataclass, field

from damro_jax.scoring.intervals import Estimate

GAP = "  "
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
        return self.text(shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize)

    def text(self, width: int) -> str:
        """Columns that do not fit go on below, after the labels again."""
        columns = [self._aligned(number) for number in range(len(self.header))]
        blocks = [columns[: self.labels + 1]]
        for column in columns[self.labels + 1 :]:
            if len(GAP.join(each[0] for each in (*blocks[-1], column))) > width:
                blocks.append(columns[: self.labels])
            blocks[-1].append(column)
        grids = ["\n".join(GAP.join(line).rstrip() for line in zip(*block, strict=True)) for block in blocks]
        return "\n".join(filter(None, [printable(self.title), "\n\n".join(grids), *map(printable, self.notes)]))

    def _aligned(self, number: int) -> list[str]:
        heading, *cells = (printable(row[number]) for row in (self.header, *self.rows))
        width, align = max(map(len, [heading, *cells])), str.ljust if number < self.labels else str.rjust
        return [align(cell, width) for cell in (heading, "-" * width, *cells)]

    def markdown(self) -> str:
        lines = [[markdown_text(cell) for cell in row] for row in (self.header, *self.rows)]
        lines.insert(1, ["---" if n < self.labels else "--:" for n in range(len(self.header))])
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return "\n\n".join([f"### {markdown_text(self.title)}", grid, *map(markdown_text, self.notes)])


def as_text(tables: list[Table]) -> str:
    return "\n\n".join(map(str, tables))
