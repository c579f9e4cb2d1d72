"""From a batch's pixels to the features that its branches see."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from damro_jax.engine.device.cell_views import edit_cells, rank_cells
from damro_jax.engine.device.sampling import as_key
from damro_jax.families import Family
from damro_jax.inputs.messages import MAX_PICTURES
from damro_jax.methods.api import Edited, Outliers, View
from damro_jax.methods.identity import Keyed
from damro_jax.nn.cells import Cells, map_pixels
from damro_jax.nn.sharding import constrain


class Source(NamedTuple):
    """Features that views draw on. Views of the best k tokens share one source for every k."""

    view: Keyed[View]
    seed: int
    shown: int | None
    """Only where the connector reads the picked tokens together, so that the features depend on how many there are."""


class PictureBatch(NamedTuple):
    """The first picture of each job, or the second, and so on."""

    tiles: list[Any]
    """Bytes for each tile: [B, side, side, 3], or `Cells`."""
    source_keys: dict[int, Any]
    """[B, 2] for each source that the batch draws on."""


class Encoded(NamedTuple):
    features: dict[int, Float[Array, "B rows D"]]
    """By `feature_block`."""
    saliency: Float[Array, "B patches"] | None
    """Of the first picture."""
    orders: dict[int, list[Int[Array, "B patches"]]]
    """For each source that ranks tokens: the order in which it takes each picture's."""


def feature_block(source: int, picture: int = 0) -> int:
    """A sequence names a row of features as -1 - (block * PICTURE_ROWS + row)."""
    return source * MAX_PICTURES + picture


@partial(jax.jit, static_argnames="view")
def _normalised(
    tile: Array, normalisation: Any, view: Keyed[Edited] | None = None, keys: Any = None, number: int = 0
) -> Array:
    scale, mean, deviation = normalisation
    pixels = (tile * scale - mean) / deviation
    if view:
        pixels = jax.vmap(lambda image, key: view.value.edit(image, jax.random.fold_in(key, number)))(
            pixels, as_key(keys)
        )
    return constrain(pixels, "images")


def normalised(
    tile: Any, normalisation: Any, view: Keyed[Edited] | None = None, keys: Any = None, number: int = 0
) -> Any:
    if not isinstance(tile, Cells):
        return _normalised(tile, normalisation, view, keys, number)
    cells = map_pixels(lambda pixels: _normalised(pixels, normalisation), tile)
    return edit_cells(view, cells, keys) if view else cells


@partial(jax.jit, static_argnames="view")
def _ranked(view: Keyed[Outliers], saliency: Array, keys: Array) -> Array:
    return constrain(jnp.argsort(-jax.vmap(view.value.rank)(saliency, as_key(keys))).astype(jnp.int32), "images")


def _order(view: Keyed[Any], tile: Any, saliency: Any, keys: Array) -> Array:
    return (
        rank_cells(view, saliency, keys, tile.arrangement) if isinstance(tile, Cells) else _ranked(view, saliency, keys)
    )


def encode(
    network: Family, pictures: Sequence[PictureBatch], connector_ids: Any, sources: Sequence[Source], normalisation: Any
) -> Encoded:
    """The vision tower runs once a tile, and once more for each view that edits the pixels."""
    features, saliencies, orders = {}, [], dict[int, list[Array]]()
    for place, picture in enumerate(pictures):
        whole, saliency = network.encode(normalised(picture.tiles[0], normalisation))
        saliencies.append(saliency)
        for number, keys in picture.source_keys.items():
            view = sources[number].view
            if isinstance(view.value, Outliers):
                orders.setdefault(number, []).append(_order(view, picture.tiles[0], saliency, keys))
                rows = network.picked(whole, orders[number][-1], view.value.count, connector_ids)
            else:
                edit: Any = view if isinstance(view.value, Edited) else None
                tiles = [
                    network.encode(normalised(tile, normalisation, edit, keys, n), False)[0] if edit or n else whole
                    for n, tile in enumerate(picture.tiles)
                ]
                rows = network.whole(tiles, connector_ids)
            features[feature_block(number, place)] = rows
    return Encoded(features, saliencies[0] if saliencies else None, orders)
