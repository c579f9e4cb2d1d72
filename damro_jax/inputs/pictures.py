"""Reading pictures: any mode and orientation in, upright 8-bit RGB out."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from os import SEEK_END, PathLike
from typing import Any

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


def picture_name(picture: Picture) -> str:
    return (getattr(picture, "filename", "") or "the image") if isinstance(picture, Image.Image) else str(picture)


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    if not isinstance(picture, str | PathLike | Image.Image):
        raise DamroError(f"an image must be a path or a PIL image, not {type(picture).__name__}")
    name = picture_name(picture)
    try:
        with ExitStack() as stack:
            if not isinstance(picture, Image.Image):
                with warnings.catch_warnings(action="ignore"):
                    picture = stack.enter_context(Image.open(as_path(picture)))
            width, height = picture.size
            if width * height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if not 0 < max(width, height) <= MAX_ASPECT * min(width, height):
                raise DamroError(f"{name}: {width} x {height} is thinner than the limit of {MAX_ASPECT} to 1")
            yield picture
    except Image.DecompressionBombError:
        raise DamroError(f"{name}: larger than the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except FileNotFoundError:
        raise DamroError(f"{name}: no such image") from None
    except UnidentifiedImageError:
        raise DamroError(f"{name}: not an image in a known format") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise DamroError(f"{name}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _is_whole_jpeg(picture: Picture, image: Image.Image) -> bool:
    if isinstance(picture, Image.Image) or image.format != "JPEG":
        return False
    with as_path(picture).open("rb") as file:
        file.seek(-len(_JPEG_END), SEEK_END)
        return file.read() == _JPEG_END


def _load(image: Image.Image) -> None:
    """Pillow maps a named, uncompressed file into memory, and then reads a turned TIFF with its sides swapped."""
    name = getattr(image, "filename", "")
    image.filename = ""  # type: ignore[attr-defined]
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of damaged metadata.
            image.load()
    finally:
        image.filename = name  # type: ignore[attr-defined]


def _orientation(image: Image.Image) -> int:
    """EXIF's number for the turn that the pixels still need. Damaged metadata spoils no picture."""
    try:
        with warnings.catch_warnings(action="ignore"):
            orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Pillow raises whatever the junk leads it to.
        return 1
    return orientation if orientation in _TURNS else 1


def _white_level(image: Image.Image, levels: np.ndarray, name: str) -> int:
    """The lowest usual white that the picture keeps to. Its mode says little: `convert("I")` keeps 0 to 255."""
    if not np.isfinite(levels).all():
        raise DamroError(f"{name}: holds levels that are not numbers")
    low, high = levels.min(), levels.max()
    whites = _WHITES if image.mode == "F" else _WHITES[1:]
    white = next((each for each in whites if high <= each * OVERSHOOT), whites[-1])
    is_16_bit = image.mode.startswith("I;16") or image.format == "PPM"
    nearly_black = white != whites[0] and high < white / 16 and not is_16_bit
    if nearly_black or high > white * OVERSHOOT or low < white * (1 - OVERSHOOT):
        raise DamroError(f"{name}: its levels run from {low:g} to {high:g}, so white is unknown; save it with 8 bits")
    return white


def image_size(picture: Picture) -> tuple[int, int]:
    """The upright width and height. Refuses a bad picture, without decoding a JPEG that ends as it should."""
    with _opened(picture) as image:
        if not _is_whole_jpeg(picture, image):
            _load(image)
        if image.mode.startswith(("I", "F")):
            _white_level(image, np.asarray(image), picture_name(picture))
        return (image.height, image.width) if _orientation(image) in _QUARTER_TURNS else image.size


def read_image(picture: Picture) -> Image.Image:
    with _opened(picture) as image:
        _load(image)
        turn = _TURNS.get(_orientation(image))
        if image.mode.startswith(("I", "F")):
            # Pillow's own conversion clips at 255, which would turn a 16-bit picture white.
            levels = np.asarray(image, np.float32)
            levels = levels * (255 / _white_level(image, levels, picture_name(picture)))
            image = Image.fromarray(np.clip(np.rint(levels), 0, 255).astype(np.uint8))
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
