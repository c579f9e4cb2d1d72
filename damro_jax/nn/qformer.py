"""InstructBLIP's Q-Former: learned queries that read a question and the vision encoder's states."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from damro_jax.nn.attention import attend_shared
from damro_jax.nn.config import Section
from damro_jax.nn.layers import Embedding, LayerNorm, Linear, Mlp, declare
from damro_jax.nn.sharding import constrain


@dataclass(frozen=True)
class QFormerConfig(Section):
    section = "qformer_config"
    only: ClassVar = {"position_embedding_type": ["absolute"]}

    vocab_size: int = 30522
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_act: str = "gelu"
    max_position_embeddings: int = 512
    layer_norm_eps: float = 1e-12
    cross_attention_frequency: int = 2


class Attention(nnx.Module):
    def __init__(self, config: QFormerConfig, source_width: int) -> None:
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.query = Linear(width, width, axes=("heads", None), units=self.heads)
        self.key_value = Linear(source_width, width, width, axes=("heads", None), units=self.heads)
        self.out = Linear(width, width, axes=(None, "heads"), units=self.heads)
        self.norm = LayerNorm(width, config.layer_norm_eps)

    def __call__(self, x: Float[Array, "B T D"], source: Float[Array, "B N E"], visible: Bool[Array, "B N"]) -> Array:
        queries = self.query(x).reshape(*x.shape[:2], self.heads, 1, -1)
        pairs = self.key_value(source).reshape(*source.shape[:2], self.heads, 2, -1).astype(self.query.dtype)
        mask = jnp.broadcast_to(visible[:, None], (*x.shape[:2], source.shape[1]))
        keys, values = jnp.unstack(pairs.swapaxes(1, 2), axis=3)
        attended, _ = attend_shared(queries, keys, values, mask)
        return self.norm(x + self.out(attended.reshape(x.shape)))


class FeedForward(nnx.Module):
    def __init__(self, config: QFormerConfig) -> None:
        self.mlp = Mlp(config.hidden_size, config.intermediate_size, config.hidden_size, config.hidden_act)
        self.norm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    def __call__(self, x: Array) -> Array:
        return self.norm(x + self.mlp(x))


class QFormerLayer(nnx.Module):
    def __init__(self, config: QFormerConfig, queries: int, vision_width: int | None) -> None:
        self.queries = queries
        self.attention = Attention(config, config.hidden_size)
        self.cross = Attention(config, vision_width) if vision_width else None
        self.query_mlp, self.text_mlp = FeedForward(config), FeedForward(config)

    @jax.jit
    @jax.named_scope("qformer_layer")
    def __call__(self, x: Float[Array, "B Q T D"], present: Array, states: Array, shown: Array) -> Array:
        flat = x.reshape(-1, *x.shape[2:])
        x = self.attention(flat, flat, present.reshape(flat.shape[:2])).reshape(x.shape)
        queries, text = jnp.split(x, [self.queries], axis=2)
        if self.cross is not None:
            # All of an image's questions share its keys and values.
            queries = self.cross(queries.reshape(len(x), -1, x.shape[-1]), states, shown).reshape(queries.shape)
        return constrain(jnp.concatenate([self.query_mlp(queries), self.text_mlp(text)], axis=2), "images")


class QFormerEmbedding(nnx.Module):
    def __init__(self, config: QFormerConfig, queries: int) -> None:
        self.queries = declare(queries, config.hidden_size)
        self.words = Embedding(config.vocab_size, config.hidden_size)
        self.positions = Embedding(config.max_position_embeddings, config.hidden_size)
        self.norm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    @jax.jit
    def __call__(self, ids: Int[Array, "B Q T"]) -> tuple[Array, Array]:
        queries = self.queries.get_value()
        text = self.words(ids) + self.positions(jnp.arange(ids.shape[2]))
        x = jnp.concatenate([jnp.broadcast_to(queries, (*ids.shape[:2], *queries.shape)), text], axis=2)
        present = jnp.pad(ids >= 0, ((0, 0), (0, 0), (len(queries), 0)), constant_values=True)
        return constrain(self.norm(x), "images"), present


class QFormer(nnx.Module):
    def __init__(self, config: QFormerConfig, queries: int, vision_width: int) -> None:
        self.embedding = QFormerEmbedding(config, queries)
        crossing = (index % config.cross_attention_frequency == 0 for index in range(config.num_hidden_layers))
        self.layers = nnx.List([QFormerLayer(config, queries, vision_width if cross else None) for cross in crossing])

    def __call__(
        self, ids: Int[Array, "B Q T"], states: Float[Array, "B N E"], shown: Bool[Array, "B N"]
    ) -> Float[Array, "B Q queries_and_text D"]:
        """Q questions an image, padded with -1, each reading the `shown` states."""
        x, present = self.embedding(ids)
        for layer in self.layers:
            x = layer(x, present, states, shown)
        return x
