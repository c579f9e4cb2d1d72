"""The two sides of a comparison: each a method of one of our runs, or any tool's answers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from damro_jax.runs.folder import IMAGES, JOURNAL, RECORD, read_run
from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName, as_path
from damro_jax.tasks.registry import StudiedTask, benchmark_named
from damro_jax.tasks.replies import AnswerSet


class Side(NamedTuple):
    path: Path
    """An answers file, or a folder of them."""
    run: dict[str, Any] | None = None
    """The run.json that goes with it."""
    method: str = ""

    def answer_set(self) -> AnswerSet:
        if not self.run:
            return AnswerSet(self.path)
        files = _answer_files(self.path, self.run) if self.path.is_dir() else [self.path]
        return AnswerSet(self.path, None, _task_of(self.run), files, self.run.get("scoring", {}))

    @property
    def inputs(self) -> list[Path]:
        """The files that no output may replace."""
        if not self.run:
            return self.answer_set().files
        folder = self.run_folder
        return [*(folder / name for name in (RECORD, IMAGES, JOURNAL)), *folder.glob("answers/*/*")]

    @property
    def run_folder(self) -> Path:
        return (self.path if self.path.is_dir() else self.path.parent).resolve().parents[1]

    @property
    def decoding(self) -> dict[str, Any]:
        return self.run["settings"]["methods"][self.method] if self.run else {}


def answer_sets(sides: Sequence[Side], answer_key: str | None) -> list[AnswerSet]:
    """The key is for the other tools' files that have it. If none has, each will say so."""
    sets = [side.answer_set() for side in sides]
    if answer_key:
        foreign = [answers for answers in sets if not answers.run_task]
        for answers in [answers for answers in foreign if answers.has_key(answer_key)] or foreign or sets:
            answers.answer_key = answer_key
    return sets


def pair_sides(first: PathName, second: PathName | None, methods: Sequence[str] | None) -> list[tuple[Side, Side]]:
    """Without `methods`: two runs' common methods, or one run's first method against each of its others."""
    if methods and len(methods) > 2:
        raise DamroError("--method takes one name, or one for each side")
    paths = as_path(first), as_path(second or first)
    left, right = map(_sides, paths)
    if methods:
        if not any((path / RECORD).is_file() for path in paths):
            raise DamroError("--method picks from a run's folder, and neither side is one")
        return [(_pick(left, methods[0], paths[0]), _pick(right, methods[-1], paths[1]))]
    if len(left) > 1 and paths[0].resolve() == paths[1].resolve():
        baseline = next((side for side in left if side.method == "original"), left[0])
        return [(baseline, other) for other in left if other is not baseline]
    if second is None:
        raise DamroError(f"{paths[0]}: holds one set of answers; name another to compare it with")
    if len(left) == len(right) == 1:
        return [(left[0], right[0])]
    if common := [(a, b) for a in left for b in right if a.method == b.method]:
        return common
    raise DamroError(f"choose with --method among {', '.join(side.method for side in max(left, right, key=len))}")


def _sides(path: Path) -> list[Side]:
    if not path.exists():
        raise DamroError(f"{path}: no such file or folder")
    if (path / RECORD).is_file():
        run = _finished_run(path)
        return [Side(path / "answers" / method, run, method) for method in run["settings"]["methods"]]
    folder = (path if path.is_dir() else path.parent).resolve()
    if folder.parent.name == "answers" and (folder.parents[1] / RECORD).is_file():
        run = _finished_run(folder.parents[1])
        if folder.name in run["settings"]["methods"]:
            return [Side(path, run, folder.name)]
    return [Side(path)]


def _finished_run(folder: Path) -> dict[str, Any]:
    run = read_run(folder)
    settings = run["settings"]
    if "methods" not in settings or settings.get("expected_only"):
        raise DamroError(f"{folder}: is a run that writes no answers files")
    folders = [folder / "answers" / method for method in settings["methods"]]
    if "data" not in run or not all(file.is_file() for each in folders for file in _answer_files(each, run)):
        raise DamroError(f"{folder}: is unfinished; run its command again to finish it")
    return run


def _task_of(run: dict[str, Any]) -> str:
    return StudiedTask.name if run["settings"]["task"] == "study" else run["settings"]["task"]


def _answer_files(folder: Path, run: dict[str, Any]) -> list[Path]:
    names = benchmark_named(_task_of(run)).reader.run_files(list(run["data"]["questions"]))
    return [folder / name for name in names]


def _pick(sides: list[Side], method: str, path: Path) -> Side:
    if not (path / RECORD).is_file():
        return sides[0]
    for side in sides:
        if side.method.lower() == method.lower():
            return side
    raise DamroError(f"{path}: has no method {method!r}, only {', '.join(side.method for side in sides)}")
