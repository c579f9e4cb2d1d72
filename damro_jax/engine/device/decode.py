"""The generation loop. It returns to the host only to hand over tokens, to take new images, or to grow."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from damro_jax.engine.device.choosing import next_tokens
from damro_jax.engine.device.hooks import ViewHooks
from damro_jax.engine.device.pool import Pool
from damro_jax.engine.device.rules import Sampler, Tables, to_branches
from damro_jax.engine.device.state import Draw
from damro_jax.nn.attention import take_tokens
from damro_jax.nn.decoder import Decoder
from damro_jax.nn.sharding import DATA


class Ring(NamedTuple):
    """The static shape of a slot's cache."""

    start: int
    lanes: int
    steps: int
    in_turn: bool = False
    """Whether an answer starts only once it can keep lanes of its own, so that it never waits again."""

    @property
    def end(self) -> int:
        return self.start + self.lanes * self.steps


class Log(NamedTuple):
    steps: Int[Array, ""]
    lanes_used: Int[Array, ""]
    draws: tuple[Draw, ...]
    """For each rule: [step, B, A]."""


class Lanes(NamedTuple):
    of_branch: Int[Array, " M"]
    has_lane: Bool[Array, " M"]
    leader: Int[Array, " S"]
    """For each lane, one of the branches that it reads for."""
    used: Int[Array, ""]


def assign_lanes(live: Bool[Array, " M"], marks: list[Int[Array, " M"]], lanes: int) -> Lanes:
    """One lane for the live branches that agree on all `marks`, so that methods share their work until they differ.

    Lanes go out in order, so the first live answer always finds its own. One that does not waits a step.
    """
    index = jnp.arange(len(live))
    same = jnp.stack([mark[:, None] == mark for mark in marks]).all(axis=0)
    twin = jnp.where(same & live, index, len(live)).min(axis=1)
    leads = twin == index
    lane = jnp.take(jnp.cumsum(leads) - 1, twin, mode="clip")
    leader = jnp.where(leads & (lane == jnp.arange(lanes)[:, None]), index, 0).max(axis=1)
    return Lanes(jnp.clip(lane, 0, lanes - 1), live & (lane < lanes), leader, jnp.minimum(leads.sum(), lanes))


def _hooks(pool: Pool, leaders: Array, sampler: Sampler, tables: Tables, ring: Ring) -> ViewHooks | None:
    _, position, _, edit, context = pool.branches
    if edit is None or context is None or pool.image_keys is None:
        return None
    image_keys = jnp.pad(pool.image_keys, ((0, 0), (0, ring.end - ring.start)), constant_values=-1)
    text = jnp.full_like(position, -1)
    hooks = ViewHooks(sampler.hooks, tables.hook_fields, pool.prepared, edit, context, position, text, image_keys)
    return hooks.restricted(leaders)


def step(
    decoder: Decoder, tables: Tables, pool: Pool, cursor: Array, sampler: Sampler, ring: Ring
) -> tuple[Pool, tuple[Draw, ...], Array]:
    """Every live branch reads its latest token, and every answer draws its next."""
    branches = pool.branches
    live = to_branches(sampler.rules, [each.progress.live for each in pool.answers])
    if ring.in_turn:
        live &= jnp.cumsum(live, axis=1) <= ring.lanes
    token = to_branches(sampler.rules, [each.progress.token for each in pool.answers])
    # An edited branch has the same tokens as a plain one and other states, so its edit is among its marks.
    marks = [branches.last, token, *([] if branches.edit is None else [branches.edit])]
    lanes = jax.vmap(partial(assign_lanes, lanes=ring.lanes))(live, marks)

    write_at = ring.start + cursor % ring.steps * ring.lanes
    entry = write_at + lanes.of_branch
    visible = branches.visible | (jnp.arange(ring.end) == entry[..., None])
    output = decoder.step(
        take_tokens(token, lanes.leader),
        take_tokens(branches.position, lanes.leader),
        pool.cache,
        write_at,
        take_tokens(visible, lanes.leader),
        hooks=_hooks(pool, lanes.leader, sampler, tables, ring),
        depths=sampler.depths,
        watched=sampler.watched,
    )
    attention = next(iter(output.attention.values()), None)
    choice = next_tokens(
        decoder.head,
        sampler,
        tables,
        output.states,
        lanes.of_branch,
        lanes.has_lane,
        pool.answers,
        attention,
        pool.saliency,
    )

    branches = branches._replace(
        visible=jnp.where(choice.moved[..., None], visible, branches.visible),
        position=branches.position + choice.moved,
        last=jnp.where(choice.moved, entry, branches.last),
    )
    if choice.parents is not None:
        # A search reorders the masks over the cache, and never the cache.
        branches = jax.tree.map(partial(take_tokens, index=choice.parents), branches)
    pool = pool._replace(cache=output.cache, branches=branches, answers=choice.answers)
    return pool.constrained(), choice.draws, lanes.used.sum()


@partial(jax.jit, static_argnames=("sampler", "ring", "log_steps"), donate_argnames="pool")
@jax.named_scope("decode")
def advance(
    decoder: Decoder,
    tables: Tables,
    pool: Pool,
    cursor: Array,
    most_steps: Array,
    until_free: Array,
    *,
    sampler: Sampler,
    ring: Ring,
    log_steps: int,
) -> tuple[Pool, Log]:
    """Run `most_steps`, or until every device has `until_free` slots with nothing left to answer."""
    shards = jax.sharding.get_abstract_mesh().shape[DATA]
    one_step = jax.jit(partial(step, sampler=sampler, ring=ring))

    def goes_on(state: tuple[Pool, Log]) -> Array:
        pool, log = state
        busy = jnp.stack([each.progress.live.any(axis=(1, 2)) for each in pool.answers]).any(axis=0)
        free = (~busy).reshape(shards, -1).sum(axis=1)
        return (log.steps < most_steps) & (free.min() < until_free)

    def body(state: tuple[Pool, Log]) -> tuple[Pool, Log]:
        pool, log = state
        pool, drawn, used = one_step(decoder, tables, pool, cursor + log.steps)
        draws = jax.tree.map(
            lambda all_, new: jax.lax.dynamic_update_index_in_dim(all_, new, log.steps, 0), log.draws, drawn
        )
        return pool, Log(log.steps + 1, log.lanes_used + used, draws)

    shapes = jax.eval_shape(one_step, decoder, tables, pool, cursor + jnp.int32(0))[1]
    draws = jax.tree.map(lambda x: jnp.zeros((log_steps, *x.shape), x.dtype), shapes)
    pool, log = jax.lax.while_loop(goes_on, body, (pool, Log(jnp.int32(0), jnp.int32(0), draws)))
    return pool.constrained(), log
