"""Where the bundled photograph, downloads and compiled programs are kept."""

import os
from pathlib import Path

import platformdirs

# Eileen Collins, photographed by NASA; public domain, by way of scikit-image.
EXAMPLE = Path(__file__).parents[1] / "assets" / "astronaut.jpg"


def cache_dir() -> Path:
    return Path(os.environ.get("DAMRO_CACHE") or platformdirs.user_cache_dir("damro-jax")).expanduser()
