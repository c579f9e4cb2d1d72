"""What this device can do at best, measured with nothing but large products."""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.timing import seconds
from damro_jax.nn.matmul import dot_streaming


def best_seconds(call: Any, *args: Any) -> float:
    compiled = jax.jit(call)
    return min(seconds(lambda: jax.block_until_ready(compiled(*args))) for _ in range(6))


def measure() -> dict[str, Any]:
    device = jax.devices()[0]
    rows, copies = (1024, 8) if device.platform == "cpu" else (16384, 128)
    ceilings = {"platform": device.platform, "device": device.device_kind, "devices": jax.local_device_count()}

    def products(left: Any, rights: list[Any]) -> list[Any]:
        return [jnp.dot(left, right, preferred_element_type=jnp.float32).astype(left.dtype) for right in rights]

    def transposed_products(few: Any, lefts: list[Any]) -> list[Any]:
        return [dot_streaming(few, left) for left in lefts]

    def vector_products(vector: Any, lefts: list[Any]) -> list[Any]:
        return [left @ vector for left in lefts]

    flops, bandwidth = {}, []
    for dtype in ("bfloat16", "float32"):
        left, right = (jax.random.normal(jax.random.key(0), shape, dtype) for shape in ((rows, 4096), (4096, 11008)))
        # Separate buffers, far larger than any cache, read as decoding reads weights.
        rights = [right.copy() for _ in range(copies * 2 // right.dtype.itemsize)]
        with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
            some = rights[: copies // 8]
            flops[dtype] = 2 * rows * right.size * len(some) / best_seconds(products, left, some)
        # Which form reads the weights fastest depends on the device, and on the version of JAX.
        for read, few in ((products, left[:2]), (transposed_products, right[:2]), (vector_products, right[0])):
            bandwidth.append(right.nbytes * len(rights) / best_seconds(read, few, rights))
        del rights, some
    return ceilings | {"flops": flops | {"float16": flops["bfloat16"]}, "bandwidth": max(bandwidth)}
