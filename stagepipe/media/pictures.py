"""Makes still pictures: image results, previews, and a clip's thumbnail and spritesheet."""

import io
import math
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

_THUMBNAIL_SIDE = 640
_SPRITE_SIDE = 160
_MOST_SPRITES = 100


def encode_picture(pixels: NDArray[np.uint8], output_format: str, quality: int = 90) -> bytes:
    file = io.BytesIO()
    if output_format == "npy":
        np.save(file, pixels)
    else:
        Image.fromarray(pixels).save(file, output_format, quality=quality)
    return file.getvalue()


def enlarge(png: bytes, width: int, height: int, output_format: str) -> bytes:
    with Image.open(io.BytesIO(png), formats=["PNG"]) as small:
        return encode_picture(np.asarray(small.resize((width, height), Image.Resampling.BICUBIC)), output_format)


def thumbnail(clip: Path, num_frames: int) -> bytes:
    """The middle frame, as WebP. A still picture is a clip of one frame."""
    (frame,) = _frames(clip, range(num_frames // 2, num_frames // 2 + 1), _THUMBNAIL_SIDE)
    return encode_picture(np.asarray(frame), "webp")


def spritesheet(clip: Path, num_frames: int) -> bytes:
    """Evenly spaced frames in a square grid, row by row, as JPEG."""
    sprites = list(_frames(clip, range(0, num_frames, math.ceil(num_frames / _MOST_SPRITES)), _SPRITE_SIDE))
    columns, (width, height) = math.ceil(math.sqrt(len(sprites))), sprites[0].size
    sheet = Image.new("RGB", (columns * width, math.ceil(len(sprites) / columns) * height))
    for index, sprite in enumerate(sprites):
        sheet.paste(sprite, (index % columns * width, index // columns * height))
    return encode_picture(np.asarray(sheet), "jpeg")


def _frames(clip: Path, wanted: range, longest_side: int) -> Iterator[Image.Image]:
    for pixels in _read(clip, wanted):
        frame = Image.fromarray(pixels)
        frame.thumbnail((longest_side, longest_side))
        yield frame


def _read(clip: Path, wanted: range) -> Iterator[NDArray[np.uint8]]:
    if clip.suffix == ".npy":
        frames = np.load(clip, mmap_mode="r")
        yield from (np.array(frames if frames.ndim == 3 else frames[index]) for index in wanted)
        return
    if clip.suffix != ".mp4":
        with Image.open(clip) as picture:
            yield np.asarray(picture)
        return
    with av.open(str(clip), format="mp4") as container:
        for index, frame in zip(range(wanted.stop), container.decode(video=0), strict=False):
            if index in wanted:
                yield np.asarray(frame.to_ndarray(format="rgb24"), np.uint8)
