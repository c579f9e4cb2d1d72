"""The generation loop. It returns to the host only to hand over tokens, to take new images, or to grow."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from damro_jax.engine.device.pool import Pool, Rows
from damro_jax.engine.device.sampling import Draw, Sampler, Status, draw
from damro_jax.nn.attention import take_tokens
from damro_jax.nn.decoder import Decoder
from damro_jax.nn.sharding import DATA


class Ring(NamedTuple):
    """The static shape of a slot's cache."""

    start: int
    lanes: int
    steps: int

    @property
    def end(self) -> int:
        return self.start + self.lanes * self.steps


class Log(NamedTuple):
    steps: Int[Array, ""]
    lanes_used: Int[Array, ""]
    draws: Draw
    """[step, B, R]"""


class Lanes(NamedTuple):
    of_branch: Int[Array, "R 2"]
    leader: Int[Array, " S"]
    """For each lane, one of the branches that it reads for, counted over R x 2."""
    served: Bool[Array, " R"]
    used: Int[Array, ""]


def assign_lanes(rows: Rows, lanes: int) -> Lanes:
    """One lane for each distinct history and next token on an image, so that methods share work until they differ.

    Rows that find no lane wait a step; the first live row always finds one.
    """
    last, token, live = rows.last.ravel(), jnp.repeat(rows.token, 2), jnp.repeat(rows.live, 2)
    index = jnp.arange(len(last))
    twin = jnp.where((last[:, None] == last) & (token[:, None] == token) & live, index, len(last)).min(axis=1)
    leads = twin == index
    lane = jnp.take(jnp.cumsum(leads) - 1, twin, mode="clip")
    leader = jnp.where(leads & (lane == jnp.arange(lanes)[:, None]), index, 0).max(axis=1)
    of_branch = lane.reshape(-1, 2)
    served = rows.live & (of_branch < lanes).all(axis=1)
    return Lanes(jnp.clip(of_branch, 0, lanes - 1), leader, served, jnp.minimum(leads.sum(), lanes))


def watched_layer(decoder: Decoder, sampler: Sampler) -> int | None:
    return sampler.probe.layer % decoder.config.num_hidden_layers if sampler.probe else None


def step(decoder: Decoder, pool: Pool, cursor: Array, sampler: Sampler, ring: Ring) -> tuple[Pool, Draw, Array]:
    rows, images = pool.rows, len(pool.visible)
    lanes = jax.vmap(partial(assign_lanes, lanes=ring.lanes))(rows)
    write_at = ring.start + cursor % ring.steps * ring.lanes
    entry = write_at + lanes.of_branch
    served = lanes.served[..., None]
    extended = pool.visible | (jnp.arange(ring.end) == entry[..., None])
    output = decoder.step(
        take_tokens(rows.token, lanes.leader // 2),
        take_tokens(rows.position.reshape(images, -1), lanes.leader),
        pool.cache,
        write_at,
        take_tokens(extended.reshape(images, -1, ring.end), lanes.leader),
        watched_layer(decoder, sampler),
    )
    logits = decoder.head(output.states)
    drawn, _ = draw(sampler, logits, output.attention, pool.saliency, lanes.of_branch, rows.params, rows.drawn)
    rows = Rows(
        rows.params,
        live=jnp.where(lanes.served, drawn.status == Status.GOING, rows.live),
        token=jnp.where(lanes.served, drawn.token, rows.token),
        drawn=rows.drawn + lanes.served,
        position=rows.position + served,
        last=jnp.where(served, entry, rows.last),
    )
    pool = Pool(output.cache, jnp.where(served[..., None], extended, pool.visible), rows, pool.saliency)
    drawn = drawn._replace(status=jnp.where(lanes.served, drawn.status, Status.IDLE))
    return pool.constrained(), drawn, lanes.used.sum()


@partial(jax.jit, static_argnames=("sampler", "ring", "log_steps"), donate_argnames="pool")
@jax.named_scope("decode")
def advance(
    decoder: Decoder,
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
        free = (~pool.rows.live.any(axis=1)).reshape(shards, -1).sum(axis=1)
        return (log.steps < most_steps) & (free.min() < until_free)

    def body(state: tuple[Pool, Log]) -> tuple[Pool, Log]:
        pool, log = state
        pool, drawn, used = one_step(decoder, pool, cursor + log.steps)
        draws = jax.tree.map(
            lambda all_, new: jax.lax.dynamic_update_index_in_dim(all_, new, log.steps, 0), log.draws, drawn
        )
        return pool, Log(log.steps + 1, log.lanes_used + used, draws)

    shapes = jax.eval_shape(one_step, decoder, pool, cursor + jnp.int32(0))[1]
    draws = jax.tree.map(lambda x: jnp.zeros((log_steps, *x.shape), x.dtype), shapes)
    pool, log = jax.lax.while_loop(goes_on, body, (pool, Log(jnp.int32(0), jnp.int32(0), draws)))
    return pool.constrained(), log
