"""A picture as people really save it decodes as a viewer shows it."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from stagepipe import RequestError
from stagepipe.media.uploads import decode_image, inspect_image, is_image
from tests.support.stock import levels_apart

QUADRANTS = np.array([[(200, 30, 30), (30, 200, 30)], [(30, 30, 200), (255, 255, 255)]], np.uint8)
UPRIGHT = Image.fromarray(QUADRANTS.repeat(16, axis=0).repeat(32, axis=1))


def on_its_side(kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return UPRIGHT.transpose(Image.Transpose.ROTATE_90), kind, {"exif": exif, "quality": 98}


def with_clear_corner(mode):
    """The white corner is really black, but transparent."""
    pixels = np.array(UPRIGHT.convert("RGBA"))
    pixels[16:, 32:] = 0
    return Image.fromarray(pixels).quantize() if mode == "P" else Image.fromarray(pixels)


BROKEN_EXIF = PngImagePlugin.PngInfo()
BROKEN_EXIF.add_text("exif", "hello", zip=True)
CASES = {
    "broken EXIF": (UPRIGHT, "PNG", {"pnginfo": BROKEN_EXIF}),
    "JPEG with EXIF rotation": on_its_side("JPEG"),
    "PNG with EXIF rotation": on_its_side("PNG"),
    "WebP with EXIF rotation": on_its_side("WEBP"),
    "AVIF with rotation": on_its_side("AVIF"),
    "TIFF with rotation": (on_its_side("TIFF")[0], "TIFF", {"tiffinfo": {ExifTags.Base.Orientation: 6}}),
    "GIF": (UPRIGHT, "GIF", {}),
    "BMP": (UPRIGHT, "BMP", {}),
    "progressive JPEG": (UPRIGHT, "JPEG", {"progressive": True, "quality": 98}),
    "a phone's multi-picture JPEG": (UPRIGHT, "MPO", {"save_all": True, "append_images": [UPRIGHT], "quality": 98}),
    "CMYK": (UPRIGHT.convert("CMYK"), "JPEG", {"quality": 98}),
    "RGBA": (with_clear_corner("RGBA"), "PNG", {}),
    "palette transparency": (with_clear_corner("P"), "PNG", {}),
    "WebP with alpha": (with_clear_corner("RGBA"), "WEBP", {"lossless": True}),
    "colour profile": (
        UPRIGHT,
        "PNG",
        {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()},
    ),
    "broken colour profile": (UPRIGHT, "PNG", {"icc_profile": b"not one"}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_comes_out_upright_and_rgb(tmp_path, case):
    image, kind, options = CASES[case]
    image.save(path := tmp_path / "upload", kind, **options)
    assert_is_upright(path)


def test_a_phones_heic_comes_out_upright():
    """The file is UPRIGHT on its side, with a rotation. The decoder that is installed cannot write one."""
    assert_is_upright(Path(__file__).with_name("on_its_side.heic"))


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_needs_no_end_marker(tmp_path, progressive):
    UPRIGHT.save(path := tmp_path / "upload", "JPEG", progressive=progressive, quality=98)
    whole = decode_image(path)
    path.write_bytes(path.read_bytes()[:-2])
    assert_is_upright(path)
    assert decode_image(path).tobytes() == whole.tobytes()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP"])
def test_a_file_that_is_cut_short_is_refused(kind):
    Image.effect_noise((128, 128), 50).convert("RGB").save(file := io.BytesIO(), kind)
    with pytest.raises(RequestError, match=r"truncated|not a whole"):
        inspect_image(file.getvalue()[: file.tell() * 3 // 4], 10**6)


def test_text_that_begins_like_a_picture_is_text():
    assert not any(map(is_image, [b"BMW on a road", b"GIF89a of a cat", b"P1 2 2 racing"]))


def assert_is_upright(path):
    decoded = decode_image(path)
    assert is_image(path.read_bytes())
    assert inspect_image(path.read_bytes(), 10**6) == decoded.size == (64, 32)
    assert levels_apart(np.asarray(decoded)[8::16, 16::32], QUADRANTS) <= 4


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_agrees_with_pillow(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    UPRIGHT.save(path := tmp_path / "upload", "PNG", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(path))
    assert (decode_image(path).tobytes(), inspect_image(path.read_bytes(), 10**6)) == (
        expected.tobytes(),
        expected.size,
    )


def test_sixteen_bit_grey_keeps_its_shades(tmp_path):
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save(tmp_path / "upload", "PNG")
    assert np.asarray(decode_image(tmp_path / "upload")).tolist() == [[[0] * 3, [100] * 3, [255] * 3]]
