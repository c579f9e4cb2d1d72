"""From a batch's features to its first tokens: the decoder reads each picture's tree of prompts in one pass."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from damro_jax.engine.device.choosing import image_attention, next_tokens
from damro_jax.engine.device.hooks import HookKind, ViewHooks
from damro_jax.engine.device.pool import Pool
from damro_jax.engine.device.rules import Sampler, Tables
from damro_jax.engine.device.state import Answers, Branches, Draw
from damro_jax.engine.device.vision import Encoded, PictureBatch
from damro_jax.families import Family
from damro_jax.methods.api import Seen
from damro_jax.nn.attention import sees, take_tokens
from damro_jax.nn.decoder import Head, Output, Positions
from damro_jax.nn.hooks import Hooks
from damro_jax.nn.sharding import constrain, constrain_images


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TreeBatch:
    """B trees, padded to T tokens and S leaves."""

    items: Int[Array, "B T"]
    positions: Positions
    ends: Int[Array, "B T"]
    leaves: Int[Array, "B S"]
    marks: tuple[Int[Array, "B T"], ...]
    """Where hooks run: each token's edit, its context, and its number among its picture's tokens."""
    depth: int = field(metadata={"static": True})
    hooks: frozenset[int] = field(metadata={"static": True})
    """The kinds of hooks that some token goes through."""


class Readers(NamedTuple):
    """For one kind of hook: the C arrays to prepare for each picture, each from some leaves of the earlier pass."""

    row: Int[Array, "B C"]
    leaves: Int[Array, "B C reads"]
    image_spans: Int[Array, "B C reads 2"]


class Batch(NamedTuple):
    pictures: list[PictureBatch]
    connector_ids: Any
    tree: TreeBatch
    earlier: TreeBatch | None
    """The prompts of the views that other views read."""
    readers: dict[int, Readers]
    answers: tuple[Answers, ...]
    given: tuple[Int[Array, "B A"], ...]
    """A token whose log-probability the host wants."""
    leaf: Int[Array, "B M"]
    """The leaf that each branch goes on from."""
    edit: Int[Array, "B M"] | None
    context: Int[Array, "B M"] | None
    image_keys: Int[Array, "B N"] | None


class FirstTokens(NamedTuple):
    """For one rule's answers."""

    draws: Draw
    yes_no: Float[Array, "B A 2"]
    given: Float[Array, "B A"]


class PrefillOutput(NamedTuple):
    """What the host reads of a prefill."""

    first_tokens: tuple[FirstTokens, ...]
    saliency: Float[Array, "B patches"] | None
    orders: dict[int, list[Int[Array, "B patches"]]]


@jax.jit
def _seen_from_leaves(ends: Array, leaves: Array) -> Array:
    return constrain(sees(ends, leaves, jnp.broadcast_to(jnp.arange(ends.shape[1]), ends.shape)), "images")


def _in_time(positions: Positions) -> Int[Array, "B T"]:
    """Of a token's several positions, the first. Text has the same in all of them."""
    return positions if positions.ndim == 2 else positions[..., 0]


@partial(jax.jit, static_argnames="tokens")
def _widened(saliency: Array, tokens: int) -> Array:
    return constrain(jnp.pad(saliency, ((0, 0), (0, tokens - saliency.shape[1])), constant_values=-jnp.inf), "images")


def _for_probe(saliency: Array | None, sampler: Sampler) -> Array | None:
    """Batches that share a pool may hold pictures of different lengths."""
    if saliency is None or not sampler.probe:
        return None
    return _widened(saliency, sampler.image_tokens) if saliency.shape[1] < sampler.image_tokens else saliency


@jax.jit
def _branch_starts(visible: Array, positions: Array, leaves: Array, leaf: Array) -> tuple[Array, Array, Array]:
    last = take_tokens(leaves, leaf)
    return constrain_images((take_tokens(visible, leaf), take_tokens(_in_time(positions), last) + 1, last))


@partial(jax.jit, static_argnames=("kind", "image_tokens"))
def _prepare(
    kind: HookKind,
    fields: list[Array],
    states: dict[int, Array],
    attention: dict[int, Array],
    readers: Readers,
    image_tokens: int,
) -> Array:
    def one(states: Array, attention: Array | None, reader: Readers) -> Array:
        seen = [
            Seen(states[leaf], image_attention(None if attention is None else attention[leaf], span, image_tokens))
            for leaf, span in zip(reader.leaves, reader.image_spans, strict=True)
        ]
        return kind.instance(fields, reader.row).prepare(*seen)

    def by_layer(arrays: dict[int, Array]) -> Array:
        return jnp.stack([arrays[layer] for layer in sorted(arrays)], axis=2)

    watched = by_layer(attention) if kind.view.value.reads_attention else None
    return constrain(jax.vmap(jax.vmap(one, in_axes=(None, None, 0)))(by_layer(states), watched, readers), "images")


