"""The paper's evaluations as one page that needs nothing else, and as Markdown."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.ticker import MaxNLocator

from damro_jax.reports.board_tables import board_tables
from damro_jax.reports.findings import findings
from damro_jax.reports.paper import (
    OUTSIDE,
    Pairing,
    beside_the_paper,
    departures,
    paper_gains,
    published_table,
    reference_family,
)
from damro_jax.reports.results import Evaluation
from damro_jax.reports.tables import REAL, markdown_text
from damro_jax.runs.folder import read_run
from damro_jax.scoring.scores import headline_columns, shown_splits
from damro_jax.support.files import write_file
from damro_jax.tasks import published
from damro_jax.tasks.base import Column

FEATURED = "damro"


class Chart(NamedTuple):
    """Every method's interval and published figure in one metric, on one axis."""

    column: Column
    rows: list[Pairing]
    ticks: list[float]

    def place(self, value: float) -> str:
        return f"{100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]):.2f}%"


class Section:
    def __init__(self, evaluation: Evaluation) -> None:
        self.task, board = evaluation.task, evaluation.board
        self.pairings = beside_the_paper(evaluation.run, board, regardless=True)
        self.findings = findings(board, paper_gains(board, self.pairings))
        self.tables = board_tables(board)
        if self.pairings:
            self.tables.insert(2, published_table(self.task, self.pairings, []))

    def charts(self) -> list[Chart]:
        charts, whole = [], shown_splits(self.task)[-1]
        for column in headline_columns(self.task):
            if shown := [each for each in self.pairings if (each.split, each.metric) == (whole, column.metric)]:
                ends = [value for pairing in shown for value in (*pairing.ours, pairing.published)]
                ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(min(ends), max(ends))
                charts.append(Chart(column, shown, list(ticks)))
        return charts


class Report:
    def __init__(self, evaluations: Sequence[Evaluation]) -> None:
        self.sections = list(map(Section, evaluations))
        self.findings = [found for each in self.sections for found in each.findings if found.method == FEATURED]
        """One for each task."""
        run, record = evaluations[0].run, read_run(evaluations[0].folder)
        self.title = f"{record['model']} beside the DAMRO paper"
        self.departures = list(dict.fromkeys(text for each in evaluations for text in departures(each.run)))
        pairings = [pairing for section in self.sections for pairing in section.pairings]
        self.summary = (
            f"{sum(pairing.outside for pairing in pairings)} of {len(pairings)} published figures for "
            f"{published.MODELS[reference_family(run)]} lie outside our 95% intervals, and are marked {OUTSIDE}. "
            "The intervals are over images. A published figure has sampling noise of its own."
        )
        self.comparable = run.model.is_paper_model and all(published.is_paper_data(each.task) for each in evaluations)
        hardware, versions = record["hardware"], record["versions"]
        devices = hardware["hosts"] * hardware["mesh"]["data"] * hardware["mesh"]["model"]
        self.facts = {
            "Data": "; ".join(f"{each.task.title}: {_size(each)}" for each in evaluations),
            "Hardware": f"{devices} x {hardware['device']} ({hardware['machine']}), {run.settings['model']['dtype']}",
            "Seeds": ", ".join(dict.fromkeys(str(variant.seed) for variant in evaluations[0].board.variants)),
            "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        }

    @property
    def warning(self) -> str:
        if self.comparable:
            return ""
        return "The model or the data is not the paper's, so the published figures are only for orientation."

    def html(self) -> str:
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader("damro_jax.reports"), autoescape=True, undefined=jinja2.StrictUndefined
        )
        return templates.get_template("report.html").render(report=self, outside=OUTSIDE, real=REAL)

    def markdown(self) -> str:
        facts = [f"{name}: {fact}" for name, fact in self.facts.items()]
        blocks = [f"# {markdown_text(self.title)}", _bullets(list(map(str, self.findings))), self.warning]
        for section in self.sections:
            blocks += [f"## {section.task.title}", *(table.markdown() for table in section.tables)]
        blocks += ["## Where the protocol differs", markdown_text(self.summary), _bullets(self.departures)]
        blocks += ["## The run", _bullets(facts)]
        return "\n\n".join(filter(None, blocks)) + "\n"

    def __str__(self) -> str:
        """The result, each task's first tables, and what to bear in mind."""
        lines = "\n".join([*map(str, self.findings), self.warning]).rstrip()
        tables = (str(table) for section in self.sections for table in section.tables[:3])
        return "\n\n".join([lines, *tables, "\n- ".join(["Where the protocol differs:", *self.departures])])

    def save(self, folder: Path) -> None:
        write_file(folder / "report.md", self.markdown())
        write_file(folder / "report.html", self.html())


def _size(evaluation: Evaluation) -> str:
    return f"{len(evaluation.task.questions):,} prompts on {len(evaluation.task.pictures):,} images"


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)
