"""The tensors of a Hugging Face folder, each read only when it is asked for."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from damro_jax.checkpoint.hub import Location
from damro_jax.errors import DamroError
from damro_jax.models.files import parse_json

_TYPE_NAMES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * jnp.dtype(self.dtype).itemsize


FileReader = Callable[[Path], dict[str, Stored]]


def _read_one(path: Path, name: str) -> np.ndarray:
    # Not mapped: a cold disk serves one large read faster than many page faults.
    with safe_open(path, "numpy", backend="pread") as file:
        return file.get_tensor(name)


def read_safetensors(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            return {
                name: Stored(
                    tuple(tensor.get_shape()),
                    _TYPE_NAMES.get(tensor.get_dtype(), tensor.get_dtype()),
                    partial(_read_one, path, name),
                )
                for name, tensor in slices.items()
            }
    except SafetensorError as error:
        raise DamroError(f"{path} is damaged or half-written: {error}") from None


def _shards(folder: Path, stem: str) -> list[Path]:
    index = folder / f"{stem}.index.json"
    if (folder / stem).is_file() or not index.is_file():
        return list(folder.glob(stem))
    names = sorted(set(parse_json(index.read_bytes(), index).get("weight_map", {}).values()))
    for name in names:
        if not (folder / name).is_file():
            raise DamroError(f"{folder / name} is missing, though {index.name} lists it")
    return [folder / name for name in names]


def folder_tensors(location: Location, read_bin: FileReader | None) -> dict[str, Stored]:
    location.fetch(["model*.safetensors", "model.safetensors.index.json"])
    reader: FileReader
    reader, shards = read_safetensors, _shards(location.folder, "model.safetensors")
    if not shards and read_bin:
        location.fetch(["pytorch_model*.bin", "pytorch_model.bin.index.json"])
        reader, shards = read_bin, _shards(location.folder, "pytorch_model.bin")
    if not shards:
        where = location.repository or location.folder
        advice = "" if read_bin else "; for .bin weights, which need PyTorch, run `python -m convert SRC DST`"
        raise DamroError(f"{where} has no model.safetensors or shards of it{advice}")
    return {name: stored for shard in shards for name, stored in reader(shard).items()}
