"""Attention: a few queries against a shared cache, and many queries at once. Axis letters are in `layers.py`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from damro_jax.models import matmul
from damro_jax.models.matmul import dot, dot_streaming
from damro_jax.models.sharding import mesh_in_force, partition

# Finite, so that a padding query that sees nothing gives no NaN.
HIDDEN = -1e30
QUERY_BLOCK = 256
# Below this many scores per head, a loop over heads costs more than it saves.
SMALL_HEAD = 128 * 128


def softmax_scores(
    query: Float[Array, "*H G K"], keys: Float[Array, "*H N K"], visible: Array | None = None, product: Any = dot
) -> Float[Array, "*H G N"]:
    scores = product(query.astype(keys.dtype), keys, batch=keys.ndim - 2) * query.shape[-1] ** -0.5
    return jax.nn.softmax(scores if visible is None else jnp.where(visible, scores, HIDDEN))


def _attend(query: Array, keys: Array, values: Array, visible: Array | None, product: Any = dot) -> tuple[Array, Array]:
    weights = softmax_scores(query, keys, visible, product)
    return dot(weights.astype(values.dtype), values, (-1, -2), batch=values.ndim - 2), weights


def attend_shared(
    queries: Float[Array, "B S H G K"],
    keys: Float[Array, "B H N K"],
    values: Float[Array, "B H N K"],
    visible: Bool[Array, "B S N"] | None,
) -> tuple[Float[Array, "B S H G K"], Float[Array, "B S H G N"]]:
    """A branch is a query and a mask. The cache is left unmapped, so all of an image's branches read it once."""
    images, branches, heads, group, width = queries.shape
    on_cpu = matmul.platform() == "cpu"
    if on_cpu and branches * group == 1:
        # With a single query XLA would widen the whole cache, or copy it to repeat the write that came before.
        keys, values = lax.optimization_barrier((keys, values))
        attended, weights = attend_shared(jnp.repeat(queries, 2, axis=3), keys, values, visible)
        return attended[:, :, :, :1], weights[:, :, :, :1]
    one_head = partial(_attend, product=dot_streaming if on_cpu and keys.dtype == jnp.float32 else dot)
    over_branches = jax.vmap(one_head, in_axes=(0, None, None, 0))
    over_heads = jax.vmap(over_branches, in_axes=(0, 0, 0, None))
    # A head's queries form one axis; with two, XLA transposes the cache to suit them.
    flat = queries.swapaxes(1, 2).reshape(images, heads, branches * group, width)
    masks = None if visible is None else jnp.repeat(visible, group, axis=1)
    attended, weights = (
        x.reshape(images, heads, branches, group, -1).swapaxes(1, 2)
        for x in jax.vmap(over_heads)(flat, keys, values, masks)
    )
    return attended, weights


def cudnn_is_usable() -> bool:
    """Its attention needs an NVIDIA GPU from Ampere on."""
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version.lower() and float(device.compute_capability) >= 8


def _with_cudnn(queries: Array, keys: Array, values: Array, visible: Array | None) -> Array:
    flat = queries.reshape(*queries.shape[:2], -1, queries.shape[-1]).astype(keys.dtype)
    mask = None if visible is None else visible[:, None]
    attended = jax.nn.dot_product_attention(flat, keys, values, mask=mask, implementation="cudnn")
    return attended.reshape(queries.shape).astype(jnp.float32)


def _head_by_head(queries: Array, keys: Array, values: Array, visible: Array | None) -> Array:
    """One head's scores stay in the CPU's cache; all heads' together do not."""
    images, tokens, heads, group, width = queries.shape
    queries = queries.transpose(0, 2, 3, 1, 4).reshape(-1, tokens, width)
    keys, values = (x.swapaxes(1, 2).reshape(images * heads, -1, width) for x in (keys, values))

    def one_head(index: Array) -> Array:
        mask = None if visible is None else visible[index // (heads * group)]
        return _attend(queries[index], keys[index // group], values[index // group], mask)[0]

    attended = lax.map(one_head, jnp.arange(len(queries), dtype=jnp.uint32))
    return attended.reshape(images, heads, group, tokens, width).transpose(0, 3, 1, 2, 4)


def _all_heads(queries: Array, keys: Array, values: Array, visible: Array | None) -> Array:
    return attend_shared(queries, keys.swapaxes(1, 2), values.swapaxes(1, 2), visible)[0]


def attend(
    queries: Float[Array, "B T H G K"],
    keys: Float[Array, "B N H K"],
    values: Float[Array, "B N H K"],
    visible: Bool[Array, "B T N"] | None = None,
) -> Float[Array, "B T H G K"]:
    width = keys.shape[-1]
    if keys.dtype != jnp.float32 and width % 8 == 0 and width <= 128 and cudnn_is_usable():
        kernel = _with_cudnn
    elif matmul.platform() == "cpu" and queries.shape[1] * keys.shape[1] > SMALL_HEAD:
        kernel = _head_by_head
    else:
        return _all_heads(queries, keys, values, visible)
    if mesh_in_force():
        # Also keeps cuDNN's partitioning callback, whose address changes, out of the compile cache's key.
        heads = partition(("images", None, "heads"), keys.shape[2])
        specs = (heads, heads, heads, None if visible is None else partition(("images",)))
        kernel = jax.shard_map(kernel, in_specs=specs, out_specs=heads, check_vma=False)
    return kernel(queries, keys, values, visible)


def sees(ends: Int[Array, "B T"], queries: Int[Array, "B S"], keys: Int[Array, "B N"]) -> Bool[Array, "B S N"]:
    """In a tree laid out depth first, token j is token i or one of its ancestors if j <= i < ends[j]."""
    key_ends = jnp.take_along_axis(ends, keys, axis=1, mode="fill", fill_value=0)
    return (keys[:, None, :] <= queries[:, :, None]) & (queries[:, :, None] < key_ends[:, None, :])


class Block(NamedTuple):
    """Consecutive queries, and the keys that any of them sees: `keys` indexes them, or is None for all so far."""

    keys: Int[Array, "B N"] | None
    visible: Bool[Array, "B S N"]


@partial(jax.jit, static_argnames="depth")
def tree_blocks(ends: Int[Array, "B T"], depth: int) -> list[Block]:
    """Before a block, its tokens see only ancestors of its first one: at most `depth`, however wide the tree."""
    images, tokens = ends.shape
    index = jnp.broadcast_to(jnp.arange(tokens), (images, tokens))
    blocks = []
    for start in range(0, tokens, QUERY_BLOCK):
        queries = index[:, start : start + QUERY_BLOCK]
        if start <= depth:
            blocks.append(Block(None, sees(ends, queries, index[:, : start + QUERY_BLOCK])))
        else:
            ancestors = jnp.sort(jnp.where(ends[:, :start] > start, index[:, :start], tokens))[:, :depth]
            keys = jnp.concatenate([ancestors, queries], axis=1)
            blocks.append(Block(keys, sees(ends, queries, keys)))
    return blocks


def take_tokens(x: Array, index: Int[Array, "B S"]) -> Array:
    return jax.vmap(partial(jnp.take, axis=0, mode="clip"))(x, index)


def attend_tree(queries: Array, keys: Array, values: Array, blocks: list[Block]) -> Array:
    attended = []
    for number, (index, visible) in enumerate(blocks):
        seen = (x[:, : visible.shape[2]] if index is None else take_tokens(x, index) for x in (keys, values))
        start = number * QUERY_BLOCK
        attended.append(attend(queries[:, start : start + QUERY_BLOCK], next(seen), next(seen), visible))
    return jnp.concatenate(attended, axis=1)
