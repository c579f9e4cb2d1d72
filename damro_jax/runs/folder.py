"""A run's folder: locked while in use, tied to one set of settings, and resumable from its journal."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from damro_jax.runs.hosts import Hosts
from damro_jax.runs.journal import Journal, read_journal
from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName, as_path, read_json, remove_drafts, write_json
from damro_jax.tasks.base import Task
from damro_jax.tasks.records import quoted
from damro_jax.tasks.registry import load_task

FORMAT = 1
RECORD = "run.json"
JOURNAL = "journal.jsonl"
IMAGES = "images.json"
# What version 0.1.0 had no setting for, and so did not record.
LATER_SETTINGS = {"repetition_penalty": 1.0, "beams": 1, "length_penalty": 1.0, "stop": []}
OUTPUTS = ("answers", "scores.json", "expected.json", "statistics.json", "sweep.png", "first_tokens.json")


def read_run(folder: Path) -> dict[str, Any]:
    record = read_json(folder / RECORD)
    if not isinstance(record, dict) or not isinstance(record.get("settings"), dict):
        raise DamroError(f"{folder / RECORD}: not the record of a damro run")
    if record.get("format") != FORMAT:
        raise DamroError(f"{folder / RECORD}: has format {quoted(record.get('format'))}; this version reads {FORMAT}")
    if isinstance(model := record["settings"].get("model"), dict) and "as_released" not in model:
        model["as_released"], record["first_release"] = False, True  # Version 0.1.0 did not record it.
    if isinstance(model, dict):
        model.setdefault("max_pixels", None)
    for method in record["settings"].get("methods", {}).values() if record.get("first_release") else ():
        for name, default in LATER_SETTINGS.items():
            method.setdefault(name, default)
    return record


def load_task_for(out: PathName, name: str, options: dict[str, Any], hosts: Hosts) -> Task:
    """The data is read as it was when the run in `out`, if there is one, began."""
    record = {}
    with contextlib.suppress(DamroError):
        record = read_run(as_path(out))
    return load_task(name, options | {"first_release": hosts.broadcast(record.get("first_release"))})


def changes(old: Any, new: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Where two JSON values differ: a dotted name, and both values."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from changes(old.get(key), new.get(key), f"{name}.{key}" if name else key)
    elif old != new:
        yield name, old, new


def same_code(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """By two fingerprints. Another JAX traces the same code to another program, so there the source text decides."""
    by_source = old.get("jax") != new.get("jax") and old.get("source") is not None
    return old["traced"] == new["traced"] or (by_source and old["source"] == new.get("source"))


def describe_change(name: str, old: Any, new: Any) -> str:
    if isinstance(old, dict) or isinstance(new, dict):
        return f"{name} is {'new' if old is None else 'left out'}"
    return f"{name} was {quoted(old, 30)}, is {quoted(new, 30)}"


class RunFolder:
    """`settings` decide the results, so a resume must repeat all but the `free` ones. `about` is only recorded.

    `outputs` names what the caller will write, so that a stranger's files of those names are never replaced.
    """

    entries: list[Any]
    """What earlier sittings appended."""

    def __init__(
        self,
        path: PathName,
        settings: dict[str, Any],
        about: dict[str, Any],
        outputs: Sequence[str] = (),
        free: Sequence[str] = (),
    ) -> None:
        self.path = as_path(path)
        self.record = json.loads(json.dumps({"format": FORMAT, **about, "settings": settings}))
        self._outputs, self._free = (JOURNAL, *outputs), free

    def __enter__(self) -> Self:
        import filelock  # It brings in asyncio, which would slow every --help.

        if re.match(r"\w{2,}:/", str(self.path)):
            raise DamroError(f"{self.path}: a run needs a folder on this machine, or a mounted one, not an address")
        if self.path.exists() and not self.path.is_dir():
            raise DamroError(f"{self.path}: is a file; a run needs a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
            except filelock.Timeout:
                raise DamroError(f"{self.path}: another run is using this folder") from None
            if (self.path / RECORD).exists():
                self._resume()
            else:
                self._begin()
                stack.push(self._undo_if_fruitless)
            remove_drafts(self.path)
            self.entries = read_journal(self.path / JOURNAL)
            self._journal = Journal(self.path / JOURNAL)
            stack.callback(self._journal.close)
            self._close = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._close.__exit__(*failure)

    def append(self, entry: Any) -> None:
        self._journal.append(entry)

    def describe(self, **about: Any) -> None:
        """Add to the record."""
        if (record := self.record | about) != self.record:
            self.record = record
            write_json(self.path / RECORD, record)

    def _begin(self) -> None:
        if taken := [name for name in self._outputs if (self.path / name).exists()]:
            raise DamroError(f"{self.path}: holds {taken[0]} but no {RECORD}; choose another folder")
        write_json(self.path / RECORD, self.record)

    def _resume(self) -> None:
        record = read_run(self.path)
        old, new = (each["settings"] | dict.fromkeys(self._free) for each in (record, self.record))
        self.refuse([describe_change(*change) for change in changes(old, new)])
        self.record = record

    def refuse(self, changed: Sequence[str], advice: str = "choose another folder") -> None:
        """If any setting has changed."""
        if changed:
            listed = "; ".join(changed[:4]) + ("; and more" if len(changed) > 4 else "")
            raise DamroError(f"{self.path}: holds a run with other settings ({listed}); {advice}")

    def _undo_if_fruitless(self, failure: type[BaseException] | None, *_: Any) -> None:
        """A new run that fails before its first result does not bind the folder to its settings."""
        if failure and not read_journal(self.path / JOURNAL):
            for name in (*self._outputs, RECORD):
                if (self.path / name).is_file():
                    (self.path / name).unlink()
