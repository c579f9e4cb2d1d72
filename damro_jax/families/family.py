"""The device side of a family: a vision tower, a connector and the decoder."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from damro_jax.families.names import Table
from damro_jax.families.processor import PICTURE_ROWS, Processor
from damro_jax.inputs.settings import PictureOptions
from damro_jax.nn.attention import take_tokens
from damro_jax.nn.config import DecoderConfig, VisionConfig
from damro_jax.nn.decoder import Decoder
from damro_jax.nn.layers import Embedding
from damro_jax.nn.sharding import constrain
from damro_jax.support.files import Json

Features = Float[Array, "B rows D"]

_take = jax.jit(take_tokens)
_join = jax.jit(lambda tiles: jnp.concatenate(tiles, axis=1))


@jax.jit
def _embed(embedding: Embedding, ids: Array) -> Array:
    return constrain(embedding(ids), "images")


@jax.jit
def _place(x: Array, items: Array, features: Array, block: int) -> Array:
    row = -1 - items - block * PICTURE_ROWS
    return constrain(jnp.where(((row >= 0) & (row < PICTURE_ROWS))[..., None], take_tokens(features, row), x), "images")


class Family(nnx.Module):
    name: ClassVar[str]
    model_type: ClassVar[str]
    processor: ClassVar[type[Processor]]
    vision_config: ClassVar[type[VisionConfig]] = VisionConfig
    names: ClassVar[Table]
    # Other layouts of the same tensors, as (pattern, replacement).
    renames: ClassVar[tuple[tuple[str, str], ...]] = ()
    outliers: ClassVar[int]
    caption_alpha: ClassVar[float] = 0.5
    other_alpha: ClassVar[float] = 2.0

    def __init__(self, config: Json, options: PictureOptions) -> None:
        self.decoder = Decoder(DecoderConfig.read(config))

    def never_reads(self, tensor: str) -> bool:
        """Whether a checkpoint may hold this tensor although no module does."""
        return tensor.endswith(("rotary_emb.inv_freq", ".position_ids"))

    def embed(self, ids: Int[Array, "B T"]) -> Features:
        return _embed(self.decoder.embedding, ids)

    def embed_items(self, items: Int[Array, "B T"], features: dict[int, Features]) -> Features:
        """An item below zero is -1 - (block * PICTURE_ROWS + row), and takes that row of that block of features."""
        x = self.embed(items)
        for block, rows in features.items():
            x = _place(x, items, rows, block)
        return x

    def __call__(
        self, pixels: Float[Array, "B tiles side side 3"], ids: Int[Array, "B T"], connector_ids: Array | None = None
    ) -> Float[Array, "B T V"]:
        """The logits at every position, from what `Model.inputs` returns. It works under jit, vmap and grad."""
        tiles = [self.encode(pixels[:, number], False)[0] for number in range(pixels.shape[1])]
        x = self.embed_items(ids, {0: self.whole(tiles, connector_ids)})
        return self.decoder(x, jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape))

    def encode(self, pixels: Float[Array, "B height width 3"], rank: bool = True) -> tuple[Array, Array | None]:
        """One tile's features and, with `rank`, the scores that pick its outliers."""
        raise NotImplementedError

    def whole(self, tiles: list[Array], prompts: Array | None) -> Features:
        """The rows that the whole image's items refer to."""
        return tiles[0] if len(tiles) == 1 else _join(tiles)

    def picked(self, tile: Array, order: Int[Array, "B tokens"], count: int, prompts: Array | None) -> Features:
        """The rows that the items of a view of the first `count` in `order` refer to."""
        return _take(tile, order)
