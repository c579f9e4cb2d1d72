"""A batch of images from pixels to first tokens: the vision tower once a tile, the decoder once over each tree."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from damro_jax.engine.device.decode import watched_layer
from damro_jax.engine.device.pool import Pool, Rows
from damro_jax.engine.device.sampling import Draw, Sampler, SamplingParams, Status, as_key, draw
from damro_jax.families import Family
from damro_jax.methods import Edited, Outliers, View
from damro_jax.methods.identity import Keyed
from damro_jax.nn.attention import sees, take_tokens, tree_blocks
from damro_jax.nn.decoder import Head
from damro_jax.nn.sharding import constrain, constrain_images

# An item below zero names a row of a source's features: -1 - (source * SOURCE_ROWS + row).
SOURCE_ROWS = 2**16


class Source(NamedTuple):
    """Features that views draw on. Views of the best k tokens share one source for every k."""

    view: Keyed[View]
    seed: int


class Batch(NamedTuple):
    """B images, their trees padded to T tokens and S leaves, and R rows each."""

    tiles: list[Any]
    """Bytes, [B, side, side, 3] for each tile."""
    source_keys: dict[int, Any]
    """[B, 2] for each source that the batch draws on."""
    connector_ids: Any
    items: Int[Array, "B T"]
    positions: Int[Array, "B T"]
    ends: Int[Array, "B T"]
    leaves: Int[Array, "B S"]
    branches: Int[Array, "B R 2"]
    counts: Int[Array, "B R"]
    present: Any
    params: SamplingParams


class PrefillOutput(NamedTuple):
    """What the host reads of a prefill."""

    draws: Draw
    yes_no: Float[Array, "B R 2"]
    saliency: Float[Array, "B patches"]
    orders: dict[int, Int[Array, "B patches"]]


@partial(jax.jit, static_argnames="view")
def normalised(
    tile: Array, normalisation: Any, view: Keyed[Edited] | None = None, keys: Any = None, number: int = 0
) -> Array:
    scale, mean, deviation = normalisation
    pixels = (tile * scale - mean) / deviation
    if view:
        pixels = jax.vmap(lambda image, key: view.value.edit(image, jax.random.fold_in(key, number)))(
            pixels, as_key(keys)
        )
    return constrain(pixels, "images")


@partial(jax.jit, static_argnames="view")
def _ranked(view: Keyed[Outliers], saliency: Array, keys: Array) -> Array:
    return constrain(jnp.argsort(-jax.vmap(view.value.rank)(saliency, as_key(keys))).astype(jnp.int32), "images")


@jax.jit
def _place(x: Array, items: Array, features: Array, source: int) -> Array:
    row = -1 - items - source * SOURCE_ROWS
    return constrain(jnp.where(((row >= 0) & (row < SOURCE_ROWS))[..., None], take_tokens(features, row), x), "images")


@jax.jit
def _seen_from_leaves(ends: Array, leaves: Array) -> Array:
    return constrain(sees(ends, leaves, jnp.broadcast_to(jnp.arange(ends.shape[1]), ends.shape)), "images")


@jax.jit
def _branch_starts(visible: Array, positions: Array, leaves: Array, branches: Array) -> tuple[Array, Array, Array]:
    last = take_tokens(leaves, branches)
    starts = take_tokens(visible, branches), take_tokens(positions, last) + 1, last
    return constrain_images(starts)


@partial(jax.jit, static_argnames=("sampler", "yes_no_ids"))
def _first_tokens(
    head: Head,
    states: Array,
    attention: Array | None,
    saliency: Array,
    rows: tuple[Array, SamplingParams, Array, Array],
    sampler: Sampler,
    yes_no_ids: tuple[tuple[int, ...], ...],
) -> tuple[Draw, Array, Array, Array]:
    branches, params, counts, present = rows
    drawn, logprobs = draw(sampler, head(states), attention, saliency, branches, params, counts)
    drawn = drawn._replace(status=jnp.where(present, drawn.status, Status.IDLE))
    yes_no = jnp.stack([jnp.exp(logprobs[..., np.array(ids, np.int32)]).sum(axis=-1) for ids in yes_no_ids], axis=-1)
    return constrain_images((drawn, yes_no, drawn.status == Status.GOING, counts + 1))


def embed(
    network: Family, batch: Batch, sources: Sequence[Source], normalisation: Any
) -> tuple[Array, Array, dict[int, Array]]:
    """The trees' embeddings, the images' saliency, and the order in which each ranking source takes its tokens."""
    x, orders = network.embed(batch.items), {}
    whole, saliency = network.encode(normalised(batch.tiles[0], normalisation))
    assert saliency is not None
    for number, keys in batch.source_keys.items():
        keyed = sources[number].view
        view = keyed.value
        if isinstance(view, Outliers):
            # Without the count, which the ranking does not depend on.
            orders[number] = _ranked(Keyed(view, keyed.key[0]), saliency, keys)  # type: ignore[index]
            features = network.picked(whole, orders[number], view.count, batch.connector_ids)
        else:
            edit = keyed if isinstance(view, Edited) else None
            tiles = [
                network.encode(normalised(tile, normalisation, edit, keys, index), False)[0] if edit or index else whole
                for index, tile in enumerate(batch.tiles)
            ]
            features = network.whole(tiles, batch.connector_ids)
        x = _place(x, batch.items, features, number)
    return x, saliency, orders


def prefill(
    network: Family,
    batch: Batch,
    sources: Sequence[Source],
    sampler: Sampler,
    normalisation: Any,
    yes_no_ids: tuple[tuple[int, ...], ...],
    depth: int,
) -> tuple[Pool, PrefillOutput]:
    """A chain of small programs: a new tree size compiles one decoder layer, not the model."""
    decoder = network.decoder
    with jax.profiler.TraceAnnotation("vision"):
        x, saliency, orders = embed(network, batch, sources, normalisation)
    with jax.profiler.TraceAnnotation("prefill"):
        blocks, visible = tree_blocks(batch.ends, depth), _seen_from_leaves(batch.ends, batch.leaves)
        output = decoder.prefill(x, batch.positions, blocks, batch.leaves, visible, watched_layer(decoder, sampler))
        attention = output.attention
        asked = batch.branches, batch.params, batch.counts, batch.present
        drawn, yes_no, live, counts = _first_tokens(
            decoder.head, output.states, attention, saliency, asked, sampler, yes_no_ids
        )
        visible, position, last = _branch_starts(visible, batch.positions, batch.leaves, batch.branches)
    rows = Rows(batch.params, live, drawn.token, counts, position, last)
    return Pool(output.cache, visible, rows, saliency), PrefillOutput(drawn, yes_no, saliency, orders)
