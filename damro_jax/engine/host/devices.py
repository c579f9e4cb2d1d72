"""This process's devices: their memory and their mesh."""

import re
from pathlib import Path

import jax
import numpy as np
import psutil
from jax.sharding import AxisType, Mesh

from damro_jax.nn.sharding import DATA, MODEL
from damro_jax.support.errors import DamroError

# Weights that take more of a chip than this leave too little for the cache, and are split.
WEIGHT_SHARE = 0.6
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def host_memory() -> tuple[int, int]:
    """Total and free bytes, within a container's limit."""
    memory = psutil.virtual_memory()
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    total = min(memory.total, int(limit)) if limit.isdigit() else memory.total
    return total, min(memory.available, total - psutil.Process().memory_info().rss)


def free_bytes(mesh: Mesh) -> int:
    """On the fullest device. CPU devices share the host's memory."""
    stats = [device.memory_stats() or {} for device in mesh.devices.flat]
    if jax.default_backend() == "cpu" or not all("bytes_limit" in each for each in stats):
        return host_memory()[1] // mesh.size
    return min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)


def model_shards(weight_bytes: int, chip_bytes: int | None, devices: int) -> int:
    """The fewest devices to split the weights over."""
    divisors = (count for count in range(1, devices + 1) if devices % count == 0)
    return next(
        (count for count in divisors if not chip_bytes or weight_bytes / count <= WEIGHT_SHARE * chip_bytes), devices
    )


def make_mesh(shape: str | None, weight_bytes: int) -> Mesh:
    """`shape` is "DATAxMODEL". A side that is left out follows from the memory and the number of devices."""
    devices = jax.local_devices()
    parsed = re.fullmatch(r"([1-9]\d*)?[x,]([1-9]\d*)?", str(shape or "x").lower().replace(" ", ""))
    if not parsed:
        raise DamroError(f"--mesh must be DATAxMODEL, as in 2x4, not {shape!r}")
    chip = (devices[0].memory_stats() or {}).get("bytes_limit")
    model = int(parsed[2] or model_shards(weight_bytes, chip, max(1, len(devices) // int(parsed[1] or 1))))
    data = int(parsed[1] or max(1, len(devices) // model))
    if data * model > len(devices):
        raise DamroError(f"--mesh {shape} needs {data * model} devices, and this host has {len(devices)}")
    grid = np.array(devices[: data * model]).reshape(data, model)
    return Mesh(grid, (DATA, MODEL), axis_types=(AxisType.Auto, AxisType.Auto))


def describe(mesh: Mesh) -> str:
    """As in "4 x GPU (NVIDIA H100 80GB HBM3)"."""
    device = mesh.devices.flat[0]
    kind = "" if device.device_kind.lower() == device.platform else f" ({device.device_kind})"
    count = f"{mesh.size} x " if mesh.size > 1 else "the "
    split = f", split {mesh.shape[DATA]}x{mesh.shape[MODEL]}" if mesh.size > 1 else ""
    return f"{count}{device.platform.upper()}{kind}{split}"
