"""An append-only record of finished work, which survives a kill or a full disk at any byte."""

import contextlib
import json
import os
import threading
from collections import deque
from pathlib import Path
from typing import Any

from damro_jax.support.errors import DamroError

FLUSH_SECONDS = 0.25


def read_journal(path: Path) -> list[Any]:
    """Each line is a list of entries. A damaged line is passed over, and its work is done again."""
    entries: list[Any] = []
    with contextlib.suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):
                batch = json.loads(line)
                entries += batch if isinstance(batch, list) else ()
    return entries


class Journal:
    """A thread does the writing, so that the device never waits for the disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending: deque[Any] = deque()
        self._failure: Exception | None = None
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write_until_closed, daemon=True)
        self._writer.start()

    def append(self, entry: Any) -> None:
        """The entry must be a JSON value, and must not change afterwards."""
        self._pending.append(entry)
        if self._failure:
            self.close()

    def close(self) -> None:
        """Returns once every entry is on the disk."""
        self._closing.set()
        self._writer.join()
        if isinstance(self._failure, OSError):
            raise DamroError(
                f"cannot write {self._path}: {self._failure.strerror}; "
                "what it holds is safe, and the same command will resume"
            )
        if self._failure:
            raise self._failure

    def _write_until_closed(self) -> None:
        try:
            while not self._closing.wait(FLUSH_SECONDS):
                self._write()
            self._write()
        except Exception as error:
            self._failure = error

    def _write(self) -> None:
        if batch := [self._pending.popleft() for _ in range(len(self._pending))]:
            with self._path.open("ab") as stream:
                # The newline comes first, to end whatever a kill left half written.
                stream.write(b"\n" + json.dumps(batch, separators=(",", ":")).encode())
                stream.flush()
                os.fsync(stream.fileno())
