"""Products with a weight matrix, in the form that each platform runs fastest."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped
from numpy._core._multiarray_umath import __cpu_features__ as cpu_has

# Up to here a CPU product is bound by reading the weights.
FEW_ROWS = 128
# Weight rows widened at a time: small enough to stay in a core's cache.
WIDENED_ROWS = 128
# XLA's kernels for a few bfloat16 rows differ by version and processor; docs/performance.md has their rates.
NEW_KERNELS = jax.__version_info__ >= (0, 12)
ONLY_AVX2 = cpu_has["AVX2"] and not cpu_has["AVX512F"]
# Up to this many such rows are faster with the weights on the right.
WEIGHTS_RIGHT_ROWS = 8 if ONLY_AVX2 and not NEW_KERNELS else 0
NEW_BFLOAT16_KERNELS = NEW_KERNELS and cpu_has.get("AVX512BF16", False)
# Fewer such rows than this are slower than this many.
LEAST_BFLOAT16_ROWS = 16 if NEW_BFLOAT16_KERNELS else 8 if NEW_KERNELS and ONLY_AVX2 else 2


def platform() -> str:
    return jax.default_backend()


def dot(
    left: Array, right: Array, axes: tuple[int, int] = (-1, -1), *, batch: int = 0, out: Any = jnp.float32
) -> Array:
    """Contract one axis of each, after `batch` shared leading axes. Unlike einsum, this never swaps the operands."""
    # Float32 would otherwise mean TF32 on a GPU and bfloat16 on a TPU.
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    numbers = ((axes[0] % left.ndim,), (axes[1] % right.ndim,)), (tuple(range(batch)),) * 2
    return lax.dot_general(left, right, numbers, precision=precision, preferred_element_type=out)


def dot_streaming(few: Array, many: Array, batch: int = 0) -> Array:
    """`dot(few, many)` for a CPU, which repacks the right operand each call: the barrier keeps `many` on the left."""
    return jnp.moveaxis(lax.optimization_barrier(dot(many, few, batch=batch)), batch, -1)


def project(x: Float[Array, "*rows D"], weight: Shaped[Array, "F D"], *, rounded: bool = True) -> Array:
    """`x @ weight.T` as float32. With `rounded`, an accelerator passes the result through x's type, to save traffic."""
    if platform() != "cpu":
        out = x.dtype if rounded else jnp.float32
        return dot(x, weight.astype(x.dtype), out=out).astype(jnp.float32)
    rows = x.reshape(-1, x.shape[-1])
    native = weight.dtype in (jnp.float32, jnp.bfloat16)
    return (_on_cpu if native else _widened_on_cpu)(rows, weight).reshape(*x.shape[:-1], -1)


def _on_cpu(rows: Array, weight: Array) -> Array:
    count, is_bfloat16 = len(rows), weight.dtype == jnp.bfloat16
    product = dot if count > FEW_ROWS or (is_bfloat16 and count <= WEIGHTS_RIGHT_ROWS) else dot_streaming
    # A single row would make XLA widen all the weights first.
    least = LEAST_BFLOAT16_ROWS if is_bfloat16 else 2
    return product(jnp.pad(rows, ((0, max(0, least - count)), (0, 0))), weight)[:count]


def _widened_on_cpu(rows: Array, weight: Array) -> Array:
    """Float16 and int8 have no CPU kernel, and XLA would keep a widened copy of every weight beside the loop."""
    wide = jnp.bfloat16 if rows.dtype == jnp.bfloat16 and not ONLY_AVX2 else jnp.float32
    rows = rows.astype(wide)
    blocks = weight.reshape(-1, math.gcd(len(weight), WIDENED_ROWS), weight.shape[1])
    products = lax.map(lambda block: _on_cpu(rows, block.astype(wide)), blocks)
    return products.swapaxes(0, 1).reshape(len(rows), -1)
