"""The Orbax folder: the small files, a manifest, and the tensors in a series of Orbax checkpoints.

Tensors keep the hub's names and layout, so the format outlives changes to the modules. Parts bound the memory that
writing takes.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from damro_jax.checkpoint.tensors import Stored, aligned_empty
from damro_jax.inputs.small_files import SmallFiles
from damro_jax.support.errors import DamroError
from damro_jax.support.files import PathName, as_path, parse_object

FORMAT_VERSION = 1
MANIFEST = "damro.json"
WEIGHTS = "weights"
PART_BYTES = 256 * 2**20


def is_orbax(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or any(folder.glob(f"{WEIGHTS}/*/_METADATA"))


def check_destination(name: PathName) -> Path:
    """Refuses what cannot be written, before anything is downloaded."""
    if re.match(r"\w{2,}:/", os.fspath(name)):
        raise DamroError(
            f"{name} is an address; write to a folder on this machine or a mounted one, then copy it there"
        )
    destination = as_path(name).resolve()
    if destination.exists():
        # A freshly formatted disk has a lost+found.
        held = (
            [path for path in destination.iterdir() if path.name != "lost+found"]
            if destination.is_dir()
            else [destination]
        )
        if held:
            raise DamroError(f"{destination} already holds something ({held[0].name}); choose a new or empty folder")
    nearest = next(path for path in (destination, *destination.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise DamroError(f"{destination} cannot be written: {nearest} is not a folder that you may write to")
    return destination


def _parts(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    part: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        part[name] = tensor
        if sum(tensor.nbytes for tensor in part.values()) >= PART_BYTES:
            yield part
            part = {}
    if part:
        yield part


def _write_contents(folder: Path, files: SmallFiles, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    import orbax.checkpoint as ocp

    files.write(folder)
    index: dict[str, Any] = {}
    # Weights barely compress, and unpacking them is slower than the disk.
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False, use_compression=False)
    with ocp.Checkpointer(handler) as checkpointer:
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


def write(name: PathName, files: SmallFiles, tensors: Iterable[tuple[str, np.ndarray]], nbytes: int) -> None:
    """The destination becomes a checkpoint in one step, or not at all."""
    destination = check_destination(name)
    # A folder that exists may be a mount point, which cannot be replaced and has a disk of its own.
    in_place = destination.exists()
    workplace = destination if in_place else destination.parent
    workplace.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(workplace).free) < nbytes:
        raise DamroError(f"{destination} needs {nbytes / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free")
    with tempfile.TemporaryDirectory(prefix=f".{destination.name}.partial-", dir=workplace) as scratch:
        staged = Path(scratch, "checkpoint")
        staged.mkdir()
        try:
            _write_contents(staged, files, tensors)
        except ValueError as error:  # How TensorStore reports a failed write.
            raise DamroError(f"{destination} could not be written: {str(error).splitlines()[0][:200]}") from None
        if not in_place:
            staged.replace(destination)
            return
        # Until the manifest comes, the weights mark the folder as half-written.
        for path in sorted(staged.iterdir(), key=lambda path: (path.name == MANIFEST, path.name != WEIGHTS)):
            shutil.move(path, destination)


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise DamroError(f"{folder} is half-written: {MANIFEST} is missing")
    manifest = parse_object((folder / MANIFEST).read_bytes(), folder / MANIFEST)
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise DamroError(
            f"{folder} has format version {version}; this release reads {FORMAT_VERSION}: upgrade damro-jax"
        )
    for name, size in manifest["files"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise DamroError(f"{folder} is half-written: {name} is missing or cut short")
    return manifest


def _read(part: Path, name: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Through TensorStore, Orbax's own storage, straight into memory that JAX adopts. Orbax copies it twice more."""
    import tensorstore as ts

    files = {"driver": "file", "path": f"{part}/", "file_io_mode": {"mode": "memmap"}}
    store = {"driver": "ocdbt", "base": files, "path": name}
    spec = {"driver": "zarr", "kvstore": store, "fill_missing_data_reads": False}
    tensor = aligned_empty(shape, dtype)
    try:
        ts.array(tensor, copy=False, write=True).write(ts.open(spec, read=True, shape=shape).result()).result()
    except ValueError as error:
        raise DamroError(f"{part} is damaged: {str(error).splitlines()[0][:200]}") from None
    return tensor


def tensors(folder: Path) -> dict[str, Stored]:
    def stored(name: str, entry: dict[str, Any]) -> Stored:
        part, shape = (folder / WEIGHTS / str(entry["part"])).resolve(), tuple(entry["shape"])
        return Stored(shape, entry["dtype"], partial(_read, part, name, shape, entry["dtype"]))

    return {name: stored(name, entry) for name, entry in read_manifest(folder)["tensors"].items()}
