"""The result in one line: a method against its baseline, and whether the images tell them apart."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from damro_jax.reports.scoreboard import EXPECTED, Scoreboard, is_control
from damro_jax.reports.tables import Table, printable, with_interval, with_spread
from damro_jax.runs.variants import BASELINE
from damro_jax.scoring.scores import Scores, headline_columns
from damro_jax.tasks.base import Column


class Finding(NamedTuple):
    method: str
    scores: Scores
    baseline: str
    baseline_scores: Scores
    paper_gain: float | None = None
    expected: bool = False

    @property
    def column(self) -> Column:
        return headline_columns(self.scores.task)[0]

    @property
    def measure(self) -> str:
        title, heading = self.scores.task.title, self.column.heading
        name = heading if heading.startswith(title) else f"{title} {heading}"
        return f"Expected {name}" if self.expected else name

    @property
    def direction(self) -> str:
        return {1: "higher is better", -1: "lower is better", 0: "neither way is better"}[self.column.better]

    def _price(self) -> str:
        """The other headline metrics that are really worse: a model that names no object hallucinates none."""
        worse = []
        for column in headline_columns(self.scores.task)[1:]:
            difference = (self.scores.overall[column.metric] - self.baseline_scores.overall[column.metric]).estimate
            if difference.excludes_zero and column.better * difference.value < 0:
                worse.append(f"{column.heading} is worse by {abs(difference.value):.{column.decimals}f}")
        return f", but {' and '.join(worse)}" if worse else ""

    def texts(self) -> dict[str, str]:
        """Its numbers, as they are shown."""
        metric, decimals = self.column.metric, self.column.decimals
        ours, theirs = self.scores.overall[metric], self.baseline_scores.overall[metric]
        difference = (ours - theirs).estimate
        change = {1: "gain", -1: "loss", 0: "difference"}[self.column.better * (1 if difference.value > 0 else -1)]
        return {
            "score": with_spread(ours, decimals),
            "baseline": with_spread(theirs, decimals),
            "difference": with_interval(difference, decimals, signed=True),
            "verdict": f"a real {change}" if difference.excludes_zero else "within noise",
            "price": self._price() if difference.excludes_zero and change == "gain" else "",
            "paper": "" if self.paper_gain is None else f"{self.paper_gain:+z.{decimals}f}",
        }

    def __str__(self) -> str:
        said = self.texts()
        line = f"{self.measure} ({self.direction}): {self.method} {said['score']}, {self.baseline} {said['baseline']}; "
        line += f"{said['difference']}, {said['verdict']}{said['price']}."
        return printable(line + (f" The paper has {said['paper']}." if said["paper"] else ""))


def findings(board: Scoreboard, paper_gains: Mapping[str, float]) -> list[Finding]:
    """One for each method, or else for each control. Of a grid, the best point stands for the method."""
    kind, column = board.kinds[0], headline_columns(board.task)[0]
    scores = board.folded[kind]
    paired = {row: baseline for row in board.rows if (baseline := board.baseline_of(row))}
    methods = [method for method in dict.fromkeys(map(board.method_of, paired)) if method != BASELINE]
    found = []
    for method in [method for method in methods if not is_control(method)] or methods:
        points = [row for row in paired if board.method_of(row) == method]
        best = max(points, key=lambda row: column.better * scores[row].overall[column.metric].value)
        name = f"{best} (the best of {len(points)} settings)" if len(points) > 1 else best
        plain = paired[best]
        found.append(Finding(name, scores[best], plain, scores[plain], paper_gains.get(best), kind == EXPECTED))
    return found


def with_findings(found: Iterable[Finding], tables: Iterable[Table]) -> str:
    """The result first, and then the details."""
    return "\n\n".join(filter(None, ["\n".join(map(str, found)), *map(str, tables)]))
