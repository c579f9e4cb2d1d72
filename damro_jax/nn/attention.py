"""Attention: a few queries against a shared cache, and many queries at once. Axis letters are in `layers.py`."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from damro_jax.nn import matmul
from damro_jax.nn.hooks import Hooks
from damro_jax.nn.matmul import dot, dot_streaming
from damro_jax.nn.sharding import mesh_in_force, partition
from damro_jax.support.progress import remark

# Finite, so that a padding query that sees nothing gives no NaN.
HIDDEN = -1e30
QUERY_BLOCK = 256
# A fused kernel holds no scores, and cutting a tree into blocks would move more bytes than it saves in products.
FUSED_QUERY_BLOCK = 1536
# Below this many scores per head, a loop over heads costs more than it saves.
SMALL_HEAD = 128 * 128
# With more for each head, transposing the scores costs a CPU more than repacking the keys.
FEW_QUERIES = 32
# Two right kernels differ by a rounding or two of their 16-bit type; a wrong mask or scale, by most of the result.
CUDNN_ROUNDINGS = 4


def softmax_scores(
    query: Float[Array, "*H G K"], keys: Float[Array, "*H N K"], visible: Array | None = None
) -> Float[Array, "*H G N"]:
    scores = dot(query.astype(keys.dtype), keys, batch=keys.ndim - 2) * query.shape[-1] ** -0.5
    return jax.nn.softmax(scores if visible is None else jnp.where(visible, scores, HIDDEN))


def attend_shared(
    queries: Float[Array, "B S H G K"],
    keys: Float[Array, "B H N K"],
    values: Float[Array, "B H N K"],
    visible: Bool[Array, "B S N"] | None,
    hooks: Hooks | None = None,
) -> tuple[Float[Array, "B S H G K"], Float[Array, "B S H G N"]]:
    """Each query has its own mask over one cache, so all of an image's branches read that cache once."""
    images, branches, heads, group, width = queries.shape
    on_cpu = matmul.platform() == "cpu"
    copies = 1
    if on_cpu and branches * group == 1:
        # With a single query XLA would widen the whole cache, or copy it to repeat the write that came before.
        (keys, values), copies = lax.optimization_barrier((keys, values)), 2

    # A head's queries form one axis; with two, XLA transposes the cache to suit them.
    def by_head(x: Array) -> Array:
        return jnp.repeat(x, copies, axis=3).swapaxes(1, 2).reshape(images, heads, branches * group * copies, -1)

    def by_query(x: Array) -> Array:
        return x.reshape(images, heads, branches, group * copies, -1).swapaxes(1, 2)[:, :, :, :group]

    streams = on_cpu and keys.dtype == jnp.float32 and branches * group <= FEW_QUERIES
    product = dot_streaming if streams else dot
    scores = product(by_head(queries).astype(keys.dtype), keys, batch=2) * width**-0.5
    if hooks and visible is not None and hooks.has("attention_scores"):
        shown = jnp.where(visible[:, :, None], by_query(scores).reshape(images, branches, heads * group, -1), HIDDEN)
        scores = by_head(hooks.edit("attention_scores", shown, visible).reshape(images, branches, heads, group, -1))
    if visible is not None:
        scores = jnp.where(jnp.repeat(visible, group * copies, axis=1)[:, None], scores, HIDDEN)
    weights = jax.nn.softmax(scores)
    return by_query(dot(weights.astype(values.dtype), values, (-1, -2), batch=2)), by_query(weights)


def _has_cudnn() -> bool:
    """Its attention needs an NVIDIA GPU from Ampere on."""
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version.lower() and float(device.compute_capability) >= 8


