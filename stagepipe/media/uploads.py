"""Checks uploaded pictures cheaply at admission, and decodes them in the worker as a viewer would show them."""

import io
import struct
from pathlib import Path

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from stagepipe.errors import RequestError

pi_heif.register_heif_opener()

_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF")
"""Those that viewers open. Pillow knows more, one of which runs another program."""
_NOT_DECODED_HERE = ("WEBP", "AVIF", "HEIF", "TIFF")
"""Decoding one can take many times its picture's memory, so a worker finds any damage past the headers."""
_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_DAMAGED = (OSError, SyntaxError, ValueError, EOFError, LookupError, TypeError, RuntimeError, struct.error)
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
_PARAM = "input_reference"


def is_image(data: bytes) -> bool:
    """Text has no zero bytes, so a prompt is never taken for a picture."""
    try:
        return b"\0" in data and bool(_open(data))
    except UnidentifiedImageError:
        return False
    except (*_DAMAGED, Image.DecompressionBombError):
        return True


def image_bytes(image: object, param: str = _PARAM) -> object:
    """A path or a PIL image as a file's bytes. Anything else is left for the request's schema to judge."""
    if isinstance(image, Image.Image):
        image.save(file := io.BytesIO(), "JPEG" if image.mode == "CMYK" else "PNG", exif=image.getexif(), quality=100)
        return file.getvalue()
    try:
        return Path(image).read_bytes() if isinstance(image, str | Path) else image
    except OSError as error:
        raise _refusal(f"cannot read {image}: {error.strerror}", param) from None


def inspect_image(data: bytes, max_pixels: int, param: str = _PARAM) -> tuple[int, int]:
    """The upright size of a whole, allowed image. It decodes as little as the format allows."""
    too_large = f"is too large; the limit is {max_pixels} pixels (limits.max_image_pixels)"
    try:
        with _open(data) as image:
            width, height = image.size
            if width * height > max_pixels:
                raise _refusal(f"an image of {width}x{height} {too_large}", param)
            orientation = _orientation(image)
            if image.format == "PNG":
                image.verify()
            elif image.format not in _NOT_DECODED_HERE:
                image.draft(None, (1, 1))
                image.load()
    except UnidentifiedImageError:
        raise _refusal("is not a whole PNG, JPEG, WebP, HEIC, AVIF, GIF, BMP or TIFF image", param) from None
    except Image.DecompressionBombError:
        raise _refusal(f"the image {too_large}", param) from None
    except _DAMAGED as error:
        raise _refusal(f"the image is truncated or damaged ({error})", param) from None
    return (height, width) if orientation in _QUARTER_TURNS else (width, height)


def is_transparent(data: bytes) -> bool:
    """Whether any pixel is less than opaque. Many programs save an alpha channel that is not used."""
    try:
        with _open(data) as image:
            return _alpha_of(image) is not None
    except _DAMAGED as error:
        raise _refusal(f"the image is truncated or damaged ({error})") from None


def decode_image(path: Path, param: str = _PARAM) -> Image.Image:
    """Upright sRGB, with anything transparent laid over white."""
    data = path.read_bytes()
    try:
        image, profile = _upright(data)
        alpha, colours = _alpha_of(image), _to_srgb(image, profile)
    except _DAMAGED as error:
        raise _refusal(f"the image is truncated or damaged ({error})", param) from None
    return Image.composite(colours, Image.new("RGB", image.size, "white"), alpha) if alpha else colours


def decode_mask(data: bytes) -> Image.Image:
    """Upright grey, in which white means repaint: where the file is transparent or, if it is opaque, white."""
    try:
        image, _ = _upright(data)
        return ImageOps.invert(alpha) if (alpha := _alpha_of(image)) else _to_srgb(image, None).convert("L")
    except _DAMAGED as error:
        raise _refusal(f"the image is truncated or damaged ({error})", "mask") from None


def crop_to_aspect(image: Image.Image, width: int, height: int) -> Image.Image:
    kept_width = max(min(image.width, round(image.height * width / height)), 1)
    kept_height = max(min(image.height, round(image.width * height / width)), 1)
    left, top = (image.width - kept_width) // 2, (image.height - kept_height) // 2
    return image.crop((left, top, left + kept_width, top + kept_height))


def _open(data: bytes) -> Image.Image:
    """Some cameras leave out a JPEG's end marker, past which the decoder reads."""
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if not data.startswith(_JPEG_START) or data.endswith(_JPEG_END):
        return image
    # With the marker, any file that was cut short would pass. Only a progressive one cannot be read without it.
    ending = _JPEG_END if image.info.get("progressive") else bytes(16)
    return Image.open(io.BytesIO(data + ending), formats=_FORMATS)


def _upright(data: bytes) -> tuple[Image.Image, bytes | None]:
    """The picture, with 8 bits a channel, and its colour profile."""
    with _open(data) as opened:
        turn = _TURNS.get(_orientation(opened))
        image = opened.copy() if turn is None else opened.transpose(turn)
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    return image, profile


def _alpha_of(image: Image.Image) -> Image.Image | None:
    """None if every pixel is opaque."""
    if not image.has_transparency_data:
        return None
    alpha = (image if image.mode == "RGBA" else image.convert("RGBA")).getchannel("A")
    return None if alpha.getextrema() == (255, 255) else alpha


def _orientation(image: Image.Image) -> int:
    """Viewers ignore EXIF that they cannot read. PNG's own getexif() would decode the picture to look for more."""
    if image.format == "TIFF":  # Pillow turns it by itself.
        return 1
    try:
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except _DAMAGED:
        return 1


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGBA").convert("RGB")
    if profile:
        try:
            source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
        except (OSError, ImageCms.PyCMSError):
            pass  # Viewers, too, show an image whose profile they cannot use.
    return image.convert("RGB")


def _refusal(problem: str, param: str = _PARAM) -> RequestError:
    return RequestError(f"{param}: {problem}", param=param, code="invalid_image")
