"""Between the hub's tensors and our modules' weights, by way of a family's name table."""

import math
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from damro_jax.checkpoint.tensors import ALIGNMENT, Stored, aligned_empty
from damro_jax.families import Family
from damro_jax.nn.layers import Int8Linear
from damro_jax.nn.sharding import partition
from damro_jax.support.errors import DamroError
from damro_jax.support.prefetch import prefetched

Shape = tuple[int, ...]
Read = Callable[[str, Shape], Any]
"""A tensor in the hub's layout, by its name and shape."""

FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
QUANTIZED = ("qkv", "out", "gate_up", "down")
# Smaller tensors are arranged by NumPy, which casts slowly but has nothing to compile.
SMALL_TENSOR = 2**18
WEIGHTS_AHEAD = 3
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Weight(NamedTuple):
    path: tuple[Any, ...]
    param: nnx.Param
    sources: dict[str, Shape]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.sources.values()))

    @property
    def quantizable(self) -> bool:
        return self.path[:2] == ("decoder", "layers") and self.path[3] in QUANTIZED and self.path[4] == "weight"


def weights_of(network: Family) -> list[Weight]:
    found = []
    for path, param in nnx.iter_graph(network):
        if not isinstance(param, nnx.Param):
            continue
        dotted = ".".join(map(str, path))
        pattern = _NUMBER.sub("#", dotted)
        module, _, leaf = pattern.rpartition(".")
        entry, suffix = (
            (network.names[pattern], "") if pattern in network.names else (network.names[module], f".{leaf}")
        )
        number = "".join(_NUMBER.findall(dotted))
        names = [name.replace("#", number) + suffix for name in ([entry] if isinstance(entry, str) else entry)]
        shape = param.get_value().shape
        rows = param.parts if len(names) > 1 else shape[:1]
        found.append(Weight(path, param, {name: (n, *shape[1:]) for name, n in zip(names, rows, strict=True)}))
    return found


def hub_name(family: type[Family], name: str) -> str:
    for pattern, replacement in family.renames:
        name = re.sub(pattern, replacement, name)
    return name


def select(network: Family, stored: dict[str, Stored]) -> dict[str, Stored]:
    """Exactly the tensors that the network needs, in loading order."""
    needed = {name: shape for weight in weights_of(network) for name, shape in weight.sources.items()}

    def refuse(names: list[str], problem: str) -> None:
        if names:
            raise DamroError(f"weight {names[0]} {problem}" + (f" (and {len(names) - 1} more)" if names[1:] else ""))

    refuse([name for name in needed if name not in stored], "is missing")
    extra = [name for name in stored if name not in needed]
    refuse([name for name in extra if not network.never_reads(name)], "is unknown to this architecture")
    for name, shape in needed.items():
        found = stored[name]
        if found.dtype not in FLOAT_TYPES:
            refuse([name], f"has type {found.dtype}; quantized checkpoints are not supported")
        # Some tensors come with leading axes of length one.
        if found.shape != (1,) * (len(found.shape) - len(shape)) + shape:
            refuse([name], f"has shape {found.shape}, and the config calls for {shape}")
    return {name: stored[name] for name in needed}


def _pieces(tensors: list[Any], parts: Shape, units: int) -> list[Any]:
    """Joined along their second axis, these interleave the parts unit by unit."""
    if len(tensors) < len(parts):
        tensors = [tensors[0][end - rows : end] for rows, end in zip(parts, accumulate(parts), strict=True)]
    return [tensor.reshape(units if len(parts) > 1 else 1, -1, *tensor.shape[1:]) for tensor in tensors]


def _fuse_on_host(tensors: list[Any], parts: Shape, units: int, dtype: Any) -> np.ndarray:
    first = np.asarray(tensors[0])
    if len(parts) == 1 and first.dtype == dtype and first.ctypes.data % ALIGNMENT == 0:
        return first
    fused, pieces = (
        aligned_empty((sum(parts), *first.shape[1:]), dtype),
        _pieces(list(map(np.asarray, tensors)), parts, units),
    )
    np.concatenate(pieces, axis=1, out=fused.reshape(len(pieces[0]), -1, *first.shape[1:]), casting="unsafe")
    return fused


@partial(jax.jit, static_argnums=(1, 2, 3))
def _fuse_on_device(tensors: list[Any], parts: Shape, units: int, dtype: Any) -> jax.Array:
    return jnp.concatenate(_pieces(tensors, parts, units), axis=1, dtype=dtype).reshape(-1, *tensors[0].shape[1:])


def _read_ahead(weights: list[Weight], read: Read) -> Iterator[list[Any]]:
    def tensors_of(weight: Weight) -> list[Any]:
        return [read(name, shape).reshape(shape) for name, shape in weight.sources.items()]

    # One thread, so that files are read in order.
    with ThreadPoolExecutor(1) as reader:
        yield from prefetched((reader.submit(tensors_of, weight) for weight in weights), WEIGHTS_AHEAD)


def _load(weight: Weight, tensors: list[Any], dtype: Any, mesh: Mesh) -> jax.Array:
    param = weight.param
    sharding = NamedSharding(mesh, partition(param.axes, param.units, mesh.shape))
    layout = param.parts, param.units, dtype
    only_copying = jax.default_backend() == "cpu" and all(tensor.dtype == dtype for tensor in tensors)
    if weight.size <= SMALL_TENSOR or only_copying:
        return jax.device_put(_fuse_on_host(tensors, *layout), sharding)
    return jax.device_put(_fuse_on_device(jax.device_put(tensors, sharding), *layout), sharding)


def fill(network: Family, read: Read, dtype: str, mesh: Mesh, quantize: bool) -> None:
    """Give an abstract network its values, one weight at a time, so that memory holds little besides."""
    previous, weights = None, weights_of(network)
    for weight, tensors in zip(weights, _read_ahead(weights, read), strict=True):
        value = _load(weight, tensors, jnp.dtype(dtype), mesh)
        weight.param.set_value(value)
        # A Linear's weight comes after its bias.
        if quantize and weight.quantizable:
            layer, name = network.decoder.layers[weight.path[2]], weight.path[3]
            setattr(layer, name, Int8Linear(getattr(layer, name)))
            value = getattr(layer, name).weight.get_value()
            weight.param.set_value(None)
        # The device may lag by one weight, and no more.
        jax.block_until_ready(previous)
        previous = value
    jax.block_until_ready(previous)


def unfused(network: Family) -> Iterator[tuple[str, np.ndarray]]:
    """The network's present weights under the hub's names."""
    for _, param, sources in weights_of(network):
        value = np.asarray(param.get_value())
        if len(param.parts) > 1:
            by_unit = value.reshape(param.units, -1, *value.shape[1:])
            pieces = np.split(by_unit, np.cumsum(param.parts[:-1]) // param.units, axis=1)
            value = np.concatenate([piece.reshape(-1, *value.shape[1:]) for piece in pieces])
        yield from zip(sources, np.split(value, np.cumsum([shape[0] for shape in sources.values()])[:-1]), strict=True)
