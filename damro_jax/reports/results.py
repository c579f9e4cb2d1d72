"""What an evaluation found, and the files that hold it."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from damro_jax.checkpoint.loaded import LoadedModel
from damro_jax.reports.paper import Pairing, beside_the_paper, departures, published_table
from damro_jax.reports.sweep import draw_sweep
from damro_jax.reports.tables import INTERVALS, Table, as_text, cell
from damro_jax.runs.folder import FORMAT, load_task_for
from damro_jax.runs.grid import BASELINE, CONTROLS, GREEDY, Methods, Variant
from damro_jax.runs.hosts import Hosts, join
from damro_jax.runs.lazy_model import MODEL_OPTIONS, LazyModel
from damro_jax.runs.runner import DEFAULT_METHODS, Run
from damro_jax.runs.work import Lengths
from damro_jax.scoring.intervals import RESAMPLES
from damro_jax.scoring.scores import Counts, Scores, count, headline_columns, rounded, score, shown_splits
from damro_jax.scoring.yes_bias import greedy_with_bias, sampled_with_bias
from damro_jax.support.files import PathName, as_path, write_file, write_json
from damro_jax.tasks.base import Answers, Column, Task, YesNoTask
from damro_jax.tasks.registry import benchmark_named

SAMPLED, EXPECTED = "scores", "expected"
OTHER_TOKENS = Column("unparsed", "first token is neither")

Values = dict[str, dict[str, dict[str, float]]]
"""By method, split and metric."""


def yes_bias_name(variant: Variant) -> str:
    return f"yes-bias-for-{variant.name}"


class Evaluation:
    """`print` it for the tables."""

    def __init__(self, run: Run, folder: Path, answers: dict[str, Answers]) -> None:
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
        counts = {(kind, name): found for kind, named in self._counts().items() for name, found in named.items()}
        measured: dict[str, dict[str, Scores]] = {}
        for (kind, name), scores in score(self.task, counts).items():
            measured.setdefault(kind, {})[name] = scores
        return measured

    @cached_property
    def differences(self) -> dict[str, dict[str, Scores]]:
        """Each method minus `original`, and minus each control."""
        pairs = [(each.name, self._baseline(each)) for each in self.run.variants if each.method != BASELINE]
        for target in self._targets():
            controls = [each.name for each in self.run.variants if each.method in CONTROLS and each.goes_with(target)]
            pairs += [(target.name, control) for control in (*controls, yes_bias_name(target))]
        return {
            kind: {f"{a} - {b}": found[a].headline() - found[b] for a, b in pairs if a in found and b in found}
            for kind, found in self.measured.items()
        }

    @cached_property
    def published(self) -> list[Pairing]:
        return beside_the_paper(self.run, self.answers) if SAMPLED in self.measured else []

    def _baseline(self, variant: Variant) -> str:
        baselines = (other for other in self.run.variants if other.method == BASELINE)
        return next((other.name for other in baselines if other.goes_with(variant)), "")

    def _targets(self) -> list[Variant]:
        """The methods whose gains the controls put to the test."""
        return [v for v in self.run.variants if self.run.controls and v.method not in (BASELINE, *CONTROLS)]

    def _counts(self) -> dict[str, dict[str, Counts]]:
        """By kind, then method."""
        task = self.task
        if not isinstance(task, YesNoTask):
            return {SAMPLED: {name: count(task, answers) for name, answers in self.answers.items()}}
        sampled, expected = {}, {}
        for name, answers in self.answers.items():
            sampled[name] = np.concatenate([task.verdicts(split, answers[split]) for split in task.splits])
            first_token = np.array([(answer.yes, answer.no) for _, answer in task.pairs(answers)])
            # The greedy control draws nothing, so what it says is what to expect of it.
            expected[name] = sampled[name] if self._variants[name].method == GREEDY else first_token
        for target in self._targets():
            plain, name = expected[self._baseline(target)], yes_bias_name(target)
            with_bias = greedy_with_bias if target.decoding.greedy else sampled_with_bias
            sampled[name] = with_bias(plain, sampled[target.name][:, 0].mean())
            expected[name] = sampled_with_bias(plain, expected[target.name][:, 0].mean())
        kinds = {EXPECTED: expected} if self.run.expected_only else {SAMPLED: sampled, EXPECTED: expected}
        return {kind: _count_verdicts(task, verdicts) for kind, verdicts in kinds.items()}

    def save(self) -> None:
        """Scores come last, so that a folder with scores is whole."""
        if not self.run.expected_only:
            for name, answers in self.answers.items():
                for file, text in self.task.answer_files(answers, self.run.model.checkpoint.name).items():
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
        tables = [self._scores_table()] if self.measured else []
        return [*tables, self._differences_table()] if any(self.differences.values()) else tables

    def tables(self) -> list[Table]:
        beside = [published_table(self.task, self.published, departures(self.run))] if self.published else []
        return self.own_tables() + beside

    def __str__(self) -> str:
        return as_text(self.tables())

    def _scores_table(self) -> Table:
        task, first = self.task, next(iter(self.measured))
        columns = [(first, column) for column in task.columns]
        notes = [task.legend(), INTERVALS, *task.caveats(next(iter(self.answers.values())))]
        if not self.run.expected_only:
            notes += [f"{name}: {text}" for name, answers in self.answers.items() for text in task.warnings(answers)]
        if EXPECTED in self.measured:
            if first == SAMPLED:
                columns += [(EXPECTED, column) for column in (*headline_columns(task), OTHER_TOKENS)]
            else:
                columns = [(kind, OTHER_TOKENS if c.metric == OTHER_TOKENS.metric else c) for kind, c in columns]
            notes.append(
                "Expected scores are exact for sampling the first token; a token that is neither yes nor no is wrong."
            )
            if self._targets():
                notes.append(
                    "A yes-bias is computed from original's first token, and matched to the method's share of yes."
                )
        splits = [task.overall_name] if self._is_grid else shown_splits(task)
        rows = [
            [name, split, *(cell(self.measured[kind][name], split, column) for kind, column in columns)]
            for name in self.measured[first]
            for split in splits
        ]
        header = ["method", "split", *(_heading(task, *pair) for pair in columns)]
        return Table(task.title, header, rows, notes, labels=2)

    def _differences_table(self) -> Table:
        task = self.task
        columns = [(kind, column) for kind in self.measured for column in headline_columns(task)]
        rows = [
            [name, *(cell(self.differences[kind][name], task.overall_name, c, signed=True) for kind, c in columns)]
            for name in next(iter(self.differences.values()))
        ]
        header = ["methods", *(_heading(task, *pair) for pair in columns)]
        note = "Where an interval holds 0, these images do not tell the two apart."
        return Table(f"{task.title}: paired differences in the {task.overall_name}", header, rows, [note])


def _heading(task: Task, kind: str, column: Column) -> str:
    return f"expected {column.heading}" if kind == EXPECTED and column.metric in task.headline else column.heading


def _count_verdicts(task: YesNoTask, verdicts: dict[str, np.ndarray]) -> dict[str, Counts]:
    """From each method's verdicts on the questions of all splits in a row."""
    starts = np.cumsum([len(asked) for asked in task.splits.values()])[:-1]
    counts = {}
    for name, said in verdicts.items():
        parts = zip(task.splits, np.split(said, starts), strict=True)
        counts[name] = {split: task.count_verdicts(split, part) for split, part in parts}
    return counts


def complete(run: Run, out: PathName, hosts: Hosts, batch_size: int | None = None) -> Evaluation:
    """Answer what is left, and write the results."""
    with run.answered(out, hosts, batch_size) as answers:
        evaluation = Evaluation(run, as_path(out), answers)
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
