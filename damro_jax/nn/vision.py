"""The vision transformer behind CLIP, SigLIP and EVA, and the rules that rank its patches."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from damro_jax.nn.attention import attend, softmax_scores
from damro_jax.nn.config import VisionConfig
from damro_jax.nn.layers import LayerNorm, Linear, Mlp, declare
from damro_jax.nn.matmul import dot, project
from damro_jax.nn.sharding import constrain, paced

# From a layer's queries and keys, [B, T, H, K], to a score per patch whose softmax is the attention map.
Ranking = Callable[[Array, Array], Array]


def class_affinity(queries: Array, keys: Array) -> Array:
    """The class token's query against each patch's key over the whole width, with no split into heads."""
    queries, keys = (x.reshape(*x.shape[:2], -1) for x in (queries, keys))
    return dot(queries[:, 0], keys[:, 1:], batch=1) * keys.shape[2] ** -0.5


def class_attention(queries: Array, keys: Array) -> Array:
    weights = softmax_scores(queries[:, 0, :, None], keys.swapaxes(1, 2))
    return jnp.log(weights[:, :, 0, 1:].mean(axis=1))


def attention_received(queries: Array, keys: Array) -> Array:
    by_head = (jnp.moveaxis(queries, 2, 0), jnp.moveaxis(keys, 2, 0))
    return jnp.log(jax.lax.map(lambda head: softmax_scores(*head).mean(axis=1), by_head).mean(axis=0))


class PatchEmbedding(nnx.Module):
    def __init__(self, config: VisionConfig) -> None:
        width, patch = config.hidden_size, config.patch_size
        self.weight = declare(width, 3, patch, patch)
        self.bias = declare(width) if config.patch_bias else None
        self.class_token = declare(width) if config.class_token else None
        self.positions = declare(config.grid**2 + config.class_token, width)
        self.norm = LayerNorm(width, config.layer_norm_eps) if config.input_norm else None

    @jax.jit
    def __call__(self, pixels: Float[Array, "B height width 3"]) -> Float[Array, "B T D"]:
        weight = self.weight.get_value()
        images, patch = len(pixels), weight.shape[-1]
        grid = pixels.shape[1] // patch
        patches = pixels[:, : grid * patch, : grid * patch].reshape(images, grid, patch, grid, patch, 3)
        patches = patches.transpose(0, 1, 3, 5, 2, 4).reshape(images, grid * grid, -1)
        x = project(patches.astype(weight.dtype), weight.reshape(len(weight), -1))
        if self.bias is not None:
            x += self.bias.get_value()
        if self.class_token is not None:
            x = jnp.concatenate([jnp.broadcast_to(self.class_token.get_value(), x[:, :1].shape), x], axis=1)
        x += self.positions.get_value()
        return constrain(x if self.norm is None else self.norm(x), "images")


class VisionLayer(nnx.Module):
    def __init__(self, config: VisionConfig) -> None:
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.attention_norm = LayerNorm(width, config.layer_norm_eps)
        self.qkv = Linear(width, width, width, width, axes=("heads", None), units=self.heads)
        self.out = Linear(width, width, axes=(None, "heads"), units=self.heads)
        self.mlp_norm = LayerNorm(width, config.layer_norm_eps)
        self.mlp = Mlp(width, config.intermediate_size, width, config.hidden_act)

    @partial(jax.jit, static_argnames="ranking")
    @jax.named_scope("vision_layer")
    def __call__(self, x: Float[Array, "B T D"], ranking: Ranking | None = None) -> tuple[Array, Array | None]:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], self.heads, 3, -1)
        queries, keys, values = jnp.unstack(qkv, axis=3)
        attended = attend(queries[:, :, :, None], keys.astype(self.qkv.dtype), values.astype(self.qkv.dtype))
        x += self.out(attended.reshape(x.shape))
        x += self.mlp(self.mlp_norm(x))
        return constrain(x, "images"), None if ranking is None else ranking(queries, keys)


class VisionTransformer(nnx.Module):
    """Holds the first `depth` layers. Each is a call of one compiled program, so depth costs no compile time."""

    def __init__(self, config: VisionConfig, depth: int, ranked_layer: int, ranking: Ranking) -> None:
        self.embedding = PatchEmbedding(config)
        self.layers = nnx.List([VisionLayer(config) for _ in range(depth)])
        self.norm = LayerNorm(config.hidden_size, config.layer_norm_eps) if config.output_norm else None
        self.ranked_layer, self.ranking = ranked_layer % depth, ranking

    def __call__(self, pixels: Float[Array, "B height width 3"], rank: bool = True) -> tuple[Array, Array | None]:
        """The final states and, with `rank`, a score for each patch."""
        x, saliency = self.embedding(pixels), None
        for index, layer in enumerate(self.layers):
            if rank and index == self.ranked_layer:
                x, saliency = layer(x, self.ranking)
            else:
                x, _ = layer(paced(x))
        return (x if self.norm is None else _normalise(self.norm, x)), saliency


_normalise = jax.jit(LayerNorm.__call__)
