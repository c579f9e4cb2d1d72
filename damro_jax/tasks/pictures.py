"""The pictures in a folder."""

from functools import cache
from pathlib import Path

from PIL import Image

from damro_jax.support.errors import DamroError
from damro_jax.support.progress import remark
from damro_jax.tasks.records import quoted

# Pillow knows these, but they are data, films or drawings.
NOT_PICTURES = ("BUFR", "GRIB", "HDF5", "MPEG", "EPS", "WMF")
# Pillow may lack these. They count all the same, so that they are refused by name and not passed over.
OTHER_SUFFIXES = (".avif", ".heic", ".heif", ".jxl", ".mpo", ".svg", ".dng", ".cr2", ".cr3", ".nef", ".arw")
FIRST_RELEASE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
COMPANION_SUFFIXES = (".txt", ".json", ".jsonl")


@cache
def _formats() -> dict[str, str]:
    """By suffix."""
    known = Image.registered_extensions()
    return {suffix: name for suffix, name in known.items() if name in Image.OPEN and name not in NOT_PICTURES}


def _is_picture(path: Path) -> bool:
    if path.suffix.lower() in _formats() or path.suffix.lower() in OTHER_SUFFIXES:
        return not path.is_dir()
    if not path.is_file():
        return False
    try:
        Image.open(path, formats=sorted(set(_formats().values()))).close()
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True


def image_files(folder: Path, *, quiet: bool = False) -> list[Path]:
    """Known by their ending, or else by their content. Whatever else might be or hold a picture is named."""
    if not folder.is_dir():
        raise DamroError(f"{folder}: not a folder")
    entries = [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() not in COMPANION_SUFFIXES]
    pictures = list(filter(_is_picture, entries))
    others = sorted(path.name for path in set(entries) - set(pictures))
    if others and not quiet:
        remark(f"{folder}: {len(others)} folders or files that are not pictures are passed over: {quoted(others)}")
    return pictures


def known_to_first_release(pictures: list[Path]) -> list[Path]:
    if others := [path.name for path in pictures if path.suffix.lower() not in FIRST_RELEASE_SUFFIXES]:
        remark(f"version 0.1.0 began this run, and passed over {quoted(others)}; so it goes on without them")
    return [path for path in pictures if path.suffix.lower() in FIRST_RELEASE_SUFFIXES]