@partial(jax.jit, static_argnames=("sampler", "yes_no_ids"))
def _first_tokens(
    head: Head,
    tables: Tables,
    output: Output,
    saliency: Array | None,
    answers: tuple[Answers, ...],
    given: tuple[Array, ...],
    leaf: Array,
    *,
    sampler: Sampler,
    yes_no_ids: tuple[tuple[int, ...], ...],
) -> tuple[tuple[Answers, ...], tuple[FirstTokens, ...], Array]:
    """Also gives the leaf that each branch goes on from, which a search may have changed."""
    attention = next(iter(output.attention.values()), None)
    choice = next_tokens(head, sampler, tables, output.states, leaf, leaf >= 0, answers, attention, saliency)
    first_tokens = []
    for draws, logprobs, tokens in zip(choice.draws, choice.logprobs, given, strict=True):
        yes_no = jnp.stack(
            [jnp.exp(logprobs[..., np.array(ids, np.int32)]).sum(axis=-1) for ids in yes_no_ids], axis=-1
        )
        first_tokens.append(FirstTokens(draws, yes_no, jnp.take_along_axis(logprobs, tokens[..., None], -1)[..., 0]))
    leaf = leaf if choice.parents is None else take_tokens(leaf, choice.parents)
    return constrain_images((choice.answers, tuple(first_tokens), leaf))


def prefill(
    network: Family,
    batch: Batch,
    encoded: Encoded,
    sampler: Sampler,
    tables: Tables,
    yes_no_ids: tuple[tuple[int, ...], ...],
) -> tuple[Pool, PrefillOutput]:
    """A chain of small programs: a new tree size compiles one decoder layer, not the model."""
    decoder, fields = network.decoder, dict(zip(sampler.hooks, tables.hook_fields, strict=True))
    prepared: dict[int, Array] = {}

    def read(tree: TreeBatch, depths: Collection[int], watched: Collection[int]) -> tuple[Output, Array]:
        hooks: Hooks | None = None
        if kinds := tuple(kind for kind in sampler.hooks if kind.number in tree.hooks):
            edit, context, image_token = tree.marks
            own = tuple(fields[kind] for kind in kinds)
            hooks = ViewHooks(kinds, own, prepared, edit, context, _in_time(tree.positions), image_token, image_token)
        x, hooks = network.decoder_inputs(tree.items, encoded.features, hooks)
        visible, blocks = _seen_from_leaves(tree.ends, tree.leaves), decoder.blocks(tree.ends, tree.depth, hooks)
        output = decoder.prefill(
            x, tree.positions, blocks, tree.leaves, visible, hooks=hooks, depths=depths, watched=watched
        )
        return output, visible

    if batch.earlier:
        readers = [kind for kind in sampler.hooks if kind.number in batch.readers]
        layers = range(decoder.config.num_hidden_layers)
        watched = layers if any(kind.view.value.reads_attention for kind in readers) else ()
        states, _, attention = read(batch.earlier, layers, watched)[0]._replace(cache=[])
        prepared = {
            kind.number: _prepare(
                kind, fields[kind], states, attention, batch.readers[kind.number], sampler.image_tokens
            )
            for kind in readers
        }
    output, visible = read(batch.tree, sampler.depths, sampler.watched)
    saliency = _for_probe(encoded.saliency, sampler)
    answers, first_tokens, leaf = _first_tokens(
        decoder.head,
        tables,
        output._replace(cache=[]),
        saliency,
        batch.answers,
        batch.given,
        batch.leaf,
        sampler=sampler,
        yes_no_ids=yes_no_ids,
    )
    visible, position, last = _branch_starts(visible, batch.tree.positions, batch.tree.leaves, leaf)
    pool = Pool(
        output.cache,
        Branches(visible, position, last, batch.edit, batch.context),
        answers,
        saliency,
        batch.image_keys,
        prepared,
    )
    return pool, PrefillOutput(first_tokens, saliency, encoded.orders)
