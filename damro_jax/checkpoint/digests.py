"""Digests of weights in which every byte counts, and which cost next to nothing after the first time."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from damro_jax.support.errors import DamroError
from damro_jax.support.files import digest, read_json, write_json
from damro_jax.support.paths import cache_dir

CACHE_FORMAT = 1
PIECE_BYTES = 64 << 20
BUFFER_BYTES = 1 << 20
# A file that changed this recently could change again within one tick of its file system's clock, unnoticed.
SETTLED_SECONDS = 2


def array_digest(array: Any) -> str:
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _piece_digest(path: Path, start: int) -> str:
    hasher, buffer = xxhash.xxh3_128(), memoryview(bytearray(BUFFER_BYTES))
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(PIECE_BYTES // BUFFER_BYTES):
            hasher.update(buffer[: file.readinto(buffer)])
    return hasher.hexdigest()


def _stamp(path: Path) -> str:
    """Changes with every write. A program can set the time of modification back, but not that of the change."""
    status = path.stat()
    return digest([CACHE_FORMAT, str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns])


def weights_file_digest(path: Path) -> str:
    """Read on all cores, and remembered for as long as the file stays as it is."""
    path = path.resolve()
    stamp, status = _stamp(path), path.stat()
    remembered = cache_dir() / "digests" / f"{stamp}.json"
    with contextlib.suppress(DamroError):
        return read_json(remembered)
    settled = time.time() - status.st_ctime > SETTLED_SECONDS
    with ThreadPoolExecutor() as pool:
        found = digest(list(pool.map(lambda start: _piece_digest(path, start), range(0, status.st_size, PIECE_BYTES))))
    if settled and status.st_size > PIECE_BYTES and _stamp(path) == stamp:
        with contextlib.suppress(DamroError):  # A run goes on without a writable cache.
            write_json(remembered, found)
    return found
