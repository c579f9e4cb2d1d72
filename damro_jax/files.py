"""Reading and writing small files, so that bad input is named and no reader sees half a file."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from damro_jax.errors import DamroError

PathName = str | os.PathLike[str]
MAX_TEXT_BYTES = 1 << 30
DRAFT_SUFFIX = ".damro-draft"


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


def parse_json(text: str, path: Path, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        raise DamroError(f"{path}:{error.lineno}: not valid JSON ({error.msg}, column {error.colno})") from None
    except (RecursionError, ValueError):
        raise DamroError(f"{path}: JSON that is nested too deeply or holds an overlong number") from None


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
    is_input = any(name and as_path(name).resolve() == path.resolve() for name in inputs)
    if is_input or (path.exists() and not path.is_file()):
        raise DamroError(f"{path}: is a folder, a device or an input; write the results to a file of their own")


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
