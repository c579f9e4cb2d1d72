"""Tables of text, for a terminal or Markdown."""

import io
import re
import shutil
import sys
from dataclasses import dataclass, field
from typing import Any

from damro_jax.scoring.intervals import Estimate
from damro_jax.scoring.scores import Scores, shown_splits
from damro_jax.tasks.base import Column

GAP = 2
INTERVALS = "Brackets hold 95% intervals, from resampling images."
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


def cell(scores: Scores, split: str, column: Column, *, signed: bool = False) -> str:
    found = scores.estimates[split][column.metric]
    if column.metric in scores.task.headline:
        return with_interval(found, column.decimals, signed=signed)
    return f"{found.value:.{column.decimals}f}"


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
        """Headings wrap first. Columns that still do not fit go on below, after the labels again."""
        from rich.cells import cell_len

        columns = [list(map(printable, column)) for column in zip(self.header, *self.rows, strict=True)]
        widths = [max(map(cell_len, column)) for column in columns]
        if sum(widths) + GAP * (len(widths) - 1) > width:
            widths = [max(map(cell_len, ["", *heading.split(), *texts])) for heading, *texts in columns]
        blocks = [list(range(min(self.labels + 1, len(columns))))]
        for number in range(self.labels + 1, len(columns)):
            if sum(widths[n] + GAP for n in blocks[-1]) + widths[number] > width:
                blocks.append(list(range(self.labels)))
            blocks[-1].append(number)
        grids = [self._grid([columns[n] for n in block], [widths[n] for n in block], width) for block in blocks]
        return "\n".join(filter(None, [printable(self.title), "\n\n".join(grids), *map(printable, self.notes)]))

    def _grid(self, columns: list[list[str]], widths: list[int], width: int) -> str:
        from rich import box, console, table

        ruled = box.Box("    \n    \n -- \n" + "    \n" * 5, ascii=True)
        grid = table.Table(box=ruled, show_edge=False, pad_edge=False, padding=(0, GAP - 1, 0, 0))
        for number, (column, most) in enumerate(zip(columns, widths, strict=True)):
            side: Any = "left" if number < self.labels else "right"
            grid.add_column(column[0], justify=side, max_width=most, overflow="fold")
        for row in zip(*(column[1:] for column in columns), strict=True):
            grid.add_row(*row)
        page, width = io.StringIO(), min(width, sum(widths) + GAP * len(widths))
        plain: dict[str, Any] = {"markup": False, "emoji": False, "color_system": None, "force_jupyter": False}
        console.Console(file=page, width=width, height=1, **plain).print(grid)
        return "\n".join(map(str.rstrip, page.getvalue().splitlines()))

    def markdown(self) -> str:
        lines = [[markdown_text(text) for text in row] for row in (self.header, *self.rows)]
        lines.insert(1, ["---" if n < self.labels else "--:" for n in range(len(self.header))])
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return "\n\n".join([f"### {markdown_text(self.title)}", grid, *map(markdown_text, self.notes)])


def as_text(tables: list[Table]) -> str:
    return "\n\n".join(map(str, tables))


def scores_table(scores: Scores, notes: list[str]) -> Table:
    task = scores.task
    rows = [[split, *(cell(scores, split, column) for column in task.columns)] for split in shown_splits(task)]
    return Table(task.title, ["split", *(c.heading for c in task.columns)], rows, [task.legend(), INTERVALS, *notes])
