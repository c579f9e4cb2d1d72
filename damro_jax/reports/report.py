"""The paper's evaluations as one page that needs nothing else, and as Markdown."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from damro_jax.reports.paper import OUTSIDE, Pairing, beside_the_paper, departures, published_table, reference_family
from damro_jax.reports.results import Evaluation
from damro_jax.reports.tables import Table, markdown_text
from damro_jax.runs.folder import read_run
from damro_jax.scoring.scores import headline_columns, shown_splits
from damro_jax.support.files import write_file
from damro_jax.tasks import published


class Section(NamedTuple):
    evaluation: Evaluation
    pairings: list[Pairing]

    def tables(self) -> list[Table]:
        beside = [published_table(self.evaluation.task, self.pairings, [])] if self.pairings else []
        return [*beside, *self.evaluation.own_tables()]

    def charts(self) -> list[dict[str, Any]]:
        """For each headline metric: every method's interval and published figure, as shares of one axis."""
        task, charts = self.evaluation.task, []
        split = shown_splits(task)[-1]
        for column in headline_columns(task):
            if shown := [p for p in self.pairings if (p.split, p.metric) == (split, column.metric)]:
                ends = [value for pairing in shown for value in (*pairing.ours, pairing.published)]
                margin = 0.06 * (max(ends) - min(ends)) or 1
                axis = {"start": min(ends) - margin, "length": max(ends) - min(ends) + 2 * margin}
                charts.append(
                    {"title": f"{column.heading}, {split}", "decimals": column.decimals, "rows": shown} | axis
                )
        return charts


class Report:
    def __init__(self, evaluations: Sequence[Evaluation]) -> None:
        self.sections = [
            Section(each, beside_the_paper(each.run, each.answers, regardless=True)) for each in evaluations
        ]
        run, record = evaluations[0].run, read_run(evaluations[0].folder)
        self.title = f"{record['model']} beside the DAMRO paper"
        self.departures = list(dict.fromkeys(text for each in evaluations for text in departures(each.run)))
        pairings = [pairing for section in self.sections for pairing in section.pairings]
        self.summary = (
            f"{sum(pairing.outside for pairing in pairings)} of {len(pairings)} published figures for "
            f"{published.MODELS[reference_family(run)]} lie outside our 95% intervals, and are marked {OUTSIDE}. "
            "The intervals come from resampling images. A published figure has sampling noise of its own."
        )
        self.comparable = run.model.is_paper_model and all(published.is_paper_data(each.task) for each in evaluations)
        hardware, versions = record["hardware"], record["versions"]
        devices = hardware["hosts"] * hardware["mesh"]["data"] * hardware["mesh"]["model"]
        self.facts = {
            "Data": "; ".join(f"{each.task.title}: {_size(each)}" for each in evaluations),
            "Hardware": f"{devices} x {hardware['device']} ({hardware['machine']}), {run.settings['model']['dtype']}",
            "Seed": str(run.variants[0].decoding.seed),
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
        return templates.get_template("report.html").render(report=self, outside=OUTSIDE)

    def markdown(self) -> str:
        facts = [f"{name}: {fact}" for name, fact in self.facts.items()]
        blocks = [f"# {markdown_text(self.title)}", self.warning, markdown_text(self.summary), _bullets(facts)]
        blocks += ["## Where the protocol differs", _bullets(self.departures)]
        for section in self.sections:
            blocks += [f"## {section.evaluation.task.title}", *(table.markdown() for table in section.tables())]
        return "\n\n".join(filter(None, blocks)) + "\n"

    def save(self, folder: Path) -> None:
        write_file(folder / "report.md", self.markdown())
        write_file(folder / "report.html", self.html())


def _size(evaluation: Evaluation) -> str:
    questions = evaluation.task.questions
    return (
        f"{len(questions):,} prompts on {len({path for question in questions for path in question.pictures}):,} images"
    )


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)
