"""The tensors of a Hugging Face folder, each read only when it is asked for."""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from damro_jax.checkpoint.hub import Location
from damro_jax.support.errors import DamroError
from damro_jax.support.files import parse_object

ALIGNMENT = 64
_TYPE_NAMES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


FileReader = Callable[[Path], dict[str, Stored]]


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Memory that JAX adopts on a CPU without a copy. NumPy also asks for huge pages, which fill far faster."""
    nbytes = math.prod(shape) * jnp.dtype(dtype).itemsize
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:nbytes].view(jnp.dtype(dtype)).reshape(shape)


def _read_at(path: Path, offset: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    tensor = aligned_empty(shape, dtype)
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(tensor.reshape(-1).view(np.uint8).data) != tensor.nbytes:
            raise DamroError(f"{path} was cut short while it was being read")
    return tensor


def read_safetensors(path: Path) -> dict[str, Stored]:
    """The library checks the file. Its own reads would each cost a further copy, so the bytes are read here."""
    try:
        with safe_open(path, "numpy") as checked:
            names = checked.offset_keys()
    except SafetensorError as error:
        raise DamroError(f"{path} is damaged or half-written: {error}") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()

    def stored(entry: dict[str, Any]) -> Stored:
        shape, dtype = tuple(entry["shape"]), _TYPE_NAMES.get(entry["dtype"], entry["dtype"])
        return Stored(shape, dtype, partial(_read_at, path, start + entry["data_offsets"][0], shape, dtype))

    return {name: stored(header[name]) for name in names}


def _listed(folder: Path, stem: str) -> list[Path]:
    index = folder / f"{stem}.index.json"
    if (folder / stem).is_file() or not index.is_file():
        return list(folder.glob(stem))
    return [
        folder / name for name in sorted(set(parse_object(index.read_bytes(), index).get("weight_map", {}).values()))
    ]


def local_shards(folder: Path) -> list[Path] | None:
    """The safetensors files that loading reads, if they are all there."""
    shards = _listed(folder, "model.safetensors")
    return shards if shards and all(map(Path.is_file, shards)) else None


def _shards(location: Location, stem: str) -> list[Path]:
    shards = _listed(location.folder, stem)
    if not shards or not all(map(Path.is_file, shards)):
        location.fetch([stem.replace(".", "*."), f"{stem}.index.json"])
        shards = _listed(location.folder, stem)
    for shard in shards:
        if not shard.is_file():
            raise DamroError(f"{shard} is missing, though {stem}.index.json lists it")
    return shards


def folder_tensors(location: Location, read_bin: FileReader | None) -> dict[str, Stored]:
    reader: FileReader
    reader, shards = read_safetensors, _shards(location, "model.safetensors")
    if not shards and read_bin:
        reader, shards = read_bin, _shards(location, "pytorch_model.bin")
    if not shards:
        where = location.repository or location.folder
        advice = "" if read_bin else "; for .bin weights, which need PyTorch, run `python -m convert SRC DST`"
        raise DamroError(f"{where} has no model.safetensors or shards of it{advice}")
    return {name: stored for shard in shards for name, stored in reader(shard).items()}
