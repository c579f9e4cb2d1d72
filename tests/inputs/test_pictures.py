import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, ImageSequence

from damro_jax.inputs import pictures as images
from damro_jax.inputs.pictures import image_size, read_image
from damro_jax.support.errors import DamroError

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
        ("levels.tiff", Image.fromarray(GREY).convert("I")),
        ("levels.png", Image.fromarray(GREY.astype(np.uint16))),
        ("float-levels.tiff", Image.fromarray(GREY).convert("F")),
        ("float-deep.tiff", Image.fromarray(GREY.astype(np.float32) * 257)),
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


@pytest.mark.parametrize(("dtype", "white", "peak"), [(np.float32, 1, 1.001), (np.int32, 255, 270)])
def test_a_level_just_past_white_is_white(dtype, white, peak):
    levels = (GREY * (white / 255)).astype(dtype)
    levels[0, 0] = peak
    found = np.asarray(read_image(Image.fromarray(levels)))
    assert found[0, 0].tolist() == [255] * 3 and np.array_equal(found[1:], RGB[1:])


@pytest.mark.parametrize("read", [read_image, image_size])
@pytest.mark.parametrize("levels", [[0, 5], [-1, 1], [0, np.nan], [0, 1000]])
def test_levels_on_an_unknown_scale_are_refused(read, levels):
    with pytest.raises(DamroError, match="levels"):
        read(Image.fromarray(np.array([levels], np.float32)))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("name", "mode"), [("a.tiff", "L"), ("a.tiff", "RGBA"), ("a.tiff", "I;16"), ("a.png", "L")])
def test_every_orientation_is_applied_once(name, mode, orientation, tmp_path):
    stored = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 12), np.uint8))
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    stored.convert(mode).save(tmp_path / name, exif=stored.getexif())
    upright = ImageOps.exif_transpose(stored).convert("RGB")
    with Image.open(tmp_path / name) as opened:
        for picture in (tmp_path / name, opened, read_image(tmp_path / name)):
            assert np.array_equal(read_image(picture), upright) and image_size(picture) == upright.size


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
@pytest.mark.parametrize("junk", [b"junk", b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0\xff\xff\xff\x7f"])
def test_junk_metadata_spoils_no_picture(name, junk, tmp_path):
    Image.fromarray(RGB).save(tmp_path / name, exif=junk, lossless=True)
    assert np.array_equal(read_image(tmp_path / name), RGB) and image_size(tmp_path / name) == (12, 8)


def test_threads_show_no_warning_and_leave_none_turned_off(tmp_path, recwarn):
    cut_short = b"Exif\0\0II*\0\x08\0\0\0\x05\0"
    Image.effect_noise((300, 300), 64).save(path := tmp_path / "noise.jpg", exif=cut_short)
    before = list(warnings.filters)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(read_image, [path] * 200))
    assert warnings.filters == before
    assert not recwarn
    with pytest.warns(UserWarning, match="Corrupt EXIF"), Image.open(path) as image:
        image.getexif()


def test_each_frame_of_an_animation_is_answered(tiny, photos, tmp_path):
    first, *rest = frames = [read_image(photo).resize((40, 40)) for photo in photos[:3]]
    first.save(tmp_path / "film.png", save_all=True, append_images=rest)
    model, settings = tiny("llava"), {"max_new_tokens": 4}
    expected = model.generate(frames, "Hi", **settings)
    assert len({result.text for result in expected}) == 3
    with Image.open(tmp_path / "film.png") as film:
        assert model.generate(ImageSequence.Iterator(film), "Hi", **settings) == expected
        assert model.generate(((frame, "Hi") for frame in ImageSequence.Iterator(film)), **settings) == expected
