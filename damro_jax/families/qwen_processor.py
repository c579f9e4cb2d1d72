"""The host side of Qwen2.5-VL and Qwen3-VL: pictures keep their own size, and each token has three positions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from damro_jax.families.chat_template import ChatTemplate
from damro_jax.families.processor import PICTURE_ROWS, Layout, Processor, Size, feature_rows
from damro_jax.inputs.messages import Conversation
from damro_jax.inputs.settings import PictureOptions, require
from damro_jax.inputs.small_files import SmallFiles
from damro_jax.nn.cells import Cells, arrange, cut_into_cells
from damro_jax.nn.config import Qwen2Config, Qwen3Config, supported
from damro_jax.nn.qwen_vision import QwenVisionConfig

IMAGE_PAD = "<|image_pad|>"
MOST_TOKENS = PICTURE_ROWS // 2
# transformers' own, for a preprocessor_config.json that names none.
DEFAULT_AREAS = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}
# In cells. Users' methods are traced on a picture of this side, before any real one is seen.
TRIAL_SIDE = 16


class QwenProcessor(Processor):
    """A layout is the rows and the columns of a picture's tokens."""

    options_offered = ("max_pixels",)
    decoder_config = Qwen2Config
    token_step = 64

    def __init__(self, files: SmallFiles, vision: QwenVisionConfig, options: PictureOptions) -> None:
        super().__init__(files, vision, options)
        self._chat = ChatTemplate(files, self.tokenizer, IMAGE_PAD)

    def _read_sizes(self, vision: Any) -> None:
        supported("the image processor's patch_size", self.pixels.get("patch_size", 14), [vision.patch_size])
        supported("the image processor's merge_size", self.pixels.get("merge_size", 2), [vision.spatial_merge_size])
        self._cell_side, self._window_side = vision.cell_side, vision.window_side
        areas, cell_area = DEFAULT_AREAS | (self.pixels.get("size") or {}), vision.cell_side**2
        require("max_pixels", self.options.max_pixels, cell_area, MOST_TOKENS * cell_area, whole=True)
        self._max_pixels = self.options.max_pixels or self.pixels.get("max_pixels") or areas["longest_edge"]
        require("the image processor's max_pixels", self._max_pixels, cell_area, MOST_TOKENS * cell_area)
        self._min_pixels = min(self.pixels.get("min_pixels") or areas["shortest_edge"], self._max_pixels)
        self.side = TRIAL_SIDE * vision.cell_side
        self.tokens_per_tile, self.ranked_tokens = TRIAL_SIDE**2, MOST_TOKENS

    def layout(self, size: Size) -> Layout:
        """The nearest to the picture's own size whose area is within the limits."""
        (width, height), side = size, self._cell_side
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self._max_pixels:
            shrink = math.sqrt(height * width / self._max_pixels)
            return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
        if rows * columns * side**2 < self._min_pixels:
            grow = math.sqrt(self._min_pixels / (height * width))
            return math.ceil(height * grow / side), math.ceil(width * grow / side)
        return rows, columns

    def token_grid(self, layout: Layout) -> tuple[int, int]:
        rows, columns = layout
        return rows, columns

    def tile_tokens(self, layout: Layout) -> int:
        return arrange(*layout, self._window_side).cell.size

    def whole_tile(self, image: Image.Image) -> Image.Image:
        rows, columns = self.layout(image.size)
        return self.resized(image, (columns * self._cell_side, rows * self._cell_side))

    def tiles(self, image: Image.Image) -> Cells:
        arrangement = arrange(*self.layout(image.size), self._window_side)
        cells = cut_into_cells(np.asarray(self.whole_tile(image)), self._cell_side)
        return Cells(cells[None], arrangement).padded(arrangement.cell.size)

    def template(self, conversation: Conversation) -> list[int]:
        return self.encode_pieces(self._chat.pieces(conversation))

    def image_items(self, layout: Layout, shown: int | None) -> list[int]:
        """A picture with fewer tokens than are to be shown shows all that it has."""
        return feature_rows(math.prod(layout) if shown is None else min(shown, math.prod(layout)))

    def positions(self, items: np.ndarray, layouts: Sequence[Layout], shown: int | None) -> np.ndarray:
        """Time, row and column. A picture's `shown` tokens stand as a picture of one row."""
        positions, done, at = np.empty((len(items), 3), np.int32), 0, 0
        for start in np.flatnonzero((items < 0) & ((-1 - items) % PICTURE_ROWS == 0)).tolist():
            positions[done:start] = at + np.arange(start - done)[:, None]
            at += start - done
            layout = layouts[(-1 - items[start]) // PICTURE_ROWS]
            grid = layout if shown is None else (1, len(self.picture_items(layout, shown)))
            done = start + math.prod(grid)
            positions[start:done] = at + np.indices((1, *grid)).reshape(3, -1).T
            at += max(grid)
        positions[done:] = at + np.arange(len(items) - done)[:, None]
        return positions


class Qwen3Processor(QwenProcessor):
    decoder_config = Qwen3Config
