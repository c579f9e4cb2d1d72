"""Loading and converting, against reading the same bytes."""

import gc
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import damro_jax
from benchmarks.ours import random_tensor
from benchmarks.subjects import Subject
from benchmarks.timing import Timing, median_seconds, peak_host_bytes, seconds
from damro_jax.checkpoint import open_checkpoint

WEIGHTS_PER_SHARD = 32


def write_weights(subject: Subject) -> int:
    """As safetensors shards in the subject's folder. Returns their size."""
    folder, weights = Path(subject.source), open_checkpoint(subject.source).weights
    where: dict[str, str] = {}
    for start in range(0, len(weights), WEIGHTS_PER_SHARD):
        shapes = {
            name: shape for each in weights[start : start + WEIGHTS_PER_SHARD] for name, shape in each.sources.items()
        }
        shard = f"model-{start:05d}.safetensors"
        save_file(
            {name: np.asarray(random_tensor(name, shapes[name], subject.dtype)) for name in shapes}, folder / shard
        )
        where |= dict.fromkeys(shapes, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def files_in(folder: Path | str) -> list[Path]:
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def from_disk_then_memory(name: str, folder: Path | str, call: Callable[[], Any], repeats: int) -> Timing:
    for path in files_in(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    cold, peak = seconds(call), peak_host_bytes()
    return Timing(name, "every weight", median_seconds(repeats, call), cold, peak)


def time_reading(folder: str, repeats: int) -> Timing:
    """Into memory that is kept, as any loader must: touching fresh pages can cost more than the disk does."""

    def read() -> list[np.ndarray]:
        return [np.fromfile(path, np.uint8) for path in files_in(folder)]

    return replace(from_disk_then_memory("plain read", folder, read, repeats), peak_bytes=None)


def time_loading(name: str, folder: Path | str, dtype: str, repeats: int) -> Timing:
    def load() -> None:
        damro_jax.load(folder, dtype=dtype)
        gc.collect()

    return from_disk_then_memory(name, folder, load, repeats)


def time_converting(folder: str, copy: Path, repeats: int) -> Timing:
    def convert() -> None:
        shutil.rmtree(copy, ignore_errors=True)
        open_checkpoint(folder).convert(copy)

    return from_disk_then_memory("convert", folder, convert, repeats)
