"""The two sides of a comparison: each a method of one of our runs, or any tool's answers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from damro_jax.errors import DamroError
from damro_jax.evaluation.folder import RECORD, read_run
from damro_jax.files import PathName, as_path
from damro_jax.tasks.mme import ANSWERS_FILE


class Side(NamedTuple):
    path: Path
    """An answers file, or a folder of them."""
    run: dict[str, Any] | None = None
    """The run.json that goes with it."""
    method: str = ""

    @property
    def files(self) -> list[Path]:
        if not self.path.is_dir():
            return [self.path]
        if self.run:
            return _answer_files(self.path, self.run)
        files = sorted(path for path in self.path.glob("[!.]*") if path.suffix.lower() in (".jsonl", ".json", ".txt"))
        if not files:
            raise DamroError(f"{self.path}: is not a run, and holds no answers files")
        return files

    @property
    def run_folder(self) -> Path:
        return (self.path if self.path.is_dir() else self.path.parent).resolve().parents[1]

    @property
    def decoding(self) -> dict[str, Any]:
        return self.run["settings"]["methods"][self.method] if self.run else {}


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


def _answer_files(folder: Path, run: dict[str, Any]) -> list[Path]:
    if run["settings"]["task"] == "mme":
        return [folder / ANSWERS_FILE]
    return [folder / f"{split}.jsonl" for split in run["data"]["questions"]]


def _pick(sides: list[Side], method: str, path: Path) -> Side:
    if not (path / RECORD).is_file():
        return sides[0]
    for side in sides:
        if side.method.lower() == method.lower():
            return side
    raise DamroError(f"{path}: has no method {method!r}, only {', '.join(side.method for side in sides)}")
