"""Reading pictures: any mode and orientation in, upright 8-bit RGB out."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BytesIO
from os import SEEK_END, PathLike
from typing import Any, cast

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from damro_jax.inputs.requests import Picture
from damro_jax.support.errors import DamroError
from damro_jax.support.files import as_path

MAX_PIXELS = 80_000_000
# Resizing goes by the short side, so a sliver would grow without bound.
MAX_ASPECT = 200
# Resampling and arithmetic leave some levels a little past white, or below black.
OVERSHOOT = 1.5
_WHITES = (1, 255, 65535, 2**31 - 1)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = (5, 6, 7, 8)
_JPEG_END = b"\xff\xd9"
_IGNORE_PILLOW = ("ignore", None, Warning, re.compile(r"PIL\."), 0)


def picture_name(picture: Picture) -> str:
    return (
        os.fspath(picture) if isinstance(picture, str | PathLike) else getattr(picture, "filename", "") or "the image"
    )


def is_picture(value: Any) -> bool:
    """One picture, as against a list of them."""
    if hasattr(value, "__dlpack__"):  # An array of any library. One of paths is a list.
        return 2 <= value.ndim <= 3 and getattr(value.dtype, "kind", "f") in "buif"
    return isinstance(value, str | PathLike | Image.Image | bytes | bytearray) or hasattr(value, "read")


def as_picture(picture: Any) -> Picture:
    """In a form that can be read again and again, from any thread."""
    if isinstance(picture, str | PathLike | Image.Image | bytes) or not is_picture(picture):
        return picture
    if not hasattr(picture, "read"):
        return bytes(picture) if isinstance(picture, bytearray) else np.asarray(picture)
    try:
        if picture.seekable():
            picture.seek(0)
        return as_picture(bytearray(picture.read()))
    except (OSError, TypeError, ValueError):
        raise DamroError("a file object must be open for reading in binary mode") from None


def _from_array(array: np.ndarray) -> Image.Image:
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or array.dtype.kind not in "buif" or not array.size:
        raise DamroError(f"an array of pixels must be [height, width] or [height, width, 3 or 4], not {array.shape}")
    if array.dtype in (np.uint8, bool):
        return Image.fromarray(array * np.uint8(255) if array.dtype == bool else array)
    return _with_8_bits(array, array.dtype.kind == "f", array.dtype == np.uint16, "the array")


@contextmanager
def _without_pillow_warnings() -> Iterator[None]:
    """They are of damaged metadata, or of a size that we refuse.

    Pictures are read in threads, where `catch_warnings` could restore another thread's filters and leave them for good.
    """
    filters = cast(list, warnings.filters)
    filters.insert(0, _IGNORE_PILLOW)
    try:
        yield
    finally:
        with suppress(ValueError):  # The user may have reset the filters meanwhile.
            filters.remove(_IGNORE_PILLOW)


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    if not is_picture(picture):
        raise DamroError(
            f"an image must be a path or a PIL image, an array, bytes or a file, not {type(picture).__name__}"
        )
    picture = as_picture(picture)
    name = picture_name(picture)
    try:
        with _without_pillow_warnings(), ExitStack() as stack:
            if isinstance(picture, np.ndarray):
                picture = _from_array(picture)
            elif not isinstance(picture, Image.Image):
                source = BytesIO(picture) if isinstance(picture, bytes) else as_path(cast(str, picture))
                picture = stack.enter_context(Image.open(source))
            width, height = picture.size
            if width * height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if not 0 < max(width, height) <= MAX_ASPECT * min(width, height):
                raise DamroError(f"{name}: {width} x {height} is thinner than the limit of {MAX_ASPECT} to 1")
            yield picture
    except Image.DecompressionBombError:
        raise DamroError(f"{name}: larger than the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except FileNotFoundError:
        raise DamroError(f"{name}: no such image" + "; web addresses are not fetched" * ("://" in name)) from None
    except UnidentifiedImageError:
        raise DamroError(f"{name}: not an image in a known format") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise DamroError(f"{name}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _is_whole_jpeg(picture: Picture, image: Image.Image) -> bool:
    if not isinstance(picture, str | PathLike) or image.format != "JPEG":
        return False
    with as_path(picture).open("rb") as file:
        file.seek(-len(_JPEG_END), SEEK_END)
        return file.read() == _JPEG_END


def _load(image: Image.Image) -> None:
    """Pillow maps a named, uncompressed file into memory, and then reads a turned TIFF with its sides swapped."""
    name = getattr(image, "filename", "")
    image.filename = ""  # type: ignore[attr-defined]
    try:
        image.load()
    finally:
        image.filename = name  # type: ignore[attr-defined]


def _orientation(image: Image.Image) -> int:
    """EXIF's number for the turn that the pixels still need. Damaged metadata spoils no picture."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Pillow raises whatever the junk leads it to.
        return 1
    return orientation if orientation in _TURNS else 1


def _with_8_bits(levels: np.ndarray, floats: bool, is_16_bit: bool, name: str) -> Image.Image:
    """White is the lowest usual one that the levels keep to. Their type says little: `convert("I")` keeps 0 to 255."""
    if not np.isfinite(levels).all():
        raise DamroError(f"{name}: holds levels that are not numbers")
    low, high = float(levels.min()), float(levels.max())
    whites = _WHITES if floats else _WHITES[1:]
    white = next((each for each in whites if high <= each * OVERSHOOT), whites[-1])
    nearly_black = white != whites[0] and high < white / 16 and not is_16_bit
    if nearly_black or high > white * OVERSHOOT or low < white * (1 - OVERSHOOT):
        raise DamroError(f"{name}: its levels run from {low:g} to {high:g}, so white is unknown; save it with 8 bits")
    return Image.fromarray(np.clip(np.rint(levels.astype(np.float32) * (255 / white)), 0, 255).astype(np.uint8))


def _narrowed(image: Image.Image, name: str) -> Image.Image:
    """Pillow's own conversion clips at 255, which would turn a 16-bit picture white."""
    if not image.mode.startswith(("I", "F")):
        return image
    return _with_8_bits(
        np.asarray(image), image.mode == "F", image.mode.startswith("I;16") or image.format == "PPM", name
    )


def image_size(picture: Picture) -> tuple[int, int]:
    """The upright width and height. Refuses a bad picture, without decoding a JPEG that ends as it should."""
    with _opened(picture) as image:
        if not _is_whole_jpeg(picture, image):
            _load(image)
        _narrowed(image, picture_name(picture))
        return (image.height, image.width) if _orientation(image) in _QUARTER_TURNS else image.size


def read_image(picture: Picture) -> Image.Image:
    with _opened(picture) as image:
        _load(image)
        turn = _TURNS.get(_orientation(image))
        image = _narrowed(image, picture_name(picture))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        upright = image.convert("RGB") if turn is None else image.convert("RGB").transpose(turn)
        upright.info = {}  # Or its metadata would turn it again.
        return upright


def fix_frames(items: Iterable[Any]) -> Iterator[Any]:
    """Pictures, or pairs that start with one. An animation is one object that moves on, so each frame is read now."""
    frames: dict[tuple[int, int], tuple[Image.Image, Image.Image]] = {}

    def fixed(picture: Any) -> Any:
        if not (isinstance(picture, Image.Image) and getattr(picture, "is_animated", False)):
            return picture
        if (key := (id(picture), picture.tell())) not in frames:
            frames[key] = picture, read_image(picture)  # The animation is kept, so that no other takes its id.
        return frames[key][1]

    for item in items:
        yield (fixed(item[0]), *item[1:]) if isinstance(item, tuple | list) and item else fixed(item)
