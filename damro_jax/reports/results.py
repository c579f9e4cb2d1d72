"""What an evaluation found, and the files that hold it."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from damro_jax.reports.paper import Pairing, beside_the_paper, departures, published_table
from damro_jax.reports.sweep import draw_sweep
from damro_jax.reports.tables import Table, as_text
from damro_jax.runs.folder import FORMAT
from damro_jax.runs.grid import BASELINE, CONTROLS, GREEDY, Variant
from damro_jax.scoring.intervals import RESAMPLES
from damro_jax.scoring.scores import Marks, Scores, headline_columns, mark, rounded, score, shown_splits, table_notes
from damro_jax.scoring.yes_bias import greedy_with_bias, sampled_with_bias
from damro_jax.support.files import write_file, write_json
from damro_jax.tasks.base import Answers, Column, YesNoTask

if TYPE_CHECKING:
    from damro_jax.runs.runner import Run

OUTPUTS = ("answers", "scores.json", "expected.json", "statistics.json", "sweep.png")
SAMPLED, EXPECTED = "scores", "expected"
OTHER_TOKENS = Column("unparsed", "other tokens")

Values = dict[str, dict[str, dict[str, float]]]
"""By method, split and metric."""


def yes_bias_name(variant: Variant) -> str:
    return f"yes-bias-for-{variant.name}"


class Evaluation:
    """`print` it for the tables."""

    def __init__(self, run: "Run", folder: Path, answers: dict[str, Answers]) -> None:
        self.run, self.task, self.folder = run, run.task, folder
        self.answers = answers
        """By method and split, in the questions' order."""
        self._variants = {variant.name: variant for variant in run.variants}
        self._is_grid = any(variant.swept for variant in run.variants)

    @property
    def scores(self) -> Values:
        """As in scores.json."""
        values = {name: found.values() for name, found in self.measured.get(SAMPLED, {}).items()}
        return {name: found if name in self._variants else rounded(found) for name, found in values.items()}

    @property
    def expected(self) -> Values:
        """As in expected.json: the scores to expect from sampling the first token, on yes-or-no tasks."""
        return rounded({name: found.values() for name, found in self.measured.get(EXPECTED, {}).items()})

    @property
    def statistics(self) -> dict[str, Any]:
        """As in statistics.json."""
        found: dict[str, Any] = {"format": FORMAT, "resamples": RESAMPLES}
        for kind, measured in self.measured.items():
            found[kind] = {name: scores.intervals() for name, scores in measured.items()}
            found[f"{kind}_differences"] = {name: scores.intervals() for name, scores in self.differences[kind].items()}
        return found | {"published": [pairing.as_json() for pairing in self.published]}

    @cached_property
    def measured(self) -> dict[str, dict[str, Scores]]:
        """By kind, then method."""
        if not (self.answers and self.task.scored):
            return {}
        marks = {(kind, name): found for kind, named in self._marks().items() for name, found in named.items()}
        measured: dict[str, dict[str, Scores]] = {}
        for (kind, name), scores in score(self.task, marks).items():
            measured.setdefault(kind, {})[name] = scores
        return measured

    @cached_property
    def differences(self) -> dict[str, dict[str, Scores]]:
        """Each method minus `original`, and minus each control."""
        pairs = [
            (name, self._baseline(variant)) for name, variant in self._variants.items() if variant.method != BASELINE
        ]
        for target in self._targets():
            controls = [
                name for name, other in self._variants.items() if other.method in CONTROLS and other.goes_with(target)
            ]
            pairs += [(target.name, control) for control in (*controls, yes_bias_name(target))]
        return {
            kind: {f"{a} - {b}": found[a].headline() - found[b] for a, b in pairs if a in found and b in found}
            for kind, found in self.measured.items()
        }

    @cached_property
    def published(self) -> list[Pairing]:
        return beside_the_paper(self.run, self.answers) if SAMPLED in self.measured else []

    def _baseline(self, variant: Variant) -> str:
        found = (
            name for name, other in self._variants.items() if other.method == BASELINE and other.goes_with(variant)
        )
        return next(found, "")

    def _targets(self) -> list[Variant]:
        """The methods whose gains the controls put to the test."""
        return [v for v in self.run.variants if self.run.controls and v.method not in (BASELINE, *CONTROLS)]

    def _marks(self) -> dict[str, dict[str, Marks]]:
        task, splits = self.task, self.task.splits
        if not isinstance(task, YesNoTask):
            return {SAMPLED: {name: mark(task, answers) for name, answers in self.answers.items()}}

        def said(name: str) -> np.ndarray:
            return np.concatenate([task.verdicts(split, self.answers[name][split]) for split in splits])

        def first_token(name: str) -> np.ndarray:
            return np.array([answer[-2:] for split in splits for answer in self.answers[name][split]])

        # The greedy control draws nothing, so what it says is what to expect of it.
        expected = {name: (said if v.method == GREEDY else first_token)(name) for name, v in self._variants.items()}
        sampled = {} if self.run.expected_only else {name: said(name) for name in self._variants}
        for target in self._targets():
            plain, name = expected[self._baseline(target)], yes_bias_name(target)
            expected[name] = sampled_with_bias(plain, expected[target.name][:, 0].mean())
            if sampled:
                with_bias = greedy_with_bias if target.decoding.greedy else sampled_with_bias
                sampled[name] = with_bias(plain, sampled[target.name][:, 0].mean())
        ends = np.cumsum([len(asked) for asked in splits.values()])
        return {
            kind: {
                name: {
                    s: task.mark_verdicts(s, part) for s, part in zip(splits, np.split(verdicts, ends), strict=False)
                }
                for name, verdicts in named.items()
            }
            for kind, named in {SAMPLED: sampled, EXPECTED: expected}.items()
        }

    def save(self) -> None:
        """Scores come last, so that a folder with scores is whole."""
        if not self.run.expected_only:
            for name, answers in self.answers.items():
                for file, text in self.task.answer_files(answers, self.run.subject.checkpoint.name).items():
                    write_file(self.folder / "answers" / name / file, text)
        if not self.measured:
            return
        if self._is_grid:
            kind = EXPECTED if EXPECTED in self.measured and not self.run.variants[0].decoding.greedy else SAMPLED
            kind = kind if kind in self.measured else EXPECTED
            picture = draw_sweep(self.task, self.run.variants, self.measured[kind], expected=kind == EXPECTED)
            write_file(self.folder / "sweep.png", picture)
        write_json(self.folder / "statistics.json", self.statistics)
        for name, values in {"expected.json": self.expected, "scores.json": self.scores}.items():
            if values:
                write_json(self.folder / name, values)

    def own_tables(self) -> list[Table]:
        if not self.measured:
            return []
        tables = [self._scores_table()]
        if any(self.differences.values()):
            tables.append(self._differences_table())
        return tables

    def tables(self) -> list[Table]:
        beside = [published_table(self.task, self.published, departures(self.run))] if self.published else []
        return self.own_tables() + beside

    def __str__(self) -> str:
        return as_text(self.tables())

    def _scores_table(self) -> Table:
        task, first = self.task, next(iter(self.measured))
        columns = [(first, column) for column in task.columns]
        notes = table_notes(task, next(iter(self.answers.values())))
        if not self.run.expected_only:
            notes += [f"{name}: {text}" for name, answers in self.answers.items() for text in task.warnings(answers)]
        if EXPECTED in self.measured:
            if first == SAMPLED:
                columns += [(EXPECTED, column) for column in (*headline_columns(task), OTHER_TOKENS)]
            else:
                columns = [(kind, OTHER_TOKENS if c.metric == OTHER_TOKENS.metric else c) for kind, c in columns]
            notes.append(
                "Expected scores are exact for sampling the first token; the share left on other tokens is wrong."
            )
            if self._targets():
                notes.append(
                    "A yes-bias is computed from original's first token, and matched to the method's share of yes."
                )
        splits = [task.overall_name] if self._is_grid else shown_splits(task)
        rows = [
            [name, split, *(self.measured[kind][name].cell(split, column) for kind, column in columns)]
            for name in self.measured[first]
            for split in splits
        ]
        return Table(
            task.title, ["method", "split", *(_heading(task, *pair) for pair in columns)], rows, notes, labels=2
        )

    def _differences_table(self) -> Table:
        task = self.task
        columns = [(kind, column) for kind in self.measured for column in headline_columns(task)]
        rows = [
            [name, *(self.differences[kind][name].cell(task.overall_name, c, signed=True) for kind, c in columns)]
            for name in next(iter(self.differences.values()))
        ]
        header = ["methods", *(_heading(task, *pair) for pair in columns)]
        note = "Where an interval holds 0, these images do not tell the two apart."
        return Table(f"{task.title}: paired differences in the {task.overall_name}", header, rows, [note])


def _heading(task: Any, kind: str, column: Column) -> str:
    return f"expected {column.heading}" if kind == EXPECTED and column.metric in task.headline else column.heading
