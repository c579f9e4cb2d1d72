"""Every way in which one model answered one task: the scores, their means over seeds, and their differences."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from damro_jax.runs.variants import BASELINE, CONTROLS, GREEDY, StoredVariant, axes_of, fold
from damro_jax.scoring.scores import Counts, Scores, count, score
from damro_jax.scoring.yes_bias import greedy_with_bias, sampled_with_bias
from damro_jax.tasks.base import Answers, Task, YesNoTask

SAMPLED, EXPECTED = "scores", "expected"
YES_BIAS = "yes-bias-for-"


def is_control(method: str) -> bool:
    return method in CONTROLS or method.startswith(YES_BIAS)


class Scoreboard:
    def __init__(
        self,
        task: Task,
        variants: Sequence[StoredVariant],
        answers: Mapping[str, Answers],
        *,
        controls: bool = False,
        kinds: Sequence[str] = (SAMPLED,),
    ) -> None:
        """`kinds` says whether to score the answers, what their first tokens lead one to expect, or both."""
        self.task, self.answers, self.controls = task, answers, controls
        self.kinds = [kind for kind in kinds if kind == SAMPLED or isinstance(task, YesNoTask)]
        self._answered = list(variants)
        self._biased = self._yes_bias_sources() if controls and isinstance(task, YesNoTask) else {}
        biased = (each for each in variants if each.name in self._biased)
        self.variants = [
            *variants,
            *(StoredVariant(YES_BIAS + name, YES_BIAS + method, own) for name, method, own in biased),
        ]
        self.axes = axes_of(self.variants)
        self.rows = fold(self.variants)
        """By name, a variant for each seed."""

    @cached_property
    def measured(self) -> dict[str, dict[str, Scores]]:
        """By kind, then by each variant's name."""
        return {kind: score(self.task, self._counts(kind)) for kind in self.kinds}

    @cached_property
    def folded(self) -> dict[str, dict[str, Scores]]:
        """By kind, then by row: the mean over its seeds."""
        return {
            kind: {row: Scores.mean([found[each.name] for each in seeds]) for row, seeds in self.rows.items()}
            for kind, found in self.measured.items()
        }

    @property
    def has_seeds(self) -> bool:
        return any(len(seeds) > 1 for seeds in self.rows.values())

    @property
    def is_grid(self) -> bool:
        return any(self.axes.values())

    def warnings(self) -> list[str]:
        """Each once, after the rows that it applies to under any seed."""
        rows: dict[str, dict[str, None]] = {}
        for row, seeds in self.rows.items():
            for name in (each.name for each in seeds if each.name in self.answers):
                for text in self.task.warnings(self.answers[name]):
                    rows.setdefault(text, {})[row] = None
        return [f"{', '.join(names)}: {text}" for text, names in rows.items()]

    def method_of(self, row: str) -> str:
        return self.rows[row][0].method

    def baseline_of(self, row: str) -> str | None:
        """The row of `original` that draws its tokens in the same way."""
        variant = self.rows[row][0]
        plain = (name for name, (other, *_) in self.rows.items() if other.method == BASELINE)
        fair = (name for name in plain if not variant.other_sampling(self.rows[name][0]))
        return None if variant.method == BASELINE else next(fair, None)

    def controls_of(self, row: str) -> list[str]:
        """The rows that put this one's gain to the test."""
        target = self.rows[row][0]
        if not self.controls or target.method == BASELINE or is_control(target.method):
            return []

        def goes_with(control: StoredVariant) -> bool:
            swept = {*self.axes[target.method], *self.axes[control.method]} & target.settings.keys() - {"greedy"}
            same_point = all(control.settings.get(key, target.settings[key]) == target.settings[key] for key in swept)
            is_its_own = control.method in (*CONTROLS, YES_BIAS + target.method)
            return is_its_own and same_point and not target.other_sampling(control)

        return [name for name, seeds in self.rows.items() if goes_with(seeds[0])]

    @cached_property
    def row_pairs(self) -> list[tuple[str, str]]:
        """Each method with `original`, and then with each control."""
        methods = [row for row in self.rows if not self.method_of(row).startswith(YES_BIAS)]
        pairs = [(row, baseline) for row in methods if (baseline := self.baseline_of(row))]
        return pairs + [(row, control) for row in methods for control in self.controls_of(row)]

    def variant_pairs(self) -> list[tuple[str, str]]:
        """The same pairs, seed by seed."""
        names = {row: [each for each in self.variants if each.row == seeds[0].row] for row, seeds in self.rows.items()}
        return [
            (first.name, second.name)
            for a, b in self.row_pairs
            for first in names[a]
            for second in names[b]
            if first.seed == second.seed or 1 in (len(self.rows[a]), len(self.rows[b]))
        ]

    def _yes_bias_sources(self) -> dict[str, str]:
        """For each variant that gets a yes-bias, the `original` whose first token is biased. No seed changes that."""
        plain = [each for each in self._answered if each.method == BASELINE and self._first_token(each.name).any()]
        targets = (each for each in self._answered if each.method != BASELINE and not is_control(each.method))
        return {each.name: other.name for each in targets for other in plain[::-1] if not each.other_sampling(other)}

    def _first_token(self, name: str) -> np.ndarray:
        return np.array([(answer.yes, answer.no) for split in self.answers[name].values() for answer in split])

    def _counts(self, kind: str) -> dict[str, Counts]:
        task = self.task
        if not isinstance(task, YesNoTask):
            return {variant.name: count(task, self.answers[variant.name]) for variant in self._answered}
        verdicts = {}
        for name, method, _ in self._answered:
            # The greedy control draws nothing, so what it says is what to expect of it.
            if kind == SAMPLED or method == GREEDY:
                verdicts[name] = np.concatenate([task.verdicts(s, self.answers[name][s]) for s in task.splits])
            else:
                verdicts[name] = self._first_token(name)
        plain = {source: self._first_token(source) for source in set(self._biased.values())}
        for name, _, settings in (each for each in self._answered if each.name in self._biased):
            with_bias = greedy_with_bias if kind == SAMPLED and settings["greedy"] else sampled_with_bias
            verdicts[YES_BIAS + name] = with_bias(plain[self._biased[name]], verdicts[name][:, 0].mean())
        return {name: _count_verdicts(task, said) for name, said in verdicts.items()}


def _count_verdicts(task: YesNoTask, verdicts: np.ndarray) -> Counts:
    """From the verdicts on the questions of all splits in a row."""
    starts = np.cumsum([len(asked) for asked in task.splits.values()])[:-1]
    parts = zip(task.splits, np.split(verdicts, starts), strict=True)
    return {split: task.count_verdicts(split, part) for split, part in parts}
