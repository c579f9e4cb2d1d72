"""The Orbax folder: the small files, a manifest, and the tensors in a series of Orbax checkpoints.

Tensors keep the hub's names and layout, so the format outlives changes to the modules. Parts bound the memory that
writing and reading take.
"""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from damro_jax.checkpoint.tensors import Stored
from damro_jax.errors import DamroError
from damro_jax.files import as_path
from damro_jax.models.files import Files, parse_json

FORMAT_VERSION = 1
MANIFEST = "damro.json"
WEIGHTS = "weights"
PART_BYTES = 256 * 2**20


def is_orbax(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or any(folder.glob(f"{WEIGHTS}/*/_METADATA"))


def check_destination(destination: Path) -> None:
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise DamroError(f"{destination} already holds something; choose a new or empty folder")


def _handler() -> Any:
    import orbax.checkpoint as ocp

    # Weights barely compress, and unpacking them is slower than the disk.
    return ocp.PyTreeCheckpointHandler(use_compression=False)


def _parts(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    part: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        part[name] = tensor
        if sum(tensor.nbytes for tensor in part.values()) >= PART_BYTES:
            yield part
            part = {}
    if part:
        yield part


def _write_contents(folder: Path, files: Files, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    import orbax.checkpoint as ocp

    files.write(folder)
    index: dict[str, Any] = {}
    with ocp.Checkpointer(_handler()) as checkpointer:
        for number, part in enumerate(_parts(tensors)):
            checkpointer.save(folder / WEIGHTS / str(number), part)
            index |= {name: {"part": number, "shape": x.shape, "dtype": x.dtype.name} for name, x in part.items()}
    # Orbax notes the writer's own path in these; only their presence matters.
    for marker in folder.glob(f"{WEIGHTS}/*/commit_success.txt"):
        marker.write_text("")
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    weights = {name: size for name, size in sorted(sizes.items()) if name.startswith(WEIGHTS)}
    manifest = {"format_version": FORMAT_VERSION, "tensors": index, "files": weights}
    (folder / MANIFEST).write_text(json.dumps(manifest))


def write(destination: Path, files: Files, tensors: Iterable[tuple[str, np.ndarray]], nbytes: int) -> None:
    """Atomic: the destination appears whole or not at all."""
    destination = as_path(destination).resolve()
    check_destination(destination)
    destination.parent.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(destination.parent).free) < nbytes:
        raise DamroError(f"{destination} needs {nbytes / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free")
    with tempfile.TemporaryDirectory(prefix=f".{destination.name}.partial-", dir=destination.parent) as scratch:
        staged = Path(scratch, "checkpoint")
        staged.mkdir()
        try:
            _write_contents(staged, files, tensors)
        except ValueError as error:  # How TensorStore reports a failed write.
            raise DamroError(f"{destination} could not be written: {str(error).splitlines()[0][:200]}") from None
        staged.replace(destination)


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise DamroError(f"{folder} is half-written: {MANIFEST} is missing")
    manifest = parse_json((folder / MANIFEST).read_bytes(), folder / MANIFEST)
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise DamroError(
            f"{folder} has format version {version}; this release reads {FORMAT_VERSION}: upgrade damro-jax"
        )
    for name, size in manifest["files"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise DamroError(f"{folder} is half-written: {name} is missing or cut short")
    return manifest


def tensors(folder: Path) -> dict[str, Stored]:
    index = read_manifest(folder)["tensors"]

    # Tensors are asked for in the order in which they were written.
    @lru_cache(maxsize=1)
    def restore(part: int) -> dict[str, np.ndarray]:
        from etils import epath

        try:
            return _handler().restore(epath.Path(folder / WEIGHTS / str(part)))
        except Exception as error:  # Orbax wraps what went wrong in a plain Exception.
            raise DamroError(f"{folder / WEIGHTS / str(part)} is damaged: {str(error).splitlines()[0][:200]}") from None

    def read(name: str) -> np.ndarray:
        return restore(index[name]["part"])[name]

    return {name: Stored(tuple(entry["shape"]), entry["dtype"], partial(read, name)) for name, entry in index.items()}
