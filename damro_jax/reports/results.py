"""What an evaluation found, and the files that hold it."""

import html
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from damro_jax.checkpoint.loaded import LoadedModel
from damro_jax.reports.board_tables import board_tables
from damro_jax.reports.findings import findings, with_findings
from damro_jax.reports.paper import Pairing, beside_the_paper, departures, paper_gains, published_table
from damro_jax.reports.saved import save_first_tokens
from damro_jax.reports.scoreboard import EXPECTED, SAMPLED, Scoreboard
from damro_jax.reports.sweep import draw_sweep
from damro_jax.reports.tables import Table
from damro_jax.runs.folder import FORMAT, load_task_for
from damro_jax.runs.grid import Methods
from damro_jax.runs.hosts import Hosts, join
from damro_jax.runs.lazy_model import MODEL_OPTIONS, LazyModel
from damro_jax.runs.runner import DEFAULT_METHODS, Holdings, Run
from damro_jax.runs.work import Lengths
from damro_jax.scoring.scores import Scores, rounded
from damro_jax.support.files import PathName, as_path, write_file, write_json
from damro_jax.tasks.base import Figures, Task
from damro_jax.tasks.registry import benchmark_named


class Evaluation:
    """All that the run's folder holds. `print` it for the tables."""

    def __init__(self, run: Run, folder: Path, holdings: Holdings) -> None:
        self.run, self.task, self.folder = run, run.task, folder
        self.answers = holdings.answers
        """By method and split, in the questions' order."""
        kinds = [EXPECTED] if run.expected_only else [SAMPLED, EXPECTED]
        kinds = kinds if self.answers and self.task.scored else []
        self.board = Scoreboard(self.task, holdings.variants, self.answers, controls=holdings.controls, kinds=kinds)

    @property
    def measured(self) -> dict[str, dict[str, Scores]]:
        """By kind, then method. Empty where there is nothing to score."""
        return self.board.measured

    @property
    def scores(self) -> dict[str, Figures]:
        """As in scores.json."""
        values = {name: found.values() for name, found in self.measured.get(SAMPLED, {}).items()}
        return {name: found if name in self.answers else rounded(found) for name, found in values.items()}

    @property
    def expected(self) -> dict[str, Figures]:
        """As in expected.json: the scores to expect from sampling the first token, on yes-or-no tasks."""
        return rounded({name: found.values() for name, found in self.measured.get(EXPECTED, {}).items()})

    @property
    def statistics(self) -> dict[str, Any]:
        """As in statistics.json."""
        board = self.board
        found = {"format": FORMAT} | _intervals(self.measured, board.variant_pairs())
        if board.has_seeds:
            seeds = {row: [variant.seed for variant in variants] for row, variants in board.rows.items()}
            found["over_seeds"] = {"seeds": seeds} | _intervals(board.folded, board.row_pairs)
        return found | {"published": [pairing.as_json() for pairing in self.published]}

    @cached_property
    def published(self) -> list[Pairing]:
        return beside_the_paper(self.run, self.board) if SAMPLED in self.measured else []

    def save(self) -> None:
        """Scores come last, so that a folder with scores is whole."""
        if not self.run.expected_only:
            for name, answers in self.answers.items():
                for file, text in self.task.answer_files(answers, self.run.model.checkpoint.name).items():
                    write_file(self.folder / "answers" / name / file, text)
            save_first_tokens(self.board, self.folder)
        if not self.measured:
            return
        if self.board.is_grid or self.board.has_seeds:
            write_file(self.folder / "sweep.png", draw_sweep(self.board))
        write_json(self.folder / "statistics.json", self.statistics)
        for name, values in {"expected.json": self.expected, "scores.json": self.scores}.items():
            if values:
                write_json(self.folder / name, values)

    def tables(self) -> list[Table]:
        beside = [published_table(self.task, self.published, departures(self.run))] if self.published else []
        return board_tables(self.board) + beside if self.measured else []

    def __str__(self) -> str:
        lines = findings(self.board, paper_gains(self.board, self.published)) if self.measured else []
        return with_findings(lines, self.tables())

    def _repr_html_(self) -> str:
        """For notebooks."""
        text = str(self) or f"The answers are in {self.folder}"
        return f"<pre>{html.escape(text)}</pre>"


def _intervals(measured: dict[str, dict[str, Scores]], pairs: Sequence[tuple[str, str]]) -> dict[str, Any]:
    found = {}
    for kind, scores in measured.items():
        found[kind] = {name: each.intervals() for name, each in scores.items()}
        found[f"{kind}_differences"] = {f"{a} - {b}": (scores[a].headline() - scores[b]).intervals() for a, b in pairs}
    return found


def complete(run: Run, out: PathName, hosts: Hosts, batch_size: int | None = None) -> Evaluation:
    """Answer what is left, and write the results."""
    with run.answered(out, hosts, batch_size) as holdings:
        evaluation = Evaluation(run, as_path(out), holdings)
        evaluation.save()
    return evaluation


def run_evaluation(
    model: LoadedModel | PathName,
    task: str | Task,
    out: PathName,
    *,
    method: Methods = DEFAULT_METHODS,
    controls: bool = False,
    expected_only: bool = False,
    batch_size: int | None = None,
    lengths: Lengths = None,
    distributed: bool = False,
    **options: Any,
) -> Evaluation:
    """Do what `damro evaluate TASK` does, with its options as keywords.

    `model` is a loaded Model or a name. `method` takes names or Method objects. `alpha`, `beta`, `outliers` and `seed`
    take a value or a list. `lengths` fixes the number of tokens in every answer, or in each question's, for timing
    random weights. With `distributed`, the result is empty on every host but the first.
    """

    def take(names: Any) -> dict[str, Any]:
        return {name: options.pop(name) for name in names if name in options}

    with join(distributed) as hosts:
        lazy = LazyModel(model, **take([*MODEL_OPTIONS, "paper_model"]))
        if isinstance(task, str):
            task = load_task_for(out, task, take(option.name for option in benchmark_named(task).task.options), hosts)
        run = Run(lazy, task, method, options, controls=controls, expected_only=expected_only, lengths=lengths)
        return complete(run, out, hosts, batch_size)
