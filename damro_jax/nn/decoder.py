"""Every family's decoder. It takes embeddings, positions and masks, never pixels. Axis letters are in `layers.py`."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from damro_jax.nn.attention import Block, attend_shared, attend_tree, query_block, take_tokens, tree_blocks
from damro_jax.nn.config import DecoderConfig
from damro_jax.nn.hooks import Hooks
from damro_jax.nn.layers import ACTIVATIONS, Embedding, Linear, RMSNorm
from damro_jax.nn.sharding import constrain, mesh_in_force, paced, partition

# The gate and up projections are interleaved in up to this many pieces: the most devices that split an MLP.
MLP_UNITS = 8

Positions = Int[Array, "B T"] | Int[Array, "B T axes"]
"""With a last axis, each token has one position for each of the config's `rotary_axes`."""


class KeyValues(NamedTuple):
    keys: Float[Array, "B H N K"]
    values: Float[Array, "B H N K"]

    def constrained(self) -> "KeyValues":
        return KeyValues(*(constrain(x, "images", "heads") for x in self))


class Entries(NamedTuple):
    """Keys and values as they are computed. They are transposed only as they are copied into a cache."""

    keys: Float[Array, "B T H K"]
    values: Float[Array, "B T H K"]

    def constrained(self) -> "Entries":
        return Entries(*(constrain(x, "images", None, "heads") for x in self))

    def by_head(self) -> KeyValues:
        return KeyValues(*(x.swapaxes(1, 2) for x in self))


class Output(NamedTuple):
    states: dict[int, Float[Array, "B S D"]]
    """The input of each block that was asked for, and under the number of blocks, the last one's output."""
    cache: list[Any]
    """For each layer: a prefill's `Entries`, or a step's `KeyValues`."""
    attention: dict[int, Float[Array, "B S N"]]
    """Of each watched layer, averaged over heads."""


class Rotation(NamedTuple):
    cos: Float[Array, "B T half"]
    sin: Float[Array, "B T half"]

    def __call__(self, x: Float[Array, "B T H G K"]) -> Array:
        cos, sin = self.cos[:, :, None, None], self.sin[:, :, None, None]
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


@jax.jit(static_argnums=(1, 2, 3))
def rotation_at(positions: Positions, width: int, theta: float, axes: tuple[int, ...] | None = None) -> Rotation:
    frequencies = 1 / np.float32(theta) ** (np.arange(0, width, 2, dtype=np.float32) / width)
    by_frequency = positions[..., None] if positions.ndim == 2 else positions[..., np.array(axes)]
    angles = by_frequency.astype(jnp.float32) * frequencies
    return Rotation(jnp.cos(angles), jnp.sin(angles))