def _cudnn_error(dtype: Any, group: int, width: int, masked: bool) -> float:
    """Against XLA's attention, relative to its size, at the lengths of a block of a tree or of an odd-sized picture."""
    queries, keys = (QUERY_BLOCK // 8, 3 * QUERY_BLOCK) if masked else (QUERY_BLOCK + 1,) * 2
    random = np.random.default_rng(0)
    shapes = (2, queries, 2, group, width), (2, keys, 2, width), (2, keys, 2, width)
    arrays = [random.standard_normal(shape).astype(dtype) for shape in shapes]
    visible = random.random((2, queries, keys)) < 0.1 if masked else None
    if visible is not None:
        visible[:, -1] = False  # A padding query: it may give anything that is finite.
    found, expected = (np.asarray(jax.jit(each)(*arrays, visible)) for each in (_with_cudnn, _all_heads))
    error = np.linalg.norm((found - expected)[:, :-1]) / np.linalg.norm(expected[:, :-1])
    return float(error) if np.isfinite(found).all() else np.inf


@cache
def cudnn_is_usable(dtype: Any, group: int, width: int, masked: bool) -> bool:
    """Each kind of call is tried once on the device, since drivers and cuDNN's versions differ in what they take."""
    if dtype == jnp.float32 or width % 8 or width > 128 or not _has_cudnn():
        return False
    try:
        # In a thread, which is outside the trace and the mesh that this is called under.
        with ThreadPoolExecutor(1) as outside:
            error = outside.submit(_cudnn_error, dtype, group, width, masked).result()
        if error <= CUDNN_ROUNDINGS * float(jnp.finfo(dtype).eps):
            return True
        problem = f"differs from XLA's by {error:.1%}"
    except Exception as failure:  # Whatever it is, XLA's attention still works.
        problem = f"fails ({(str(failure).strip() or type(failure).__name__).splitlines()[0][:200]})"
    remark(f"cuDNN's attention {problem}, so XLA's is used")
    return False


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
        weights = softmax_scores(queries[index], keys[index // group], mask)
        return dot(weights.astype(values.dtype), values[index // group], (-1, -2))

    attended = lax.map(one_head, jnp.arange(len(queries), dtype=jnp.uint32))
    return attended.reshape(images, heads, group, tokens, width).transpose(0, 3, 1, 2, 4)


def _all_heads(queries: Array, keys: Array, values: Array, visible: Array | None, hooks: Hooks | None = None) -> Array:
    return attend_shared(queries, keys.swapaxes(1, 2), values.swapaxes(1, 2), visible, hooks)[0]


def attend(
    queries: Float[Array, "B T H G K"],
    keys: Float[Array, "B N H K"],
    values: Float[Array, "B N H K"],
    visible: Bool[Array, "B T N"] | None = None,
) -> Float[Array, "B T H G K"]:
    if cudnn_is_usable(keys.dtype, *queries.shape[-2:], visible is not None):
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


def query_block(dtype: Any, group: int, width: int, hooks: Hooks | None) -> int:
    edits_scores = hooks and hooks.has("attention_scores")
    return FUSED_QUERY_BLOCK if not edits_scores and cudnn_is_usable(dtype, group, width, True) else QUERY_BLOCK


@partial(jax.jit, static_argnames=("depth", "size"))
def tree_blocks(ends: Int[Array, "B T"], depth: int, size: int = QUERY_BLOCK) -> list[Block]:
    """Before a block, its tokens see only ancestors of its first one: at most `depth`, however wide the tree."""
    images, tokens = ends.shape
    index = jnp.broadcast_to(jnp.arange(tokens), (images, tokens))
    blocks = []
    for start in range(0, tokens, size):
        queries = index[:, start : start + size]
        if start <= depth:
            blocks.append(Block(None, sees(ends, queries, index[:, : start + size])))
        else:
            ancestors = jnp.sort(jnp.where(ends[:, :start] > start, index[:, :start], tokens))[:, :depth]
            keys = jnp.concatenate([ancestors, queries], axis=1)
            blocks.append(Block(keys, sees(ends, queries, keys)))
    return blocks


def take_tokens(x: Array, index: Int[Array, "B S"]) -> Array:
    return jax.vmap(partial(jnp.take, axis=0, mode="clip"))(x, index)


def attend_tree(queries: Array, keys: Array, values: Array, blocks: list[Block], hooks: Hooks | None = None) -> Array:
    tokens, attended = jnp.broadcast_to(jnp.arange(keys.shape[1]), keys.shape[:2]), []
    size = blocks[0].visible.shape[1]
    for number, (index, visible) in enumerate(blocks):
        block = slice(number * size, (number + 1) * size)
        seen = [x[:, : visible.shape[2]] if index is None else take_tokens(x, index) for x in (keys, values, tokens)]
        if hooks and hooks.has("attention_scores"):
            # Fused kernels never hold the scores.
            own = hooks.restricted(tokens[:, block], seen[2])
            attended.append(_all_heads(queries[:, block], seen[0], seen[1], visible, own))
        else:
            attended.append(attend(queries[:, block], seen[0], seen[1], visible))
    return jnp.concatenate(attended, axis=1)
