"""Reading and writing small files, so that bad input is named and no reader sees half a file."""

import contextlib
import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from damro_jax.support.errors import DamroError
from damro_jax.support.paths import cache_dir

PathName = str | os.PathLike[str]
Json = dict[str, Any]
MAX_TEXT_BYTES = 1 << 30
DRAFT_SUFFIX = ".damro-draft"
# In a folder of inputs, a file may be an earlier result only if it has such an ending, and is not named like data.
RESULT_SUFFIXES = (".jsonl", ".json", ".html", ".htm", ".md")
DATA_NAME = re.compile(
    r"(?:(?:instances|captions|person_keypoints)_.*|.*config|tokenizer.*|vocab|.*tokens.*|chat_template|.*\.index|damro)"
    r"\.json"
)
CACHE_FOLDERS = ("data", "annotations", "judge")


def as_path(name: PathName) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  (Path.expanduser raises on an unknown ~user)


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise DamroError(f"{path}: larger than the limit of {MAX_TEXT_BYTES >> 30} GB")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DamroError(f"{path}: not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    except OSError as error:
        raise DamroError(f"{path}: {error.strerror}") from None


def parse_json(text: str | bytes, path: PathName, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        raise DamroError(f"{path}:{error.lineno}: not valid JSON ({error.msg}, column {error.colno})") from None
    except UnicodeDecodeError:
        raise DamroError(f"{path}: not UTF-8 text") from None
    except (RecursionError, ValueError):
        raise DamroError(f"{path}: JSON that is nested too deeply or holds an overlong number") from None


def parse_object(text: str | bytes, path: PathName) -> Json:
    if not isinstance(parsed := parse_json(text, path), dict):
        raise DamroError(f"{path} does not hold a JSON object")
    return parsed


def read_json(path: Path, **options: Any) -> Any:
    return parse_json(read_text(path), path, **options)


def write_file(path: Path, content: str | bytes) -> None:
    """Replace the file in one step; on any failure the old one stays. A link is followed, not replaced."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise DamroError(f"cannot write {path}: it is a folder or a device")
    draft = target.with_name(f".{secrets.token_hex(8)}{DRAFT_SUFFIX}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as stream:
                stream.write(content.encode(errors="replace") if isinstance(content, str) else content)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise DamroError(f"cannot write {path}: {error.strerror}") from None


def refuse_to_replace(path: Path, inputs: Iterable[PathName | None]) -> None:
    """Refuse an output that is an input under any name, or a file in the cache.

    A folder stands for the files in it, but for those that may be the results of an earlier command.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise DamroError(f"{path}: is a folder or a device; write the results to a file of their own")
    is_cached = any(target.is_relative_to(os.path.realpath(cache_dir() / name)) for name in CACHE_FOLDERS)
    if is_cached or any(_covers(as_path(name), target) for name in dict.fromkeys(inputs) if name):
        raise DamroError(f"{path}: is an input; write the results to a file of their own")


def _covers(source: Path, target: Path) -> bool:
    source = Path(os.path.realpath(source))
    if not (os.path.exists(source) and target.exists()):  # noqa: PTH110  (Path.exists raises on an overlong name)
        return source == target
    if not source.is_dir():
        return source.samefile(target)
    names = [target.name] if target.is_relative_to(source) else []
    names += _names_of(target, source, depth=2)
    return any(not name.lower().endswith(RESULT_SUFFIXES) or DATA_NAME.fullmatch(name.lower()) for name in names)


def _names_of(file: Path, folder: Path, depth: int) -> Iterator[str]:
    """What the file is called in the folder, through hard or symbolic links."""
    inode = file.stat().st_ino
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir() and depth > 1:
                yield from _names_of(file, Path(entry), depth - 1)
            elif (entry.is_symlink() or entry.inode() == inode) and entry.is_file() and file.samefile(entry.path):
                yield entry.name


def write_json(path: Path, value: Any) -> None:
    write_file(path, json.dumps(value, indent=2) + "\n")


def json_lines(rows: Iterable[Any]) -> str:
    return "".join([json.dumps(row) + "\n" for row in rows])


def digest(value: Any) -> str:
    """The SHA-256 of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def remove_drafts(folder: Path) -> None:
    """Clear away what killed writers left, in a folder that nobody else is writing to."""
    for depth in ("", "*/", "*/*/"):
        for draft in folder.glob(f"{depth}.*{DRAFT_SUFFIX}"):
            draft.unlink(missing_ok=True)
