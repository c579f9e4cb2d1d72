"""A picture at its own resolution, as a list of cells: the squares that each become one token. C counts cells.

The list is padded to one of a few lengths, so that pictures of many sizes share their compiled programs.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

# Lists are padded to a multiple of this. COCO's usual 234, 345 and 391 cells become 240, 400 and 400.
CELL_STEP = 80
# The step doubles rather than be taken more often than this.
MOST_STEPS = 16


class Arrangement(NamedTuple):
    """Where a vision tower holds a picture's cells. No window crosses a multiple of a full window's size."""

    grid: Int[Array, "B 2"]
    """Rows and columns of cells."""
    cell: Int[Array, "B C"]
    """For each place, the cell that lies there, counted row by row."""
    window: Int[Array, "B C"]
    """For each place, the number of its window, from 1. Padding has 0."""
    place: Int[Array, "B C"]
    """For each cell, where it lies."""

    @property
    def present(self) -> Any:
        """[B, C]: which cells are not padding."""
        return np.arange(self.place.shape[1]) < self.grid.prod(axis=1, keepdims=True)


class Cells(NamedTuple):
    """In place of a tile's array of pixels. Zeros pad every one of its arrays."""

    pixels: Any
    """[B, C, side, side, 3], row by row."""
    arrangement: Arrangement

    def padded(self, length: int) -> "Cells":
        """On the host."""

        def pad(array: Any) -> Any:
            return np.pad(array, ((0, 0), (0, length - array.shape[1]), *[(0, 0)] * (array.ndim - 2)))

        grid, *places = self.arrangement
        return Cells(pad(self.pixels), Arrangement(grid, *map(pad, places)))


def map_pixels(function: Callable[[Any], Any], tile: Any) -> Any:
    """For a tile that is either `Cells` or an array of pixels."""
    return tile._replace(pixels=function(tile.pixels)) if isinstance(tile, Cells) else function(tile)


def _padded_length(cells: int, multiple_of: int) -> int:
    step = math.lcm(CELL_STEP, multiple_of)
    while cells > MOST_STEPS * step:
        step *= 2
    return cells + -cells % step


def _pack(sizes: list[int], capacity: int) -> list[int]:
    """Where each window starts. The small ones at the picture's edges share stretches of `capacity` places."""
    starts, end = [0] * len(sizes), 0
    gaps: dict[int, list[int]] = defaultdict(list)
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        size = sizes[number]
        room = next((room for room in range(size, capacity) if gaps[room]), capacity)
        if room == capacity:
            gaps[room].append(end)
            end += capacity
        starts[number] = gaps[room].pop()
        gaps[room - size].append(starts[number] + size)
    return starts


@lru_cache(maxsize=256)
def arrange(rows: int, columns: int, window_side: int | None) -> Arrangement:
    """For a batch of one picture. A tower without windows has one that covers the picture."""
    grid, side = np.arange(rows * columns).reshape(rows, columns), window_side or max(rows, columns)
    corners = [(top, left) for top in range(0, rows, side) for left in range(0, columns, side)]
    windows = [grid[top : top + side, left : left + side].ravel() for top, left in corners]
    starts = _pack(list(map(len, windows)), side**2) if window_side else [0]
    places = [start + np.arange(len(cells)) for start, cells in zip(starts, windows, strict=True)]
    length = _padded_length(max(int(each[-1]) for each in places) + 1, (window_side or 1) ** 2)
    cell, window, place = np.zeros((3, length), np.int32)
    for number, (cells, own) in enumerate(zip(windows, places, strict=True), 1):
        cell[own], window[own], place[cells] = cells, number, own
    arrays: Any = np.array([[rows, columns]], np.int32), cell[None], window[None], place[None]
    return Arrangement(*arrays)


def cut_into_cells(picture: Any, side: int) -> Any:
    """[height, width, 3] to [cells, side, side, 3], row by row; in NumPy or in JAX."""
    return picture.reshape(len(picture) // side, side, -1, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)


def join_cells(cells: Any, rows: int, columns: int) -> Any:
    """The reverse, less any padding."""
    side = cells.shape[1]
    return cells[: rows * columns].reshape(rows, columns, side, side, 3).swapaxes(1, 2).reshape(rows * side, -1, 3)
