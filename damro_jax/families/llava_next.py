"""LLaVA-NeXT: LLaVA on a grid of tiles that follows the picture's shape, with a newline token after each row."""

import math
from collections.abc import Iterator
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from PIL import Image

from damro_jax.families.llava import Llava, LlavaProcessor
from damro_jax.families.names import Table
from damro_jax.families.processor import Processor, Size, cut_into_tiles, feature_rows
from damro_jax.inputs.settings import PictureOptions
from damro_jax.nn.config import Json
from damro_jax.nn.layers import declare
from damro_jax.support.errors import DamroError


class LlavaNextProcessor(LlavaProcessor):
    options_offered = ()

    def _canvas(self, size: Size) -> Size:
        """The allowed resolution that keeps the most of the picture, and then wastes the least."""
        width, height = size

        def merit(canvas: Size) -> tuple[int, int]:
            scale = min(canvas[0] / width, canvas[1] / height)
            kept = min(int(width * scale) * int(height * scale), width * height)
            return kept, kept - canvas[0] * canvas[1]

        if not self.config.get("image_grid_pinpoints"):
            raise DamroError("config.json has no image_grid_pinpoints")
        return max(((across, down) for down, across in self.config["image_grid_pinpoints"]), key=merit)

    def layout(self, size: Size) -> tuple[int, ...]:
        """Tiles across and down, and the columns and rows of patches on each side that hold only padding."""
        width, height = size
        across, down = (side // self.side for side in self._canvas(size))
        if self.options.as_released:
            across, down = down, across  # As transformers 4.43 does.
        columns, rows = across * self.grid, down * self.grid

        def whole(patches: float) -> int:
            return int(patches if self.options.as_released else round(patches, 7))

        if width / height > columns / rows:
            return across, down, 0, (rows - whole(height * (columns / width))) // 2
        return across, down, (columns - whole(width * (rows / height))) // 2, 0

    def tiles(self, image: Image.Image) -> np.ndarray:
        canvas = Image.new("RGB", self._canvas(image.size))
        across, down = canvas.width / image.width, canvas.height / image.height
        if across < down:
            size = canvas.width, min(math.ceil(image.height * across), canvas.height)
        else:
            size = min(math.ceil(image.width * down), canvas.width), canvas.height
        canvas.paste(self.resized(image, size), ((canvas.width - size[0]) // 2, (canvas.height - size[1]) // 2))
        if self.options.as_released:
            return np.concatenate([Processor.tiles(self, image), *self._tiles_as_released(canvas, size)])
        return np.concatenate([Processor.tiles(self, image), cut_into_tiles(canvas, self.side)])

    def _tiles_as_released(self, canvas: Image.Image, size: Size) -> Iterator[np.ndarray]:
        """transformers 4.43 pads both sides alike, so odd padding leaves the last tiles a pixel short, and resized."""
        width, height = (full - (full - used) % 2 for full, used in zip(canvas.size, size, strict=True))
        for top in range(0, height, self.side):
            for left in range(0, width, self.side):
                yield super().tiles(
                    canvas.crop((left, top, min(left + self.side, width), min(top + self.side, height)))
                )

    def image_items(self, layout: tuple[int, ...], shown: int | None) -> list[int]:
        newline = self.decoder.vocab_size
        if shown is not None:
            return [*feature_rows(shown), newline] if shown else []
        across, down, left, top = layout
        rows = np.array(feature_rows(across * down * self.tokens_per_tile, first=self.tokens_per_tile))
        patches = rows.reshape(down, across, self.grid, self.grid).swapaxes(1, 2).reshape(down * self.grid, -1)
        patches = patches[top : len(patches) - top, left : patches.shape[1] - left]
        lines = np.pad(patches, ((0, 0), (0, 1)), constant_values=newline)
        return feature_rows(self.tokens_per_tile) + lines.ravel().tolist()


@jax.jit
def _with_newlines(embeddings: Array, ids: Array, newline_id: int, newline: Array) -> Array:
    return jnp.where(ids[..., None] == newline_id, newline, embeddings)


class LlavaNext(Llava):
    """The newline's embedding is addressed as the first id past the vocabulary."""

    name = "llava-next"
    model_type = "llava_next"
    processor: ClassVar[type[Processor]] = LlavaNextProcessor
    names: ClassVar[Table] = {**Llava.names, "newline": "image_newline"}

    def __init__(self, config: Json, options: PictureOptions) -> None:
        super().__init__(config, options)
        self.newline = declare(self.decoder.config.hidden_size)

    def embed(self, ids: Array) -> Array:
        return _with_newlines(super().embed(ids), ids, self.decoder.config.vocab_size, self.newline.get_value())
