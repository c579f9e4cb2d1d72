"""The device side of a family: a vision tower, a connector and the decoder."""

from operator import itemgetter
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from damro_jax.families.names import Table
from damro_jax.families.processor import PICTURE_ROWS, Processor
from damro_jax.inputs.settings import PictureOptions
from damro_jax.nn.attention import take_tokens
from damro_jax.nn.config import TowerConfig, VisionConfig
from damro_jax.nn.decoder import Decoder, Positions
from damro_jax.nn.hooks import Hooks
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


def split_tiles(pixels: Any) -> list[Any]:
    """From arrays of [B, tiles, ...] to the same for each tile, as [B, ...]."""
    count = jax.tree.leaves(pixels)[0].shape[1]
    return [jax.tree.map(itemgetter(np.s_[:, number]), pixels) for number in range(count)]


class Family(nnx.Module):
    name: ClassVar[str]
    model_type: ClassVar[str]
    processor: ClassVar[type[Processor]]
    vision_config: ClassVar[type[TowerConfig]] = VisionConfig
    names: ClassVar[Table]
    # Other layouts of the same tensors, as (pattern, replacement).
    renames: ClassVar[tuple[tuple[str, str], ...]] = ()
    outliers: ClassVar[int]
    caption_alpha: ClassVar[float] = 0.5
    other_alpha: ClassVar[float] = 2.0

    def __init__(self, config: Json, options: PictureOptions) -> None:
        self.decoder = Decoder(self.processor.decoder_config.read(config))

    @classmethod
    def reads(cls, config: Json) -> bool:
        """Whether a checkpoint with this config is of the family."""
        return config.get("model_type") == cls.model_type

    def never_reads(self, tensor: str) -> bool:
        """Whether a checkpoint may hold this tensor although no module does."""
        return tensor.endswith(("rotary_emb.inv_freq", ".position_ids"))

    def embed(self, ids: Int[Array, "B T"]) -> Features:
        return _embed(self.decoder.embedding, ids)

    def decoder_inputs(
        self, items: Int[Array, "B T"], features: dict[int, Features], hooks: Hooks | None = None
    ) -> tuple[Features, Hooks | None]:
        """The embeddings, and `hooks` together with any of the family's own.

        An item below zero is -1 - (block * PICTURE_ROWS + row), and takes that row of that block of features.
        """
        x = self.embed(items)
        for block, rows in features.items():
            x = _place(x, items, rows, block)
        return x, hooks

    def __call__(
        self,
        pixels: Any,
        ids: Int[Array, "B T"],
        connector_ids: Array | None = None,
        positions: Positions | None = None,
    ) -> Float[Array, "B T V"]:
        """The logits at every position, from what `Model.inputs` returns. It works under jit, vmap and grad."""
        tiles = [self.encode(tile, False)[0] for tile in split_tiles(pixels)]
        x, hooks = self.decoder_inputs(ids, {0: self.whole(tiles, connector_ids)})
        in_order = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
        return self.decoder(x, in_order if positions is None else positions, hooks)

    def encode(self, pixels: Any, rank: bool = True) -> tuple[Array, Array | None]:
        """One tile's features and, with `rank`, the scores that pick its outliers."""
        raise NotImplementedError

    def whole(self, tiles: list[Array], prompts: Array | None) -> Features:
        """The rows that the whole image's items refer to."""
        return tiles[0] if len(tiles) == 1 else _join(tiles)

    def picked(self, tile: Array, order: Int[Array, "B tokens"], count: int, prompts: Array | None) -> Features:
        """The rows that the items of a view of the first `count` in `order` refer to."""
        return _take(tile, order)
