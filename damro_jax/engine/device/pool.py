"""The device's state: a slot for each image in flight, with its cache and the answers in progress.

A slot's cache is its tree of prompts, then a ring with room for `lanes` tokens a step. A branch is a mask over it.

    [ tree | step 0: lane 0 .. lanes | step 1 | ... ]
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from damro_jax.engine.device.state import Answers, Branches
from damro_jax.nn.decoder import KeyValues
from damro_jax.nn.sharding import constrain, constrain_images, partition


class Pool(NamedTuple):
    cache: list[Any]
    """For each layer: its `KeyValues`, or in a batch that is not yet in slots, its `Entries`."""
    branches: Branches
    answers: tuple[Answers, ...]
    """For each rule."""
    saliency: Float[Array, "B patches"] | None
    image_keys: Int[Array, "B T"] | None
    """For hooks: which of its picture's tokens each entry of the tree is; -1 for text."""
    prepared: dict[int, Float[Array, "B contexts layers ..."]]

    def constrained(self) -> "Pool":
        rest = constrain_images(self[1:])
        return Pool([entries.constrained() for entries in self.cache], *rest)

    def with_branches(self, **changes: Any) -> "Pool":
        return self._replace(branches=self.branches._replace(**changes))


def _by_head(batch: Pool) -> Pool:
    return batch._replace(cache=[entries.by_head() for entries in batch.cache])


def specs(tree: Any) -> Any:
    def spec(node: Any) -> Any:
        return (
            partition(("images", "heads"), node.keys.shape[1])
            if isinstance(node, KeyValues)
            else partition(("images",))
        )

    return jax.tree.map(spec, tree, is_leaf=lambda node: isinstance(node, KeyValues))


def _on_each_shard(function: Any, *trees: Any) -> Any:
    """Slots never leave their device, so slot numbers count from each device's first."""
    return jax.shard_map(function, in_specs=specs(trees), out_specs=specs(trees[0]), check_vma=False)(*trees)


@partial(jax.jit, static_argnames=("slots", "length", "wide"))
def empty_like(batch: Pool, slots: int, length: int, wide: bool = False) -> Pool:
    def zeros(x: Array, *tail: int) -> Array:
        return jnp.zeros((slots, *x.shape[1 : x.ndim - len(tail)], *tail), x.dtype)

    batch = _by_head(batch)
    cache = jax.tree.map(lambda x: zeros(x, length, x.shape[-1]).astype(jnp.float32 if wide else x.dtype), batch.cache)
    pool = Pool(cache, *jax.tree.map(zeros, batch[1:]))
    return pool.with_branches(visible=zeros(batch.branches.visible, length)).constrained()


@partial(jax.jit, donate_argnums=0)
@jax.named_scope("insert")
def insert(pool: Pool, batch: Pool, slots: Int[Array, " B"]) -> Pool:
    """Write freshly prefilled images into the given slots."""

    def write(pool: Pool, batch: Pool, slots: Array) -> Pool:
        def put(whole: Array, new: Array) -> Array:
            new = new.astype(whole.dtype)
            for index in range(len(new)):
                whole = jax.lax.dynamic_update_slice(whole, new[index, None], (slots[index], *[0] * (new.ndim - 1)))
            return whole

        return jax.tree.map(put, pool, batch)

    unused = pool.branches.visible.shape[-1] - batch.branches.visible.shape[-1]
    batch = batch.with_branches(visible=jnp.pad(batch.branches.visible, ((0, 0), (0, 0), (0, unused))))
    return _on_each_shard(write, pool, _by_head(batch), slots)


@jax.jit
def _take_slots(tree: Any, slots: Int[Array, " B"]) -> Any:
    def take(tree: Any, slots: Array) -> Any:
        return jax.tree.map(lambda x: jnp.take(x, slots, axis=0, mode="clip"), tree)

    return _on_each_shard(take, tree, slots)


@partial(jax.jit, static_argnames=("start", "end"))
def _unroll(tree: Any, oldest: int, start: int, end: int) -> Any:
    axis = 2

    def unroll(x: Array) -> Array:
        prompts, ring = jnp.split(x, [start], axis)
        room = jnp.zeros((*x.shape[:axis], end - x.shape[axis], *x.shape[axis + 1 :]), x.dtype)
        return jnp.concatenate([prompts, jnp.roll(ring, -oldest, axis), room], axis)

    unrolled = jax.tree.map(unroll, tree)
    return unrolled.constrained() if isinstance(tree, KeyValues) else constrain(unrolled, "images")


def _layer_by_layer(cache: list[KeyValues], change: Any) -> list[KeyValues]:
    """Each old layer is freed before the next new one is made, so that memory never holds two caches."""
    for index in range(len(cache)):
        cache[index] = jax.block_until_ready(change(cache[index]))
    return cache


def keep_slots(pool: Pool, slots: Any) -> Pool:
    """A smaller pool. The old one is used up."""
    return Pool(_layer_by_layer(pool.cache, partial(_take_slots, slots=slots)), *_take_slots(pool[1:], slots))


def lengthen(pool: Pool, oldest: int, start: int, end: int) -> Pool:
    """A pool whose ring, from `start` to `end`, begins with the old ring's `oldest` entry. The old one is used up."""
    visible, last = pool.branches.visible, pool.branches.last
    cache = _layer_by_layer(pool.cache, lambda entries: _unroll(entries, oldest, start, end))
    return pool._replace(cache=cache).with_branches(
        visible=_unroll(visible, oldest, start, end), last=_renumber(last, oldest, start, visible.shape[2] - start)
    )


def shapes_at(pool: Pool, end: int) -> Pool:
    """What `lengthen` would give, without the values."""

    def longer(x: Array) -> Any:
        return jax.ShapeDtypeStruct((*x.shape[:2], end, *x.shape[3:]), x.dtype, sharding=x.sharding)

    return pool._replace(cache=jax.tree.map(longer, pool.cache)).with_branches(visible=longer(pool.branches.visible))


@jax.jit
def _renumber(last: Array, oldest: int, start: int, size: int) -> Array:
    return constrain(jnp.where(last < start, last, start + (last - start - oldest) % size), "images")


@jax.jit
def retire(answers: tuple[Answers, ...], slots: Bool[Array, " B"]) -> tuple[Answers, ...]:
    def without(each: Answers) -> Answers:
        return each._replace(progress=each.progress._replace(live=each.progress.live & ~slots[:, None, None]))

    return constrain_images(tuple(map(without, answers)))
