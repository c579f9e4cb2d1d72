"""The one reader of question and answer files: JSON lines, one JSON array, or an object that wraps the rows."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from damro_jax.support.errors import DamroError
from damro_jax.support.files import parse_json, read_text

MAX_PROBLEMS_SHOWN = 20
WHOLE_NUMBER = re.compile(r"0*([0-9]+)(?:\.0+)?")
SURROGATE = re.compile("[\ud800-\udfff]")
LABELS = {"yes": "yes", "no": "no", "true": "yes", "false": "no"}
# Where CHAIR's scorers, coco-caption and lmms-eval put their rows.
WRAPPER_KEYS = ("sentences", "imgToEval", "logs")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
WANTED_FORMAT = "save it as JSON lines, one object a line"


def quoted(value: Any, limit: int = 70) -> str:
    """A user's value, fit for a one-line message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def id_key(value: Any) -> str:
    """One spelling for 7, 7.0, "7" and "007"."""
    text = str(value).strip()
    number = WHOLE_NUMBER.fullmatch(text)
    return number[1] if number else text


def yes_or_no(value: Any) -> str:
    """A label in one spelling; "" for anything else."""
    return LABELS.get(str(value).strip().rstrip(".").lower(), "")


class Problems:
    """Collects what is wrong with the input, so that the user sees all of it at once."""

    def __init__(self, found: Iterable[str] = ()) -> None:
        self.found = list(found)

    def add(self, message: str) -> None:
        self.found.append(message)

    def each[S, T](self, convert: Callable[[S], T], items: Iterable[S]) -> list[T]:
        """Convert the items that can be converted, and note the others."""
        converted = []
        for item in items:
            try:
                converted.append(convert(item))
            except DamroError as error:
                self.add(str(error))
        return converted

    def check(self) -> None:
        if len(self.found) == 1:
            raise DamroError(self.found[0])
        if self.found:
            shown = self.found[:MAX_PROBLEMS_SHOWN]
            more = [f"and {len(self.found) - len(shown)} more"] if len(self.found) > len(shown) else []
            raise DamroError("\n  ".join([f"{len(self.found)} problems in the input:", *shown, *more]))


class Record(NamedTuple):
    where: str
    """The file and line, for messages."""
    fields: dict[str, Any]
    """With keys in lower case, and without nulls."""
    original: dict[str, Any]

    def key(self, *names: str) -> str | None:
        """The first of the names that the record has."""
        for name in names:
            if name in self.fields:
                return name
        return None

    def value(self, *names: str) -> Any:
        if name := self.key(*names):
            return self.fields[name]
        raise DamroError(f"{self.where}: no {' or '.join(map(repr, names))} among its keys {quoted(list(self.fields))}")

    def text(self, *names: str, empty: bool = False, strip: bool = True) -> str:
        value = self.value(*names)
        if not isinstance(value, str) or not (empty or value.strip()):
            raise DamroError(f"{self.where}: {self.key(*names)!r} must be text, not {quoted(value)}")
        if not empty and SURROGATE.search(value):
            raise DamroError(f"{self.where}: {self.key(*names)!r} holds half of a Unicode character: {quoted(value)}")
        return value.strip() if strip and not empty else value

    def optional_text(self, *names: str) -> str:
        """The first of these that holds text, or ""."""
        for name in names:
            if isinstance(value := self.fields.get(name), str):
                return value.strip()
        return ""

    def id(self, *names: str) -> Any:
        """The id as it is written, or None."""
        value = self.fields.get(self.key(*names) or "")
        if isinstance(value, bool | list | dict):
            raise DamroError(f"{self.where}: {self.key(*names)!r} must be a number or text, not {quoted(value)}")
        return None if value == "" else value

    def label(self, *names: str) -> str:
        value = self.value(*names)
        label = yes_or_no(value)
        if not label:
            raise DamroError(f"{self.where}: {self.key(*names)!r} must be yes or no, not {quoted(value)}")
        return label


def read_records(path: Path, problems: Problems) -> list[Record]:
    """The readable records. Bad lines, and a file that cannot be read at all, go to `problems`."""
    before = len(problems.found)
    try:
        entries = _entries(path, problems)
    except DamroError as error:
        problems.add(str(error))
        return []
    if not entries and len(problems.found) == before:
        problems.add(f"{path}: is empty")
    return problems.each(lambda entry: as_record(*entry), entries)


def _entries(path: Path, problems: Problems) -> list[tuple[str, Any]]:
    """Each row's place and JSON value."""
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        raise DamroError(f"{path}: is a spreadsheet; {WANTED_FORMAT}")
    text = read_text(path)
    lines = numbered_lines(text, path)
    starts = [line.lstrip()[0] for _, line in lines]
    if lines and {"{", "["}.isdisjoint(starts) and re.search("[,;\t]", text):
        raise DamroError(f"{path}: is CSV or another table of text; {WANTED_FORMAT}")
    if lines and (starts[0] == "[" or lines[0][1].rstrip().endswith(("{", "["))):
        return _rows_in(parse_json(text, path), path)
    entries = problems.each(_parse_line, lines)
    if len(lines) == len(entries) == 1 and _wrapped(entries[0][1]) is not None:
        return _rows_in(entries[0][1], path)
    return entries


def _wrapped(value: Any) -> list[Any] | None:
    """The rows, if this is an object around them."""
    for key in WRAPPER_KEYS if isinstance(value, dict) and "image" not in value else ():
        rows = value.get(key)
        if isinstance(rows, list):
            return rows
        if isinstance(rows, dict):
            return [{"image_id": image} | row if isinstance(row, dict) else row for image, row in rows.items()]
    return None


def _rows_in(value: Any, path: Path) -> list[tuple[str, Any]]:
    rows = value if isinstance(value, list) else _wrapped(value)
    return [(f"{path}: entry {number}", row) for number, row in enumerate([value] if rows is None else rows, 1)]


def numbered_lines(text: str, path: Path) -> list[tuple[str, str]]:
    """Each line that is not blank, after its place. Only a newline ends one: answers may hold other separators."""
    name = str(path)
    return [(f"{name}:{number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _parse_line(placed: tuple[str, str]) -> tuple[str, Any]:
    where, line = placed
    try:
        return where, json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too large or too deeply nested")
        raise DamroError(f"{where}: not one JSON object on a line ({reason}): {quoted(line, 40)}") from None


def as_record(where: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise DamroError(f"{where}: expected a JSON object, not {quoted(value)}")
    return Record(where, {key.strip().lower(): field for key, field in value.items() if field is not None}, value)
