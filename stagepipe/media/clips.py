"""Decodes an uploaded clip. Only workers and the probe's child process do so, never the front process."""

import contextlib
import io
import math
from collections.abc import Iterator
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from stagepipe.media.sound import Samples

_DEMUXERS = {
    **dict.fromkeys([(4, b"ftyp"), (4, b"moov"), (4, b"mdat"), (4, b"wide"), (4, b"free")], "mp4"),
    (0, b"\x1a\x45\xdf\xa3"): "matroska",
    (8, b"AVI "): "avi",
    (0, b"GIF8"): "gif",
    (0, b"\x93NUMPY"): "npy",
}
"""By the offset and bytes that mark each. FFmpeg is never left to guess, as it would also follow a playlist."""
_EXACT_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.BITEXACT
_LARGEST_STRETCH = 4
_MOST_KEPT_BYTES = 2**29
_HIGHEST_RATE = 48_000

Pixels = NDArray[np.uint8]
"""(height, width, 3), RGB."""


def clip_format(data: bytes) -> str | None:
    return next((name for (offset, mark), name in _DEMUXERS.items() if data.startswith(mark, offset)), None)


class ClipReader:
    """Reads a clip's frames and sound from its bytes, from the start each time."""

    def __init__(self, data: bytes, max_pixels: int | None = None) -> None:
        self._data = data
        self._format = clip_format(data)
        # Decoders count the padding around a frame too, so the exact limit is the caller's to check.
        self._options = {"max_pixels": str(min(2 * max_pixels + 2**16, 2**31 - 1))} if max_pixels else {}

    def fps(self) -> float | None:
        """By the frames' own times, because a screen recording's header gives only its highest rate."""
        if self._format == "npy":
            return None
        with self._opened() as container:
            stream = container.streams.video[0]
            stated = float(stream.average_rate or stream.guessed_rate or 0)
            times = [packet.pts * packet.time_base for packet in container.demux(stream) if packet.pts is not None]
        span = max(times) - min(times) if times else 0
        is_as_stated = not span or (stated and abs(span - (len(times) - 1) / stated) < 1 / stated)
        return (stated or None) if is_as_stated else float((len(times) - 1) / span)

    def stored_size(self) -> tuple[int, int]:
        """It comes from the header, with no frame decoded."""
        if self._format == "npy":
            height, width = self._array()[0].shape[1:3]
            return width, height
        with self._opened() as container:
            return container.streams.video[0].width, container.streams.video[0].height

    def has_sound(self) -> bool:
        if self._format == "npy":
            return self._array()[1] < len(self._data)
        with self._opened() as container:
            return bool(container.streams.audio)

    def frames(self) -> Iterator[Pixels]:
        """Upright, with square pixels, and all of the first one's size."""
        if self._format == "npy":
            yield from self._array()[0]
            return
        with self._opened() as container:
            stream, reformatter, size = container.streams.video[0], VideoReformatter(), None
            stream.codec_context.options = dict(self._options)
            stretch = min(max(stream.sample_aspect_ratio or 1, Fraction(1, _LARGEST_STRETCH)), _LARGEST_STRETCH)
            for frame in container.decode(stream):
                size = size or (max(round(frame.width * stretch), 1), frame.height, _display_matrix(frame))
                rgb = reformatter.reformat(frame, size[0], size[1], "rgb24", interpolation=_EXACT_SCALING, threads=1)
                yield _as_shown(np.asarray(rgb.to_ndarray(), np.uint8), *size[2])

    def pictures(self, count: int, width: int, height: int) -> list[Image.Image]:
        """The first frames. If they would take much memory, they are shrunk until they just cover the given size."""
        pictures = []
        for _, pixels in zip(range(count), self.frames(), strict=False):
            picture = Image.fromarray(pixels)
            scale = max(width / picture.width, height / picture.height)
            if scale < 1 and count * pixels.nbytes > _MOST_KEPT_BYTES:
                size = math.ceil(picture.width * scale), math.ceil(picture.height * scale)
                picture = picture.resize(size, Image.Resampling.LANCZOS)
            pictures.append(picture)
        return pictures

    def sound_format(self) -> tuple[int, int] | None:
        """The rate and the channels, at most two, in which its sound is best kept."""
        if self._format == "npy" or not self.has_sound():
            return None
        with self._opened() as container:
            stream = container.streams.audio[0]
            return min(stream.rate, _HIGHEST_RATE), min(stream.channels, 2)

    def sound(self, rate: int, channels: int, seconds: Fraction) -> Samples:
        """Cut, or filled with silence, to that length."""
        samples, filled = np.zeros((channels, round(seconds * rate)), np.float32), 0
        for piece in self.sound_pieces(rate, channels) if self.sound_format() else ():
            kept = piece[:, : samples.shape[1] - filled]
            samples[:, filled : filled + kept.shape[1]] = kept
            if (filled := filled + kept.shape[1]) == samples.shape[1]:
                break
        return samples.clip(-1, 1, out=samples)

    def sound_pieces(self, rate: int, channels: int) -> Iterator[Samples]:
        resampler = av.AudioResampler("fltp", "mono" if channels == 1 else "stereo", rate)
        with self._opened() as container:
            sound, pictures = container.streams.audio[0], container.streams.video[0]
            sound_at, pictures_at = ((one.start_time or 0) * (one.time_base or 0) for one in (sound, pictures))
            if sound_at > pictures_at:
                silence = round((sound_at - pictures_at) * rate)
                yield np.broadcast_to(np.float32(0), (channels, silence))
            for frame in container.decode(sound):
                yield from (np.asarray(piece.to_ndarray(), np.float32) for piece in resampler.resample(frame))
            yield from (np.asarray(piece.to_ndarray(), np.float32) for piece in resampler.resample(None))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[InputContainer]:
        if self._format is None:
            raise ValueError("its format is not known")
        no_other_files = {"protocol_whitelist": "none"}
        file = io.BytesIO(self._data)
        with av.open(file, "r", self._format, self._options, no_other_files, metadata_errors="ignore") as container:
            if not container.streams.video:
                raise ValueError("it has no pictures")
            yield container

    def _array(self) -> tuple[Pixels, int]:
        """The frames as a view, and the offset of their end."""
        file = io.BytesIO(self._data)
        if np.lib.format.read_magic(file) != (1, 0):
            raise ValueError("only version 1.0 of the .npy format is read")
        shape, is_transposed, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype != np.uint8 or len(shape) != 4 or shape[3] != 3 or min(shape) < 1:
            raise ValueError(f"expected uint8 of shape (frames, height, width, 3), got {dtype} of shape {shape}")
        flat = np.frombuffer(self._data, np.uint8, math.prod(shape), file.tell())
        return flat.reshape(shape, order="F" if is_transposed else "C"), file.tell() + flat.size


def _display_matrix(frame: av.VideoFrame) -> list[int]:
    """The part that turns and mirrors: a pixel at (x, y) is shown at (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].tolist() if matrix else [1, 0, 0, 1]


def _as_shown(pixels: Pixels, a: int, b: int, c: int, d: int) -> Pixels:
    across, down = a, d
    if abs(b) > abs(a):
        pixels, across, down = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
