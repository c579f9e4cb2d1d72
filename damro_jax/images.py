"""Reading pictures: any mode and orientation in, upright 8-bit RGB out."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import SEEK_END, PathLike

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from damro_jax.errors import DamroError
from damro_jax.files import as_path
from damro_jax.requests import Picture

MAX_PIXELS = 80_000_000
# Resizing goes by the short side, so a sliver would grow without bound.
MAX_ASPECT = 200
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
                with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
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


def image_size(picture: Picture) -> tuple[int, int]:
    """The upright width and height. Refuses a truncated file, without decoding a JPEG that ends as it should."""
    with _opened(picture) as image:
        if not _is_whole_jpeg(picture, image):
            image.load()
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return (image.height, image.width) if turned else image.size


def read_image(picture: Picture) -> Image.Image:
    with _opened(picture) as image:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):
            # Pillow's own conversion clips at 255, which would turn a 16-bit picture white.
            levels = np.asarray(image, np.float32)
            white = 65535 if image.mode.startswith("I") else 1 if levels.max() <= 1 else 255
            image = Image.fromarray(np.clip(np.rint(levels * (255 / white)), 0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
