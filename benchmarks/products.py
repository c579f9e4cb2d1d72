"""How fast XLA reads a weight matrix to multiply two rows by it, which is what bounds a decoding step."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.ours import random_tensor
from benchmarks.timing import median_seconds
from damro_jax.nn.matmul import dot, dot_streaming, project

# Far more than any processor's cache holds.
TOTAL_BYTES = 400_000_000
# The MLP's matrix in a 7B model, and in SmolVLM.
MATRICES = (("bfloat16", 11008, 4096), ("float32", 11008, 4096), ("float32", 3072, 576))
FORMS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "as damro-jax does it": project,
    "weights on the left": dot_streaming,
    "the same, padded to 16 rows": lambda rows, weight: dot_streaming(jnp.pad(rows, ((0, 14), (0, 0))), weight),
    "weights on the right": dot,
}


@partial(jax.jit, static_argnums=0)
def one_after_another(form: Callable, rows: jax.Array, weights: list[jax.Array]) -> jax.Array:
    for weight in weights:
        rows += jnp.tanh(form(rows, weight).sum()).astype(rows.dtype)
    return rows


def bytes_a_second(repeats: int) -> dict[str, float]:
    rates = {}
    for dtype, *shape in MATRICES:
        weight = random_tensor("weight", tuple(shape), dtype)
        weights = [weight.copy() for _ in range(1 + TOTAL_BYTES // weight.nbytes)]
        for name, form in FORMS.items():
            multiply = partial(one_after_another, form, weight[:2], weights)
            multiply().block_until_ready()
            spent = median_seconds(repeats, lambda call: call().block_until_ready(), multiply)
            rates[f"{dtype}, width {shape[1]}: {name}"] = weight.nbytes * len(weights) / spent
    return rates
