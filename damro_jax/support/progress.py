"""Progress and remarks, on stderr."""

import sys
from typing import Any


def progress(label: str, total: int, unit: str, done: int = 0, *, quiet: bool = False) -> Any:
    """A bar with a rate and the time left. In a log it is drawn rarely."""
    from tqdm import tqdm

    return tqdm(
        desc=label,
        total=total,
        initial=done,
        disable=quiet,
        unit=unit if unit == "B" else f" {unit}",
        unit_scale=unit == "B",
        mininterval=0.2 if sys.stderr.isatty() else 10,
        # Work finishes in batches, so only the average rate says anything.
        smoothing=0,
        miniters=1,
    )


def remark(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)
