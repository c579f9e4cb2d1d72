"""Where downloads and compiled programs are kept."""

import os
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    return Path(os.environ.get("DAMRO_CACHE") or platformdirs.user_cache_dir("damro-jax")).expanduser()
