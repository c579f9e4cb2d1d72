"""A grid's scores against its first axis, like Figures 9 to 12 of the paper."""

import io
from collections.abc import Sequence
from typing import Any

from damro_jax.runs.grid import SWEEPABLE, Variant
from damro_jax.scoring.scores import Scores, headline_columns
from damro_jax.tasks.base import Task

MAX_BANDS = 4
MAX_LEGEND_ENTRIES = 16
# In inches. The layout is fixed, since an automatic one draws the figure twice.
PANEL_WIDTH, LEGEND_WIDTH, HEIGHT = 4.6, 2.6, 3.6


def draw_sweep(task: Task, variants: Sequence[Variant], scores: dict[str, Scores], *, expected: bool) -> bytes:
    """A PNG with a panel for each headline metric, and a line for each method and value of the other axes."""
    from matplotlib.figure import Figure

    axis = next(key for key in SWEEPABLE if any(key in variant.swept for variant in variants))
    lines: dict[str, list[Variant]] = {}
    for variant in sorted(variants, key=lambda variant: variant.swept.get(axis, float("inf"))):
        others = [f"{key} {value:g}" for key, value in variant.swept.items() if key != axis]
        lines.setdefault(", ".join([variant.method, *others]), []).append(variant)
    values = sorted({variant.swept[axis] for variant in variants if axis in variant.swept})
    # Seeds have no order, and token counts span decades.
    places = values if axis in ("alpha", "beta") else list(range(len(values)))
    place_of = dict(zip(values, places, strict=True))

    columns = headline_columns(task)
    width = PANEL_WIDTH * len(columns) + LEGEND_WIDTH
    figure = Figure(figsize=(width, HEIGHT), dpi=120)
    figure.subplots_adjust(left=0.8 / width, right=1 - LEGEND_WIDTH / width, bottom=0.15, top=0.88, wspace=0.25)
    panels: Any = figure.subplots(1, len(columns), squeeze=False)[0]
    banded = sum(axis in points[0].swept for points in lines.values()) <= MAX_BANDS
    for panel, column in zip(panels, columns, strict=True):
        for number, (label, points) in enumerate(lines.items()):
            estimates = [scores[point.name].estimates[task.overall_name][column.metric] for point in points]
            middle, low, high = zip(*estimates, strict=True)
            style = {"color": f"C{number % 10}", "label": label}
            if axis not in points[0].swept:
                panel.axhline(middle[0], linestyle="--", linewidth=1, **style)
                continue
            xs = [place_of[point.swept[axis]] for point in points]
            panel.plot(xs, middle, marker="os^D"[number // 10 % 4], markersize=4, **style)
            if banded:
                panel.fill_between(xs, low, high, color=style["color"], alpha=0.1, linewidth=0)
        if places is not values:
            panel.set_xticks(places, map(str, values))
        panel.set(xlabel=axis, ylabel=f"expected {column.heading}" if expected else column.heading)
        panel.spines[["top", "right"]].set_visible(False)
    handles = panels[0].get_legend_handles_labels()[0]
    figure.legend(handles=handles[:MAX_LEGEND_ENTRIES], loc="center right", frameon=False, fontsize="small")
    figure.suptitle(f"{task.title}, with 95% intervals" if banded else task.title)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", pil_kwargs={"compress_level": 1})
    return picture.getvalue()
