"""Arrays that have a shape and a place but no values, and a count of the memory that they would take."""

import weakref
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Weights, caches and activations are larger; settings, masks and counters are smaller, or not floats.
MOST_FLOATS = 2**16


def is_bulky(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating) and array.size > MOST_FLOATS


class Hollow(jax.ShapeDtypeStruct):
    """Whoever reads it finds zeros."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.broadcast_to(np.zeros((), dtype or self.dtype), self.shape)


def device_bytes(array: Any) -> int:
    """On one device."""
    sharding = getattr(array, "sharding", None)
    return prod(sharding.shard_shape(array.shape) if sharding else array.shape) * array.dtype.itemsize


class Memory:
    """The bytes, on one device, of the arrays that are still referred to and were not donated."""

    def __init__(self) -> None:
        self.in_use = 0
        self._held: dict[int, weakref.finalize] = {}

    def hold(self, array: Any) -> Any:
        if id(array) not in self._held:
            nbytes = device_bytes(array)
            self.in_use += nbytes
            self._held[id(array)] = weakref.finalize(array, self._free, id(array), nbytes)
        return array

    def release(self, array: Any) -> None:
        if free := self._held.get(id(array)):
            free()

    def _free(self, key: int, nbytes: int) -> None:
        self.in_use -= nbytes
        del self._held[key]
