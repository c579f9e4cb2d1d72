"""Views on pictures that come as padded `Cells`. No view's result may depend on the padding.

Our own views treat each cell or token alike, and so run on a whole batch with one program for many sizes. Users' views
are given each picture as it is, which compiles one small program for each size.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from damro_jax.engine.device.sampling import as_key
from damro_jax.methods.api import Edited, Outliers
from damro_jax.methods.identity import Keyed, is_built_in
from damro_jax.nn.cells import Arrangement, Cells, cut_into_cells, join_cells
from damro_jax.nn.sharding import constrain
from damro_jax.support.errors import DamroError


def _grids(arrangement: Arrangement) -> Iterator[tuple[int, tuple[int, int]]]:
    """Each picture's place in the batch, with its rows and columns."""
    grids = enumerate(np.asarray(arrangement.grid).tolist())
    return ((place, (rows, columns)) for place, (rows, columns) in grids if rows)


def _call(function: Callable[[Array, Array], Array], values: Array, key: Array) -> Array:
    """A user's code has been traced on one size, and may still fail on another."""
    try:
        return jnp.broadcast_to(function(values, key), values.shape)
    except Exception as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise DamroError(
            f"{function.__qualname__} must keep any shape, and fails on {values.shape}: {reason}"
        ) from error


@partial(jax.jit, static_argnames="view")
def _edit_each_cell(view: Keyed[Edited], pixels: Array, keys: Array) -> Array:
    def one_picture(cells: Array, key: Array) -> Array:
        return jax.vmap(view.value.edit)(cells, jax.vmap(partial(jax.random.fold_in, key))(jnp.arange(len(cells))))

    return constrain(jax.vmap(one_picture)(pixels, as_key(keys)), "images")


@partial(jax.jit, static_argnames=("view", "grid"))
def _edit_one(view: Keyed[Edited], pixels: Array, keys: Array, place: int, grid: tuple[int, int]) -> Array:
    picture = _call(view.value.edit, join_cells(pixels[place], *grid), jax.random.fold_in(as_key(keys[place]), 0))
    cells = cut_into_cells(picture.astype(pixels.dtype), pixels.shape[2])
    return constrain(jax.lax.dynamic_update_slice(pixels, cells[None], (place, 0, 0, 0, 0)), "images")


def edit_cells(view: Keyed[Edited], cells: Cells, keys: Array) -> Cells:
    pixels: Any = cells.pixels
    if is_built_in(view.value):
        return cells._replace(pixels=_edit_each_cell(view, pixels, keys))
    for place, grid in _grids(cells.arrangement):
        pixels = _edit_one(view, pixels, keys, place, grid)
    return cells._replace(pixels=pixels)


@partial(jax.jit, static_argnames="view")
def _score_all(view: Keyed[Outliers], saliency: Array, keys: Array) -> Array:
    return constrain(jax.vmap(view.value.rank)(saliency, as_key(keys)), "images")


@partial(jax.jit, static_argnames=("view", "count"))
def _score_one(view: Keyed[Outliers], scores: Array, keys: Array, place: int, count: int) -> Array:
    own = _call(view.value.rank, scores[place, :count], as_key(keys[place])).astype(scores.dtype)
    return constrain(jax.lax.dynamic_update_slice(scores, own[None], (place, 0)), "images")


@jax.jit
def _best_first(scores: Array, arrangement: Arrangement) -> Array:
    return constrain(jnp.lexsort((-scores, ~arrangement.present)).astype(jnp.int32), "images")


def rank_cells(
    view: Keyed[Outliers], saliency: Float[Array, "B C"], keys: Array, arrangement: Arrangement
) -> Int[Array, "B C"]:
    """Padding comes last."""
    if is_built_in(view.value):
        return _best_first(_score_all(view, saliency, keys), arrangement)
    for place, (rows, columns) in _grids(arrangement):
        saliency = _score_one(view, saliency, keys, place, rows * columns)
    return _best_first(saliency, arrangement)