class DecoderLayer(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.config = config
        width, inner, heads = config.hidden_size, config.intermediate_size, config.kv_heads
        query, key = config.num_attention_heads * config.head_width, heads * config.head_width
        self.mlp_units = math.gcd(inner, MLP_UNITS)
        self.attention_norm = RMSNorm(width, config.rms_norm_eps)
        qkv_bias = config.attention_bias or config.qkv_bias
        self.qkv = Linear(width, query, key, key, bias=qkv_bias, axes=("heads", None), units=heads)
        self.query_norm = RMSNorm(config.head_width, config.rms_norm_eps) if config.qk_norm else None
        self.key_norm = RMSNorm(config.head_width, config.rms_norm_eps) if config.qk_norm else None
        self.out = Linear(query, width, bias=config.attention_bias, axes=(None, "heads"), units=heads)
        self.mlp_norm = RMSNorm(width, config.rms_norm_eps)
        self.gate_up = Linear(width, inner, inner, bias=config.mlp_bias, axes=("mlp", None), units=self.mlp_units)
        self.down = Linear(inner, width, bias=config.mlp_bias, axes=(None, "mlp"), units=self.mlp_units)

    def _project(self, qkv: Linear, x: Array, rotate: Rotation) -> tuple[Array, Entries]:
        heads = qkv(self.attention_norm(x)).reshape(*x.shape[:2], self.config.kv_heads, -1, self.config.head_width)
        both = heads[..., :-1, :]
        if self.query_norm and self.key_norm:
            is_query = np.arange(both.shape[-2])[:, None] < both.shape[-2] - 1
            both = jnp.where(is_query, self.query_norm(both), self.key_norm(both))
        rotated = rotate(both)
        return rotated[..., :-1, :], Entries(rotated[..., -1, :].astype(qkv.dtype), heads[..., -1, :].astype(qkv.dtype))

    def _finish(self, x: Array, attended: Array, hooks: Hooks | None) -> Array:
        edit = hooks.edit if hooks else lambda _, values: values
        x += edit("attention_output", self.out(attended.reshape(*x.shape[:2], -1)))
        gate, up = jnp.unstack(self.gate_up(self.mlp_norm(x)).reshape(*x.shape[:2], self.mlp_units, 2, -1), axis=3)
        x += edit("mlp_output", self.down((ACTIVATIONS[self.config.hidden_act](gate) * up).reshape(*x.shape[:2], -1)))
        return constrain(edit("block_output", x), "images")

    @jax.jit
    @jax.named_scope("prefill_layer")
    def prefill(
        self, x: Float[Array, "B T D"], rotate: Rotation, blocks: list[Block], hooks: Hooks | None = None
    ) -> tuple[Array, Entries]:
        queries, entries = self._project(self.qkv, x, rotate)
        return self._finish(x, attend_tree(queries, *entries, blocks, hooks), hooks), entries.constrained()

    @jax.jit
    @jax.named_scope("last_layer")
    def prefill_leaves(
        self,
        x: Float[Array, "B T D"],
        rotate: Rotation,
        leaves: Int[Array, "B S"],
        visible: Bool[Array, "B S T"],
        hooks: Hooks | None,
    ) -> tuple[Array, Entries, Array]:
        """Keys and values for every token; queries, attention and the MLP for the leaves alone."""

        def without_queries(rows: Array) -> Array:
            by_head = rows.reshape(self.config.kv_heads, -1, self.config.head_width, *rows.shape[1:])
            return by_head[:, -2:].reshape(-1, *rows.shape[1:])

        entries = self._project(jax.tree.map(without_queries, self.qkv), x, rotate)[1].constrained()
        x, rotate = jax.tree.map(lambda tokens: take_tokens(tokens, leaves), (x, rotate))
        hooks = hooks and hooks.restricted(leaves)
        attended, weights = attend_shared(self._project(self.qkv, x, rotate)[0], *entries.by_head(), visible, hooks)
        return self._finish(x, attended, hooks), entries, weights.mean(axis=(2, 3))

    @jax.jit
    @jax.named_scope("step_layer")
    def step(
        self,
        x: Float[Array, "B S D"],
        rotate: Rotation,
        cache: KeyValues,
        cursor: Array,
        visible: Bool[Array, "B S N"],
        hooks: Hooks | None,
    ) -> tuple[Array, KeyValues, Array]:
        queries, entries = self._project(self.qkv, x, rotate)
        # One write index for all images keeps this an update in place; a mapped one would be a scatter.
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=cursor, axis=2)
        cache = jax.tree.map(lambda old, new: write(old, new.astype(old.dtype)), cache, entries.by_head())
        attended, weights = attend_shared(queries, cache.keys, cache.values, visible, hooks)
        return self._finish(x, attended, hooks), cache.constrained(), weights.mean(axis=(2, 3))


