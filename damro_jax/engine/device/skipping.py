"""Work that only some answers need at a step. An accelerator does it for all at once; a CPU skips the others."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from damro_jax.nn import matmul

# A CPU multiplies this many rows in about the time that it takes to read the weights for them.
ROWS_AT_ONCE = 32


def skips() -> bool:
    """A branch costs a CPU nothing, but stalls an accelerator, and would make the devices of a mesh wait."""
    return matmul.platform() == "cpu" and jax.sharding.get_abstract_mesh().size <= 1


def map_answers(function: Callable[..., Any], shared: Any, own: Any, wanted: Bool[Array, "B A"]) -> Any:
    """`function(shared, picture, own)` for each answer. It may give anything for one that is not wanted.

    `shared` has a leading axis of pictures, which the tuple `picture` indexes, and `own` has [B, A].
    """
    if wanted.size == 1 or not skips():
        return jax.vmap(jax.vmap(lambda shared, own: function(shared, (), own), in_axes=(None, 0)))(shared, own)

    def if_wanted(answer: tuple[Array, Any, Array]) -> Any:
        picture, own, wanted = answer
        work = jax.jit(partial(function, shared))
        zeros = jax.tree.map(jnp.zeros_like, work.eval_shape((picture,), own))
        return jax.lax.cond(wanted, work, lambda *_: zeros, (picture,), own)

    answers = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (jnp.indices(wanted.shape)[0], own, wanted))
    return jax.tree.map(lambda x: x.reshape(*wanted.shape, *x.shape[1:]), jax.lax.map(if_wanted, answers))


def map_rows(
    function: Callable[[Array], Any], rows: Float[Array, "B R D"], wanted: Bool[Array, "B R"]
) -> tuple[Any, Int[Array, "B R"]]:
    """`function(rows)`, which treats each row alone, and where in its picture's results each wanted row's now lies."""
    images, count = wanted.shape
    size = max(1, ROWS_AT_ONCE // images)
    if count <= size or not skips():
        return function(rows), jnp.indices(wanted.shape)[1]
    order = jnp.argsort(~wanted, axis=1, stable=True)
    rows = jnp.take_along_axis(rows, order[..., None], axis=1)

    def one_block(number: Array, results: Any) -> Any:
        # The last block is clamped to the end, and so repeats some rows.
        found = function(jax.lax.dynamic_slice_in_dim(rows, number * size, size, axis=1))
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=number * size, axis=1)
        return jax.tree.map(write, results, found)

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, rows))
    blocks = -(-wanted.sum(axis=1).max() // size)
    return jax.lax.fori_loop(0, blocks, one_block, empty), jnp.argsort(order, axis=1)
