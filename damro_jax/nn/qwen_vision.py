"""Qwen-VL's vision tower, which takes pictures at their own resolution. C counts cells, and P their patches."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from damro_jax.nn.attention import attend, softmax_scores, take_tokens
from damro_jax.nn.cells import Arrangement, Cells
from damro_jax.nn.config import TowerConfig, supported
from damro_jax.nn.decoder import MLP_UNITS, Rotation, rotation_at
from damro_jax.nn.layers import ACTIVATIONS, Embedding, LayerNorm, Linear, Mlp, RMSNorm, declare
from damro_jax.nn.matmul import project
from damro_jax.nn.sharding import constrain, constrain_images, paced
from damro_jax.support.errors import DamroError
from damro_jax.support.files import Json

EPSILON, ROPE_THETA = 1e-6, 10000.0
# The most attention scores of one head at a time. A larger picture takes its queries in blocks.
MOST_SCORES = 2**23


@dataclass(frozen=True)
class QwenVisionConfig(TowerConfig):
    """Qwen2.5-VL's: windows in most blocks, RMSNorm and a gated MLP."""

    only: ClassVar = {"in_channels": [3], "in_chans": [3]}
    norm: ClassVar[type[RMSNorm]] = RMSNorm
    gated: ClassVar[bool] = True
    patch_bias: ClassVar[bool] = False

    depth: int = 32
    hidden_size: int = 3584
    intermediate_size: int = 3420
    num_heads: int = 16
    out_hidden_size: int = 3584
    hidden_act: str = "silu"
    patch_size: int = 14
    spatial_merge_size: int = 2
    temporal_patch_size: int = 2
    window_size: int | None = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    num_position_embeddings: int | None = None
    deepstack_visual_indexes: tuple[int, ...] = ()

    @classmethod
    def read(cls, config: Json) -> Self:
        read = super().read(config)
        rope = config[cls.section].get("rope_parameters") or {}
        supported(f"{cls.section}.rope_theta", rope.get("rope_theta", ROPE_THETA), [ROPE_THETA])
        if not read.full_blocks:
            raise DamroError(f"{cls.section}.fullatt_block_indexes names no block, so none can rank the image tokens")
        return read

    @property
    def cell_side(self) -> int:
        """In pixels."""
        return self.patch_size * self.spatial_merge_size

    @property
    def window_side(self) -> int | None:
        """In cells."""
        return self.window_size // self.cell_side if self.window_size else None

    @property
    def full_blocks(self) -> list[int]:
        """Those that attend over the whole picture."""
        return [block for block in range(self.depth) if not self.window_size or block in self.fullatt_block_indexes]

    def working_bytes(self, tokens: int) -> int:
        patches = tokens * self.spatial_merge_size**2
        layer = 16 * patches * (self.hidden_size + self.intermediate_size)
        features = 16 * tokens * self.out_hidden_size * (1 + len(self.deepstack_visual_indexes))
        return layer + 8 * self.num_heads * min(patches**2, MOST_SCORES) + features


@dataclass(frozen=True)
class Qwen3VisionConfig(QwenVisionConfig):
    """No windows, learned positions, LayerNorm, a plain MLP, and DeepStack."""

    norm, gated, patch_bias = LayerNorm, False, True

    depth: int = 27
    hidden_size: int = 1152
    intermediate_size: int = 4304
    hidden_act: str = "gelu_pytorch_tanh"
    patch_size: int = 16
    window_size: int | None = None
    num_position_embeddings: int | None = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


