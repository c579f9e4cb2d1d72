"""Tables of text, for a terminal or Markdown."""

import io
import re
import shutil
import sys
from dataclasses import dataclass, field
from typing import Any

from damro_jax.scoring.intervals import Estimate, Statistic
from damro_jax.scoring.scores import Scores, shown_splits
from damro_jax.tasks.base import Column

GAP = 2
KEPT_SPACE = "\u2800"
INTERVALS = "Brackets hold 95% intervals, over images."
SEEDS = "A row of several seeds gives their mean, and after \u00b1 their standard deviation."
REAL = "*"
MARKS = f"{REAL} marks a real difference: its interval leaves out 0. Elsewhere, these images do not tell the two apart."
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


def with_spread(found: Statistic, decimals: int) -> str:
    return f"{found.value:z.{decimals}f}" + ("" if found.spread is None else f" \u00b1{found.spread:.{decimals}f}")


def in_full(found: Statistic, decimals: int) -> str:
    """With its interval. A difference is marked where that leaves out 0."""
    if found.is_difference:
        return with_interval(found.estimate, decimals, signed=True) + (REAL if found.estimate.excludes_zero else " ")
    return f"{with_spread(found, decimals)} {with_interval(found.estimate, decimals).partition(' ')[2]}"


def cell(scores: Scores, split: str, column: Column) -> str:
    found = scores.splits[split][column.metric]
    return (
        in_full(found, column.decimals)
        if column.metric in scores.task.headline
        else f"{found.value:.{column.decimals}f}"
    )


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    labels: int = 1
    """How many columns on the left hold names, not numbers."""
    bold: set[tuple[int, int]] = field(default_factory=set)
    """Cells by row and column. Text that is not for a terminal has no bold."""

    def __str__(self) -> str:
        return self.text(shutil.get_terminal_size().columns, styled=True) if sys.stdout.isatty() else self.text()

    def text(self, width: int = sys.maxsize, *, styled: bool = False) -> str:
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
        grids = [self._grid({n: widths[n] for n in block}, width, styled) for block in blocks]
        return "\n".join(filter(None, [printable(self.title), "\n\n".join(grids), *map(printable, self.notes)]))

    def _grid(self, widths: dict[int, int], width: int, styled: bool) -> str:
        """`widths` are by the numbers of the columns to show."""
        from rich import box, console, table, text

        ruled = box.Box("    \n    \n -- \n" + "    \n" * 5, ascii=True)
        grid = table.Table(box=ruled, show_edge=False, pad_edge=False, padding=(0, GAP - 1, 0, 0), header_style="")
        for n, most in widths.items():
            side: Any = "left" if n < self.labels else "right"
            grid.add_column(text.Text(printable(self.header[n])), justify=side, max_width=most, overflow="fold")
        for number, row in enumerate(self.rows):
            # Rich drops a trailing space when it aligns, and one stands in for a mark.
            texts = {
                n: printable(row[n]).replace(" ", KEPT_SPACE) if n >= self.labels else printable(row[n]) for n in widths
            }
            grid.add_row(*(text.Text(texts[n], "bold" if (number, n) in self.bold else "") for n in widths))
        page, width = io.StringIO(), min(width, sum(widths.values()) + GAP * len(widths))
        colours: Any = "standard" if styled and self.bold else None
        console.Console(file=page, width=width, height=1, color_system=colours, force_jupyter=False).print(grid)
        return "\n".join(map(str.rstrip, page.getvalue().replace(KEPT_SPACE, " ").splitlines()))

    def markdown(self) -> str:
        lines = [[markdown_text(text) for text in row] for row in (self.header, *self.rows)]
        for row, column in self.bold:
            lines[1 + row][column] = f"**{lines[1 + row][column].strip()}**"
        lines.insert(1, ["---" if n < self.labels else "--:" for n in range(len(self.header))])
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        title = [f"### {markdown_text(self.title)}"] if self.title else []
        return "\n\n".join([*title, grid, *map(markdown_text, filter(None, self.notes))])


def scores_table(scores: Scores, notes: list[str]) -> Table:
    task = scores.task
    rows = [[split, *(cell(scores, split, column) for column in task.columns)] for split in shown_splits(task)]
    return Table(task.title, ["split", *(c.heading for c in task.columns)], rows, [task.legend(), INTERVALS, *notes])
