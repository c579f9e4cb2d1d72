"""A grid's scores against its first axis, like Figures 9 to 12 of the paper. Each point is a mean over seeds."""

import io
from collections.abc import Mapping
from typing import Any

from damro_jax.reports.scoreboard import EXPECTED, SAMPLED, YES_BIAS, Scoreboard
from damro_jax.runs.variants import shortest
from damro_jax.scoring.intervals import Statistic
from damro_jax.scoring.scores import headline_columns

MAX_BANDS = 4
MAX_LEGEND_ENTRIES = 16
# In inches. The layout is fixed, since an automatic one draws the figure twice.
PANEL_WIDTH, LEGEND_WIDTH, HEIGHT = 4.6, 2.6, 3.6


def draw_sweep(board: Scoreboard) -> bytes:
    """A PNG with a panel for each headline metric. Where only seeds vary, it has a point for each method."""
    from matplotlib.figure import Figure

    draws = not all(each.settings["greedy"] or each.settings["beams"] > 1 for each in board.variants)
    kind = EXPECTED if EXPECTED in board.kinds and draws and board.is_grid else board.kinds[0]
    scores = {row: found for row, found in board.folded[kind].items() if not row.startswith(YES_BIAS)}
    columns = headline_columns(board.task)
    width = PANEL_WIDTH * len(columns) + LEGEND_WIDTH
    figure = Figure(figsize=(width, HEIGHT), dpi=120)
    left, right = (0.8, LEGEND_WIDTH) if board.is_grid else (LEGEND_WIDTH, 0.8)
    figure.subplots_adjust(left=left / width, right=1 - right / width, bottom=0.15, top=0.88, wspace=0.25)
    panels: Any = figure.subplots(1, len(columns), squeeze=False, sharey=not board.is_grid)[0]
    for panel, column in zip(panels, columns, strict=True):
        values = {row: found.overall[column.metric] for row, found in scores.items()}
        label = ("" if kind == SAMPLED else "expected ") + column.heading + column.arrow
        with_intervals = (_draw_lines if board.is_grid else _draw_points)(panel, board, values, label)
        panel.spines[["top", "right"]].set_visible(False)
    if handles := panels[0].get_legend_handles_labels()[0]:
        figure.legend(handles=handles[:MAX_LEGEND_ENTRIES], loc="center right", frameon=False, fontsize="small")
    figure.suptitle(board.task.title + ", mean over seeds" * board.has_seeds + ", with 95% intervals" * with_intervals)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", pil_kwargs={"compress_level": 1})
    return picture.getvalue()


def _draw_points(panel: Any, board: Scoreboard, values: Mapping[str, Statistic], label: str) -> bool:
    middle, low, high = zip(*(each.estimate for each in values.values()), strict=True)
    places = range(len(values), 0, -1)
    panel.hlines(places, low, high, alpha=0.4, linewidth=3)
    panel.plot(middle, places, "o")
    panel.set(xlabel=label, yticks=places, yticklabels=list(values), ylim=(0.4, len(values) + 0.6))
    return True


def _draw_lines(panel: Any, board: Scoreboard, values: Mapping[str, Statistic], label: str) -> bool:
    """A line for each method and value of the other axes. Says whether there was room for their intervals."""
    axis = next(keys[0] for keys in board.axes.values() if keys)
    lines: dict[str, dict[Any, Statistic]] = {}
    levels = {}
    for row, value in values.items():
        _, method, settings = board.rows[row][0]
        name = ", ".join(
            [method, *(f"{key} {shortest(settings.get(key))}" for key in board.axes[method] if key != axis)]
        )
        if axis in board.axes[method]:
            lines.setdefault(name, {})[settings.get(axis)] = value
        else:
            levels[name] = value
    ticks = list(dict.fromkeys(tick for points in lines.values() for tick in points))
    if numeric := all(isinstance(tick, int | float) for tick in ticks):
        ticks.sort()
    # Values that are not numbers, or that span decades as token counts do, stand at equal distances.
    to_scale = numeric and ticks[-1] < 20 * min((tick for tick in ticks if tick > 0), default=1)
    places = dict(zip(ticks, ticks if to_scale else range(len(ticks)), strict=True))
    banded = len(lines) <= MAX_BANDS
    for number, (name, points) in enumerate(lines.items()):
        shown = [tick for tick in ticks if tick in points]
        xs, colour = [places[tick] for tick in shown], f"C{number % 10}"
        middle, low, high = zip(*(points[tick].estimate for tick in shown), strict=True)
        panel.plot(xs, middle, marker="os^D"[number // 10 % 4], markersize=4, color=colour, label=name)
        if banded:
            panel.fill_between(xs, low, high, color=colour, alpha=0.1, linewidth=0)
    for number, (name, level) in enumerate(levels.items(), len(lines)):
        panel.axhline(level.value, linestyle="--", linewidth=1, color=f"C{number % 10}", label=name)
    if not to_scale:
        panel.set_xticks(list(places.values()), map(shortest, ticks))
    panel.set(xlabel=axis, ylabel=label)
    return banded