def _by_query_block(function: Callable[[Array, Array], Array], queries: Array, present: Array) -> Array:
    """`function(queries, present)` on as few blocks of the queries as `MOST_SCORES` allows, stacked."""
    images, patches = present.shape
    blocks = next(n for n in range(1, patches + 1) if patches % n == 0 and patches * (patches // n) <= MOST_SCORES)
    if blocks == 1:
        return function(queries, present)[None]
    stacked = [x.reshape(images, blocks, -1, *x.shape[2:]).swapaxes(0, 1) for x in (queries, present)]
    return jax.lax.map(lambda block: function(*block), stacked)


def _attend_everywhere(queries: Array, keys: Array, values: Array, present: Bool[Array, "B P"]) -> Array:
    def one_block(queries: Array, _: Array) -> Array:
        return attend(queries, keys, values, jnp.broadcast_to(present[:, None], (*queries.shape[:2], keys.shape[1])))

    return _by_query_block(one_block, queries, present).swapaxes(0, 1)


def _attend_in_windows(queries: Array, keys: Array, values: Array, window: Int[Array, "B P"], size: int) -> Array:
    queries, keys, values, window = (x.reshape(-1, size, *x.shape[2:]) for x in (queries, keys, values, window))
    return attend(queries, keys, values, window[:, :, None] == window[:, None])


def _attention_received(queries: Array, keys: Array, present: Bool[Array, "B P"]) -> Float[Array, "B P"]:
    """The mean over heads, and over the queries that are not padding."""

    def one_block(queries: Array, asking: Array) -> Array:
        def one_head(head: tuple[Array, Array]) -> Array:
            return (softmax_scores(*head, present[:, None]) * asking[..., None]).sum(axis=1)

        return jax.lax.map(one_head, (jnp.moveaxis(queries, 2, 0), jnp.moveaxis(keys, 2, 0))).mean(axis=0)

    return _by_query_block(one_block, queries, present).sum(axis=0) / jnp.maximum(present.sum(axis=1, keepdims=True), 1)


class CellEmbedding(nnx.Module):
    def __init__(self, config: QwenVisionConfig) -> None:
        width, patch, learned = config.hidden_size, config.patch_size, config.num_position_embeddings
        self.weight = declare(width, 3, config.temporal_patch_size, patch, patch)
        self.bias = declare(width) if config.patch_bias else None
        self.positions = Embedding(learned, width) if learned else None
        self.head_width = width // config.num_heads

    def _learned_positions(self, table: Embedding, where: Int[Array, "B P 2"], sides: Int[Array, "B 2"]) -> Array:
        """The square table, resized bilinearly to the picture with their corners aligned."""
        side = math.isqrt(len(table.weight.get_value()))
        source = where.astype(jnp.float32) * (side - 1) / jnp.maximum(sides[:, None] - 1, 1)
        below = jnp.floor(source)
        total: Any = 0
        for corner in np.ndindex(2, 2):
            tap = below + np.array(corner)
            row, column = jnp.unstack(jnp.minimum(tap, side - 1).astype(jnp.int32), axis=-1)
            total += table(row * side + column) * (1 - jnp.abs(source - tap)).prod(axis=-1, keepdims=True)
        return total

    @jax.jit
    def __call__(self, cells: Float[Array, "B C side side 3"], arranged: Arrangement) -> tuple[Array, Rotation, Array]:
        """Each patch's embedding, its rotation by its row and column, and its window."""
        weight = self.weight.get_value()
        images, (frames, patch) = len(cells), weight.shape[2:4]
        merge = cells.shape[2] // patch
        patches = take_tokens(cells, arranged.cell).reshape(images, -1, merge, patch, merge, patch, 3)
        patches = patches.transpose(0, 1, 2, 4, 6, 3, 5).reshape(images, -1, 3, 1, patch * patch)
        # The weights are for video, and a picture is two equal frames.
        patches = jnp.repeat(patches.astype(weight.dtype), frames, axis=3).reshape(*patches.shape[:2], -1)
        x = project(patches, weight.reshape(len(weight), -1))

        corners = merge * jnp.stack(jnp.divmod(arranged.cell, jnp.maximum(arranged.grid[:, 1:], 1)), axis=-1)
        where = (corners[:, :, None] + np.array(list(np.ndindex(merge, merge)))).reshape(images, -1, 2)
        if self.bias is not None:
            x += self.bias.get_value()
        if self.positions is not None:
            x += self._learned_positions(self.positions, where, merge * arranged.grid)
        by_axis = rotation_at(where.reshape(images, -1), self.head_width // 2, ROPE_THETA)
        rotate = Rotation(*(each.reshape(*x.shape[:2], -1) for each in by_axis))
        return constrain_images((x, rotate, jnp.repeat(arranged.window, merge * merge, axis=1)))


class GatedMlp(nnx.Module):
    def __init__(self, width: int, hidden: int, activation: str) -> None:
        self.units, self.activation = math.gcd(hidden, MLP_UNITS), activation
        self.gate_up = Linear(width, hidden, hidden, axes=("mlp", None), units=self.units)
        self.down = Linear(hidden, width, axes=(None, "mlp"), units=self.units)

    def __call__(self, x: Float[Array, "B T D"]) -> Array:
        gate, up = jnp.unstack(self.gate_up(x).reshape(*x.shape[:2], self.units, 2, -1), axis=3)
        return self.down((ACTIVATIONS[self.activation](gate) * up).reshape(*x.shape[:2], -1))


class QwenVisionLayer(nnx.Module):
    def __init__(self, config: QwenVisionConfig) -> None:
        width, inner, self.heads = config.hidden_size, config.intermediate_size, config.num_heads
        self.attention_norm, self.mlp_norm = config.norm(width, EPSILON), config.norm(width, EPSILON)
        self.qkv = Linear(width, width, width, width, axes=("heads", None), units=self.heads)
        self.out = Linear(width, width, axes=(None, "heads"), units=self.heads)
        self.mlp = (
            GatedMlp(width, inner, config.hidden_act) if config.gated else Mlp(width, inner, width, config.hidden_act)
        )

    @partial(jax.jit, static_argnames=("window_patches", "rank"))
    @jax.named_scope("vision_layer")
    def __call__(
        self,
        x: Float[Array, "B P D"],
        rotate: Rotation,
        window: Int[Array, "B P"],
        window_patches: int | None = None,
        rank: bool = False,
    ) -> tuple[Array, Array | None]:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], self.heads, 3, -1)
        queries, keys = jnp.unstack(rotate(qkv[:, :, :, :2]), axis=3)
        heads = queries[:, :, :, None], keys.astype(self.qkv.dtype), qkv[:, :, :, 2].astype(self.qkv.dtype)
        if window_patches:
            attended = _attend_in_windows(*heads, window, window_patches)
        else:
            attended = _attend_everywhere(*heads, window > 0)
        x += self.out(attended.reshape(x.shape))
        x += self.mlp(self.mlp_norm(x))
        return constrain(x, "images"), _attention_received(queries, keys, window > 0) if rank else None


class Merger(nnx.Module):
    """Joins each cell's patches into one token. DeepStack's mergers normalise after joining, and the last before."""

    def __init__(self, config: QwenVisionConfig, norm_after_joining: bool) -> None:
        joined = config.hidden_size * config.spatial_merge_size**2
        self.norm = config.norm(joined if norm_after_joining else config.hidden_size, EPSILON)
        self.mlp = Mlp(joined, joined, config.out_hidden_size, "gelu")

    @jax.jit
    def __call__(self, x: Float[Array, "B P D"], place: Int[Array, "B C"]) -> Float[Array, "B C F"]:
        normed = self.norm(x.reshape(len(x), -1, len(self.norm.weight.get_value())))
        return constrain(take_tokens(self.mlp(normed.reshape(*place.shape, -1)), place), "images")


@jax.jit
def _by_cell(received: Float[Array, "B P"], arranged: Arrangement) -> Float[Array, "B C"]:
    summed = take_tokens(received.reshape(*arranged.place.shape, -1).sum(axis=-1), arranged.place)
    return constrain(jnp.where(arranged.present, jnp.log(summed), -jnp.inf), "images")


class TowerOutput(NamedTuple):
    states: Float[Array, "B P D"]
    """The last block's, in the arranged order."""
    features: list[Float[Array, "B C F"]]
    """Row by row: the tokens, and then DeepStack's additions to them."""
    saliency: Float[Array, "B C"] | None
    """The log of the attention that each cell receives in the last full-attention block; -inf for padding."""


class QwenVisionTransformer(nnx.Module):
    def __init__(self, config: QwenVisionConfig) -> None:
        self.embedding = CellEmbedding(config)
        self.layers = nnx.List([QwenVisionLayer(config) for _ in range(config.depth)])
        self.merger = Merger(config, norm_after_joining=False)
        self.deepstack = nnx.List([Merger(config, norm_after_joining=True) for _ in config.deepstack_visual_indexes])
        self.deepstack_blocks, self.full_blocks = tuple(config.deepstack_visual_indexes), tuple(config.full_blocks)
        self.window_patches = ((config.window_side or 0) * config.spatial_merge_size) ** 2

    def __call__(self, cells: Cells, rank: bool = True) -> TowerOutput:
        x, rotate, window = self.embedding(*cells)
        arranged, deep, saliency = cells.arrangement, [], None
        for index, layer in enumerate(self.layers):
            window_patches = None if index in self.full_blocks else self.window_patches
            x, received = layer(paced(x), rotate, window, window_patches, rank and index == self.full_blocks[-1])
            if received is not None:
                saliency = _by_cell(received, arranged)
            if index in self.deepstack_blocks:
                deep.append(self.deepstack[self.deepstack_blocks.index(index)](x, arranged.place))
        return TowerOutput(x, [self.merger(x, arranged.place), *deep], saliency)