class Head(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.unembedding = Linear(
            config.hidden_size, config.vocab_size, bias=False, axes=("vocabulary", None), units=config.vocab_size
        )

    def __call__(self, states: Float[Array, "B S D"]) -> Float[Array, "B S V"]:
        return self.logits(self.norm(states))

    @jax.named_scope("logits")
    def logits(self, states: Float[Array, "B S D"]) -> Float[Array, "B S V"]:
        """Without the final norm."""
        logits = self.unembedding(states, rounded=False)
        if mesh_in_force():
            # Or a split model would gather the whole matrix at every step, where gathering the logits is enough.
            split = partition(("images", *[None] * (logits.ndim - 2), "vocabulary"), logits.shape[-1])
            logits = jax.lax.with_sharding_constraint(logits, split)
        return constrain(logits, "images")


_take = jax.jit(take_tokens)


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.config = config
        self.embedding = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nnx.List([DecoderLayer(config) for _ in range(config.num_hidden_layers)])
        self.head = Head(config)

    def rotation(self, positions: Positions) -> Rotation:
        return rotation_at(positions, self.config.head_width, self.config.rope_theta, self.config.rotary_axes)

    def __call__(
        self, x: Float[Array, "B T D"], positions: Positions, hooks: Hooks | None = None
    ) -> Float[Array, "B T V"]:
        """The logits at every position of plain causal sequences, with no cache."""
        rotate, blocks = self.rotation(positions), tree_blocks(jnp.full(x.shape[:2], x.shape[1]), x.shape[1])
        for index, layer in enumerate(self.layers):
            x, _ = layer.prefill(x, rotate, blocks, hooks and hooks.at_layer(index))
        return self.head(x)

    def blocks(self, ends: Int[Array, "B T"], depth: int, hooks: Hooks | None) -> list[Block]:
        """A tree's queries, in blocks of the size that suits the attention kernel."""
        group, dtype = self.config.num_attention_heads // self.config.kv_heads, self.head.unembedding.dtype
        size = query_block(dtype, group, self.config.head_width, hooks)
        # Where one block holds the whole tree, its depth is no reason to compile again.
        return tree_blocks(ends, depth if size < ends.shape[1] else 0, size)

    def prefill(
        self,
        x: Float[Array, "B T D"],
        positions: Positions,
        blocks: list[Block],
        leaves: Int[Array, "B S"],
        visible: Bool[Array, "B S T"],
        *,
        hooks: Hooks | None = None,
        depths: Collection[int] = (),
        watched: Collection[int] = (),
    ) -> Output:
        """Read a tree of prompts, and return the states at its leaves. Each layer is a call of one compiled program."""
        rotate, output, last = self.rotation(positions), Output({}, [], {}), len(self.layers) - 1
        for index, layer in enumerate(self.layers):
            x, own_hooks = paced(x), hooks and hooks.at_layer(index)
            if index in depths:
                output.states[index] = _take(x, leaves)
            if index == last or index in watched:
                at_leaves, entries, weights = layer.prefill_leaves(x, rotate, leaves, visible, own_hooks)
                output.attention.update({index: weights} if index in watched else {})
            x, entries = (at_leaves, entries) if index == last else layer.prefill(x, rotate, blocks, own_hooks)
            output.cache.append(entries)
        output.states[last + 1] = x
        return output

    def step(
        self,
        tokens: Int[Array, "B S"],
        positions: Int[Array, "B S"],
        cache: list[KeyValues],
        cursor: Array,
        visible: Bool[Array, "B S N"],
        *,
        hooks: Hooks | None = None,
        depths: Collection[int] = (),
        watched: Collection[int] = (),
    ) -> Output:
        """Read one more token on each branch, writing their keys and values side by side from `cursor` on."""
        x, rotate, output = self.embedding(tokens), self.rotation(positions), Output({}, [], {})
        for index, (layer, entries) in enumerate(zip(self.layers, cache, strict=True)):
            if index in depths:
                output.states[index] = x
            x, entries, weights = layer.step(x, rotate, entries, cursor, visible, hooks and hooks.at_layer(index))
            output.cache.append(entries)
            if index in watched:
                output.attention[index] = weights
        output.states[len(self.layers)] = x
        return output
