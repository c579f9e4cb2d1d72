"""The table of `damro table` in each of its formats."""

import csv
import io
import re
import sys
import unicodedata
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from damro_jax.reports.tables import REAL, SEEDS, Table, in_full, printable, with_spread
from damro_jax.scoring.intervals import Statistic
from damro_jax.tasks.base import Column

BEST = "^"
MARKED = "marks a real difference from original: the 95% interval of their paired difference leaves out 0."
FORMULA_STARTS = ("=", "+", "-", "@")
LATEX_TEXT = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "\u00b1": r"$\pm$",
    "\u2191": r"$\uparrow$",
    "\u2193": r"$\downarrow$",
}
# Those that LaTeX can set over a letter with no further package: grave, acute, circumflex, tilde and diaeresis.
ACCENTS = "\u0300\u0301\u0302\u0303\u0308"


class Heading(NamedTuple):
    task: str
    split: str
    """Empty for the whole task."""
    column: Column

    @property
    def group(self) -> str:
        return f"{self.task} {self.split}".strip()

    @property
    def text(self) -> str:
        return self.column.heading + self.column.arrow


class Cell(NamedTuple):
    score: Statistic
    difference: Statistic | None
    """From `original`, where the same model has one."""
    best: bool
    seeds: int

    @property
    def real(self) -> bool:
        return self.difference is not None and self.difference.estimate.excludes_zero


@dataclass(repr=False)
class PaperTable:
    headings: list[Heading]
    cells: dict[tuple[str, str], dict[Heading, Cell]]
    """By model and method."""
    intervals: bool
    remarks: list[str]
    """What to know about the runs, which is no part of the table."""

    def records(self) -> list[dict[str, Any]]:
        """A dict for each row. Every score has keys for its interval, its spread and its difference from `original`."""
        records = []
        for (model, method), cells in self.cells.items():
            record: dict[str, Any] = {"model": model, "method": method}
            for heading in self.headings:
                task, metric = heading.group.lower(), heading.column.metric
                name = re.sub(r"\W+", "_", metric if metric.startswith(f"{task}_") else f"{task} {metric}")
                record |= {name + suffix: value for suffix, value in _fields(cells.get(heading)).items()}
            records.append(record)
        return records

    def csv(self) -> str:
        """Text is quoted, and a spreadsheet takes none of it for a formula."""

        def as_text(value: Any) -> Any:
            if not isinstance(value, str):
                return round(value, 4) + 0.0 if isinstance(value, float) else value
            return "'" * printable(value).lstrip().startswith(FORMULA_STARTS) + printable(value)

        records, page = self.records(), io.StringIO()
        lines = [records[0], *(record.values() for record in records)]
        csv.writer(page, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(
            map(as_text, row) for row in lines
        )
        return page.getvalue()

    def text(self) -> str:
        """A file or a pipe has no bold, so there the best is marked."""
        return str(self._table(best="" if sys.stdout.isatty() else BEST))

    def markdown(self) -> str:
        return self._table().markdown()

    __repr__ = text
    _repr_markdown_ = markdown

    def latex(self) -> str:
        """A `tabular` for booktabs, with the legend as a comment to take into the caption."""
        groups, rules, start = ["", ""], "", 3
        for group, members in groupby(self.headings, key=lambda heading: heading.group):
            width = len(list(members))
            groups.append(rf"\multicolumn{{{width}}}{{c}}{{{_latex(group)}}}")
            rules += rf"\cmidrule(lr){{{start}-{start + width - 1}}}"
            start += width
        lines = [
            r"% Needs \usepackage{booktabs}.",
            *(f"% {note}".replace("\u00b1", "+-") for note in self._legend("Bold")),
        ]
        lines += [rf"\begin{{tabular}}{{ll{'r' * len(self.headings)}}}", r"\toprule", _latex_row(groups), rules]
        lines.append(_latex_row(["Model", "Method", *(_latex(heading.text) for heading in self.headings)]))
        for model, rows in groupby(self.cells.items(), key=lambda item: item[0][0]):
            lines.append(r"\midrule")
            for number, ((_, method), cells) in enumerate(rows):
                scores = (self._latex_cell(cells.get(heading), heading) for heading in self.headings)
                lines.append(_latex_row(["" if number else _latex(model), _latex(method), *scores]))
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"]) + "\n"

    def _latex_cell(self, cell: Cell | None, heading: Heading) -> str:
        if cell is None:
            return "--"
        value, _, rest = self._shown(cell, heading).partition(" ")
        value = rf"\textbf{{{value}}}" if cell.best else value
        return value + (rf"\,{{\scriptsize {_latex(rest)}}}" if rest else "") + (r"\rlap{$^*$}" if cell.real else "")

    def _shown(self, cell: Cell, heading: Heading) -> str:
        return (in_full if self.intervals else with_spread)(cell.score, heading.column.decimals)

    def _legend(self, best: str) -> list[str]:
        seeds = sorted({cell.seeds for cells in self.cells.values() for cell in cells.values()} - {1})
        counted = SEEDS.replace("several", " or ".join(map(str, seeds)))
        brackets = ["Brackets hold 95% intervals, over images."] * self.intervals
        return [f"{best} marks each model's best.", f"{REAL} {MARKED}", *[counted] * bool(seeds), *brackets]

    def _table(self, best: str = "") -> Table:
        def text(cell: Cell | None, heading: Heading) -> str:
            marks = REAL * cell.real + best * cell.best if cell else ""
            return (self._shown(cell, heading) if cell else "-") + marks.ljust(1 + len(best))

        rows = [
            [*labels, *(text(cells.get(each), each) for each in self.headings)] for labels, cells in self.cells.items()
        ]
        bold = {
            (row, column)
            for row, cells in enumerate(self.cells.values())
            for column, heading in enumerate(self.headings, 2)
            if heading in cells and cells[heading].best
        }
        names = [
            each.text if each.text.startswith(each.group) else f"{each.group} {each.text}" for each in self.headings
        ]
        return Table("", ["model", "method", *names], rows, self._legend(best or "Bold"), labels=2, bold=bold)


def _fields(cell: Cell | None) -> dict[str, Any]:
    """By the ending of their keys. None stands for what was not measured."""
    score = cell.score.estimate if cell else [None] * 3
    difference = cell.difference.estimate if cell and cell.difference else [None] * 3
    found = dict(zip(("", "_low", "_high"), score, strict=True))
    found |= {"_spread": cell and cell.score.spread, "_seeds": cell and cell.seeds, "_best": cell and cell.best}
    found |= dict(zip(("_difference", "_difference_low", "_difference_high"), difference, strict=True))
    return found | {"_real": cell.real if cell and cell.difference else None}


def _latex(text: str) -> str:
    """A character that pdfLaTeX would stop at is given by its number."""

    def spelled(character: str) -> str:
        base, *marks = list(unicodedata.normalize("NFD", character))
        settable = character.isascii() or (ord(character) < 256 and base.isascii() and set(marks) <= set(ACCENTS))
        return LATEX_TEXT.get(character) or (character if settable else f"U+{ord(character):04X}")

    return re.sub(r"-(?=-)", "-{}", "".join(map(spelled, printable(text))))


def _latex_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
