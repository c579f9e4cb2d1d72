import numpy as np
import pytest
from PIL import ExifTags, Image

from damro_jax import images
from damro_jax.errors import DamroError
from damro_jax.images import image_size, read_image

GREY = np.tile(np.arange(0, 240, 20, dtype=np.uint8), (8, 1))
RGB = np.stack([GREY] * 3, axis=-1)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", Image.fromarray(GREY)),
        ("palette.gif", Image.fromarray(GREY).convert("P")),
        ("opaque.png", Image.fromarray(RGB).convert("RGBA")),
        ("cmyk.tiff", Image.fromarray(RGB).convert("CMYK")),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("deep.pgm", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("float.tiff", Image.fromarray(GREY.astype(np.float32) / 255)),
    ],
)
def test_every_mode_gives_the_same_picture(name, image, tmp_path):
    image.save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), RGB)


def test_transparency_shows_white():
    assert read_image(Image.new("RGBA", (2, 2), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("name", ["turned.jpg", "turned.png", "turned.tiff"])
def test_exif_rotation_is_applied_to_pixels_and_size(name, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / name, exif=exif, **({"quality": 100} if "jpg" in name else {}))
    np.testing.assert_allclose(np.asarray(read_image(tmp_path / name), int), RGB, atol=2)
    assert image_size(tmp_path / name) == (12, 8)


@pytest.mark.parametrize("read", [read_image, image_size])
def test_bad_pictures_are_refused_by_name(read, photos, tmp_path, monkeypatch):
    (tmp_path / "cut.jpg").write_bytes(photos[0].read_bytes()[:-900])
    (tmp_path / "text.jpg").write_text("hello")
    Image.new("RGB", (900, 2)).save(tmp_path / "sliver.png")
    Image.new("RGB", (200, 200)).save(tmp_path / "large.png")
    monkeypatch.setattr(images, "MAX_PIXELS", 30_000)
    problems = {
        "absent.jpg": "no such image",
        "cut.jpg": "truncated",
        "text.jpg": "not an image",
        "sliver.png": "thinner than",
        "large.png": "larger than",
    }
    for name, problem in problems.items():
        with pytest.raises(DamroError, match=f"{name}: .*{problem}"):
            read(tmp_path / name)
