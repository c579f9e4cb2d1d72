"""The two sides of a comparison: each a method of one of our runs, or any tool's answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from damro_jax.runs.folder import IMAGES, JOURNAL, RECORD, read_run
from damro_jax.runs.variants import BASELINE, fold, stored_variants
from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName, as_path
from damro_jax.support.progress import remark
from damro_jax.tasks.registry import StudiedTask, benchmark_named
from damro_jax.tasks.replies import AnswerSet


@dataclass(eq=False)
class Side:
    answers: AnswerSet
    run: dict[str, Any] | None = None
    """The run.json that goes with it."""
    method: str = ""

    @property
    def path(self) -> Path:
        return self.answers.path

    @property
    def inputs(self) -> list[Path]:
        """The files that no output may replace."""
        if not self.run:
            return self.answers.files
        folder = self.run_folder
        return [*(folder / name for name in (RECORD, IMAGES, JOURNAL)), *folder.glob("answers/*/*")]

    @property
    def run_folder(self) -> Path:
        return (self.path if self.path.is_dir() else self.path.parent).resolve().parents[1]

    @property
    def decoding(self) -> dict[str, Any]:
        return self.run["settings"]["methods"][self.method] if self.run else {}


Seeds = list[Side]
"""One method's repeats."""


def answer_sets(sides: Sequence[Side], answer_key: str | None) -> list[AnswerSet]:
    """The key is for the other tools' files that have it. If none has, each will say so."""
    sets = [side.answers for side in sides]
    if answer_key:
        foreign = [answers for answers in sets if not answers.run_task]
        for answers in [answers for answers in foreign if answers.has_key(answer_key)] or foreign or sets:
            answers.answer_key = answer_key
    return sets


def pair_sides(
    first: PathName, second: PathName | None, methods: Sequence[str] | None, *, folded: bool = True
) -> list[tuple[Seeds, Seeds]]:
    """Without `methods`: two runs' common methods, or one run's first method against each of its others.

    Unless seeds are `folded`, each counts as a method of its own.
    """
    if methods and len(methods) > 2:
        raise DamroError("--method takes one name, or one for each side")
    paths = as_path(first), as_path(second or first)
    within = paths[0].resolve() == paths[1].resolve()
    sides = [_sides(paths[0])] * 2 if within else list(map(_sides, paths))
    left, right = (_by_name(each, folded) for each in sides)
    if methods:
        if not any((path / RECORD).is_file() for path in paths):
            raise DamroError("--method picks from a run's folder, and neither side is one")
        return [(_pick(sides[0], methods[0], paths[0], folded), _pick(sides[1], methods[-1], paths[1], folded))]
    if len(left) > 1 and within:
        baseline = BASELINE if BASELINE in left else next(iter(left))
        return [(left[baseline], seeds) for name, seeds in left.items() if name != baseline]
    if second is None:
        raise DamroError(f"{paths[0]}: holds one set of answers; name another to compare it with")
    if len(left) == len(right) == 1:
        return list(zip(left.values(), right.values(), strict=True))
    if common := [(seeds, right[name]) for name, seeds in left.items() if name in right]:
        return common
    raise DamroError(f"choose with --method among {', '.join(left if len(left) >= len(right) else right)}")


def _by_name(sides: list[Side], folded: bool) -> dict[str, Seeds]:
    named = {side.method: side for side in sides}
    if not folded or len(sides) == 1:
        return {name: [side] for name, side in named.items()}
    rows = fold(stored_variants({side.method: side.decoding for side in sides}))
    return {row: [named[variant.name] for variant in variants] for row, variants in rows.items()}


def _sides(path: Path) -> list[Side]:
    if not path.exists():
        raise DamroError(f"{path}: no such file or folder")
    if (path / RECORD).is_file():
        return run_sides(path)
    folder = (path if path.is_dir() else path.parent).resolve()
    if folder.parent.name == "answers" and (folder.parents[1] / RECORD).is_file():
        for side in run_sides(folder.parents[1]):
            if side.method == folder.name:
                side.answers.path, side.answers.sibling = path, None
                return [side]
    return [Side(AnswerSet(path))]


def run_sides(folder: Path) -> list[Side]:
    """One for each finished variant."""
    run = read_run(folder)
    settings, unfinished = run["settings"], run.get("unfinished", [])
    if "methods" not in settings or settings.get("expected_only"):
        raise DamroError(f"{folder}: is a run that writes no answers files")
    places = [folder / "answers" / method for method in settings["methods"] if method not in unfinished]
    if not places or "data" not in run or not all(file.is_file() for at in places for file in _answer_files(at, run)):
        raise DamroError(f"{folder}: is unfinished; run its command again to finish it")
    if unfinished:
        remark(f"{folder}: {', '.join(unfinished)}: unfinished, and left out")
    sets = [AnswerSet(at, None, _task_of(run), _answer_files(at, run), run.get("scoring", {})) for at in places]
    for answers in sets[1:]:
        answers.sibling = sets[0]
    return [Side(answers, run, answers.path.name) for answers in sets]


def _task_of(run: dict[str, Any]) -> str:
    return StudiedTask.name if run["settings"]["task"] == "study" else run["settings"]["task"]


def _answer_files(folder: Path, run: dict[str, Any]) -> list[Path]:
    names = benchmark_named(_task_of(run)).reader.run_files(list(run["data"]["questions"]))
    return [folder / name for name in names]


def _pick(sides: list[Side], method: str, path: Path, folded: bool) -> Seeds:
    """A method with all of its seeds, or one variant by its full name."""
    if not (path / RECORD).is_file():
        return sides
    rows = _by_name(sides, folded)
    for name, seeds in [*rows.items(), *_by_name(sides, False).items()]:
        if name.lower() == method.lower():
            return seeds
    raise DamroError(f"{path}: has no method {method!r}, only {', '.join(rows)}")
