"""The attention study as the paper's Figure 6 and Table 1, with intervals."""

from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from damro_jax.attention_maps.consistency import GROUPS, LEVELS
from damro_jax.support.files import write_file

STYLES: dict[str, dict[str, Any]] = {
    "hallucinated": {"color": "#d1495b", "marker": "o"},
    "true": {"color": "#00798c", "marker": "s"},
}
UNITS = {"sentence": "captions", "object": "mentions"}


def columns(estimates: list[dict[str, Any]]) -> np.ndarray:
    """Values, lows and highs; NaN, which is not drawn, where a group is empty."""
    return np.array([[each[name] for each in estimates] for name in ("value", "low", "high")], float)


def panels(title: str, label: str, width: float) -> tuple[Figure, dict[str, Any]]:
    figure = Figure(figsize=(width, 3.9), layout="constrained")
    figure.suptitle(title)
    figure.supxlabel("95% intervals over images", fontsize="small", color="0.4")
    axes = dict(zip(LEVELS, figure.subplots(1, len(LEVELS), sharey=True), strict=True))
    for level, each in axes.items():
        each.set_title(f"{level.capitalize()} level", fontsize="medium")
        each.spines[["top", "right"]].set_visible(False)
        each.grid(axis="y", color="0.9")
        each.set_axisbelow(True)
    axes[LEVELS[0]].set_ylabel(label)
    return figure, axes


def overlap_figure(levels: dict[str, Any]) -> Figure:
    figure, axes = panels("Overlap between the vision encoder's and the decoder's top tokens", "$H_i$", 9)
    for level, each in axes.items():
        for group in GROUPS:
            found = levels[level][group]
            value, low, high = columns(found["H"])
            sizes = range(1, len(value) + 1)
            each.plot(sizes, value, markersize=4, label=f"{group} ({found['count']:,} {UNITS[level]})", **STYLES[group])
            each.fill_between(sizes, low, high, color=STYLES[group]["color"], alpha=0.15, linewidth=0)
        each.set(xticks=sizes, xlabel="top $i$ tokens")
        each.legend(frameon=False)
    return figure


def share_figure(levels: dict[str, Any]) -> Figure:
    figure, axes = panels("The decoder's image attention on the encoder's top three tokens", "$F$", 7)
    for level, each in axes.items():
        for place, group in enumerate(GROUPS):
            (value,), (low,), (high,) = columns([levels[level][group]["F"]])
            each.vlines(place, low, high, color=STYLES[group]["color"], linewidth=2)
            each.plot(place, value, **STYLES[group])
            each.annotate(f"{value:.4f}", (place, value), xytext=(8, 0), textcoords="offset points", va="center")
        names = [f"{group}\n{levels[level][group]['count']:,} {UNITS[level]}" for group in GROUPS]
        each.set(xticks=range(len(GROUPS)), xticklabels=names, xlim=(-0.6, len(GROUPS) - 0.3))
    return figure


def save_plots(levels: dict[str, Any], folder: Path) -> None:
    for name, draw in {"overlap.png": overlap_figure, "share.png": share_figure}.items():
        stream = BytesIO()
        draw(levels).savefig(stream, format="png", dpi=150)
        write_file(folder / name, stream.getvalue())
