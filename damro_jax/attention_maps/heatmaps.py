"""Attention maps laid over the picture."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from damro_jax.attention_maps.observations import Observations
from damro_jax.support.errors import DamroError
from damro_jax.support.files import write_file

SIDE = 672
"""The longer side of a saved map, in pixels: a whole number of cells for grids of 8, 16 and 24."""
SMALLEST_CELL = 8
OUTLIER_COLOUR = "#22e0ff"
BAR, LEAST_WIDTH = 64, 420
"""Of the strip under a saved map, which holds its colour bar: the height, and the width that its labels need."""


@cache
def palette() -> np.ndarray:
    """RGBA bytes for 256 levels of attention, from none to a map's peak. The page paints with the same table."""
    from matplotlib import colormaps

    # On a linear scale a few outliers would leave everything else black.
    strength = np.linspace(0, 1, 256) ** 0.5
    colours = colormaps["inferno"](strength)
    colours[:, 3] = 0.4 + 0.4 * strength
    return (255 * colours).round().astype(np.uint8)


def map_size(grid: tuple[int, ...]) -> tuple[int, int]:
    """The width and height of a map of so many rows and columns."""
    cell = max(SIDE // max(grid), SMALLEST_CELL)
    return cell * grid[1], cell * grid[0]


def overlay(picture: Image.Image, attention: np.ndarray, outliers: list[int]) -> Image.Image:
    """A [rows, columns] map over the picture in grey, with a frame around each outlier."""
    levels = (255 * attention / (attention.max() or 1)).round().astype(int)
    size, columns = map_size(attention.shape), attention.shape[1]
    heat = Image.fromarray(palette()[levels]).resize(size, Image.Resampling.NEAREST)
    painted = Image.alpha_composite(picture.convert("L").resize(size).convert("RGBA"), heat).convert("RGB")
    cell, draw = size[0] // columns, ImageDraw.Draw(painted)
    for row, column in (divmod(index, columns) for index in outliers):
        corners = (column * cell, row * cell, (column + 1) * cell - 1, (row + 1) * cell - 1)
        draw.rectangle(corners, outline=OUTLIER_COLOUR, width=3)
    return painted


def with_colour_bar(painted: Image.Image, peak: float) -> Image.Image:
    """`peak` is the share of the map that its strongest cell holds."""
    width, top, margin = max(painted.width, LEAST_WIDTH), painted.height, 12
    sheet = Image.new("RGB", (width, top + BAR), "white")
    sheet.paste(painted)
    bar = Image.fromarray(palette()[None, :, :3]).resize((width - 2 * margin, 18), Image.Resampling.NEAREST)
    sheet.paste(bar, (margin, top + margin))
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(18)
    labels = {"la": "0%", "ma": "share of this map's attention", "ra": f"{100 * peak:.3g}%"}
    for x, (anchor, text) in zip((margin, width // 2, width - margin), labels.items(), strict=True):
        draw.text((x, top + 36), text, "black", font, anchor)
    return sheet


def encoded(image: Image.Image, kind: str, **options: Any) -> bytes:
    stream = BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def check_maps_folder(folder: Path) -> None:
    """Maps of an earlier, longer answer would pass for this one's."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DamroError(f"{folder}: already holds something; maps need a new or empty folder")


def save_maps(inspection: Observations, folder: Path) -> None:
    check_maps_folder(folder)
    maps = {folder / "vision.png": inspection.vision_attention}
    if inspection.checkpoint.processor.tokens_are_patches:
        for name, answer in inspection.answers.items():
            rows = answer.attention.reshape(-1, *inspection.vision_attention.shape)
            maps |= {folder / name / f"{position:04d}.png": row for position, row in enumerate(rows, 1)}

    def save(path: Path) -> None:
        painted = overlay(inspection.picture, maps[path], inspection.outlier_indices)
        sheet = with_colour_bar(painted, maps[path].max() / (maps[path].sum() or 1))
        write_file(path, encoded(sheet, "PNG", compress_level=1))

    with ThreadPoolExecutor() as pool:
        list(pool.map(save, maps))
