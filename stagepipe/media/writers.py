"""Defines the writers that take a clip chunk by chunk, so that no more than a chunk is ever in memory."""

import contextlib
from abc import ABC, abstractmethod
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter
from msgspec.structs import replace
from numpy.typing import NDArray

from stagepipe.errors import PayloadError
from stagepipe.media.fragments import LiveCopy
from stagepipe.media.pictures import encode_picture
from stagepipe.media.sound import AudioBuffer, add_track
from stagepipe.protocol.jobs import FileInfo
from stagepipe.protocol.request import CodecOptions, ResolvedRequest

Frames = NDArray[np.uint8]
"""(frames, height, width, 3), RGB."""

# x264's output depends on its thread count, so that must not follow the machine or the load.
_X264_THREADS = 4
_PIXELS_WORTH_THREADS = 2**18
"""From here on the colours are converted on threads too, since on one that takes longer than the encoding."""
_EXACT_SCALING = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT
_BT709_MATRIX = 1


class ClipWriter(ABC):
    """Takes frames in chunks, and says at the end what it wrote."""

    def __init__(self, path: Path, width: int, height: int, fps: int) -> None:
        self._path = path
        self._width, self._height, self._fps = width, height, fps
        self._count = 0

    def write(self, frames: Frames) -> None:
        if frames.shape[1:3] != (self._height, self._width):
            first = f"{self._width}x{self._height}"
            raise PayloadError(f"media.frames: a chunk of {frames.shape[2]}x{frames.shape[1]} follows one of {first}")
        self._write(np.ascontiguousarray(frames))
        self._count += len(frames)

    def finish(self, sound: AudioBuffer | None = None) -> FileInfo:
        self._finish()
        rate = self._add_sound(sound) if sound else None
        nbytes = self._path.stat().st_size
        facts = FileInfo(width=self._width, height=self._height, num_frames=self._count, fps=self._fps, nbytes=nbytes)
        return replace(facts, sample_rate=rate, channels=sound.channels) if sound and rate else facts

    def discard(self) -> None:
        with contextlib.suppress(OSError, av.FFmpegError):
            self._close()
        self._path.unlink(missing_ok=True)

    def _add_sound(self, sound: AudioBuffer) -> int | None:
        """To the closed file. Returns its sample rate there, or None if the format holds no sound."""
        return None

    @abstractmethod
    def _write(self, frames: Frames) -> None: ...

    @abstractmethod
    def _finish(self) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...


class Mp4Writer(ClipWriter):
    """Writes H.264 in yuv420p, converted to and tagged as BT.709, with the index first.

    x264 is tuned to hold no frame back, so that a live copy can be made of the very same packets.
    """

    def __init__(
        self, path: Path, width: int, height: int, fps: int, codec: CodecOptions, live: LiveCopy | None = None
    ) -> None:
        super().__init__(path, width, height, fps)
        self._live = live
        if width % 2 or height % 2:
            raise PayloadError(f"media.frames: an MP4 needs even sides, got {width}x{height}")
        self._container = av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"})
        options = {"crf": str(codec.crf), "preset": codec.preset, "tune": "zerolatency"}
        self._stream = self._container.add_stream("libx264", fps, options)
        context = self._stream.codec_context
        context.width, context.height, context.pix_fmt = width, height, "yuv420p"
        context.colorspace, context.color_range = _BT709_MATRIX, ColorRange.MPEG
        context.color_primaries, context.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        context.thread_type, context.thread_count = "SLICE", _X264_THREADS
        self._reformatter = VideoReformatter()
        self._colour_threads = _X264_THREADS if width * height >= _PIXELS_WORTH_THREADS else 1

    def _write(self, frames: Frames) -> None:
        for index, pixels in enumerate(frames, start=self._count):
            frame = self._reformatter.reformat(
                av.VideoFrame.from_ndarray(pixels, format="rgb24"),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=_EXACT_SCALING,
                threads=self._colour_threads,
            )
            frame.pts = index
            self._encode(frame)
        if self._live:
            self._live.report()

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            if self._live:
                self._live.add(self._stream, packet)
            self._container.mux(packet)

    def _finish(self) -> None:
        self._encode(None)
        if self._live:
            self._live.end_sound(Fraction(self._count, self._fps))
        self._close()
        if self._live:
            self._live.report()

    def _add_sound(self, sound: AudioBuffer) -> int:
        return add_track(self._path, sound, Fraction(self._count, self._fps))

    def _close(self) -> None:
        try:
            self._container.close()
        finally:
            if self._live:
                self._live.close()


class NpyWriter(ClipWriter):
    """Writes the frames losslessly.

    NumPy pads its header so that the first dimension can grow, which lets us rewrite it in place.
    """

    def __init__(self, path: Path, width: int, height: int, fps: int) -> None:
        super().__init__(path, width, height, fps)
        self._file = path.open("wb")
        self._write_header()

    def _write(self, frames: Frames) -> None:
        self._file.write(frames.data)

    def _finish(self) -> None:
        self._file.seek(0)
        self._write_header()
        self._close()

    def _close(self) -> None:
        self._file.close()

    def _add_sound(self, sound: AudioBuffer) -> int:
        """A second array, which a second `numpy.load` on the open file returns."""
        with self._path.open("ab") as file:
            np.save(file, sound.samples())
        return sound.rate

    def _write_header(self) -> None:
        shape = (self._count, self._height, self._width, 3)
        np.lib.format.write_array_header_1_0(self._file, {"descr": "|u1", "fortran_order": False, "shape": shape})


class PictureWriter(ClipWriter):
    """Writes one frame as a still picture."""

    def __init__(self, path: Path, width: int, height: int, fps: int, request: ResolvedRequest) -> None:
        super().__init__(path, width, height, fps)
        self._request = request

    def _write(self, frames: Frames) -> None:
        if self._count + len(frames) != 1:
            raise PayloadError("media.frames: an image must be exactly one frame")
        self._path.write_bytes(encode_picture(frames[0], self._request.output_format, self._request.output_compression))

    def _finish(self) -> None:
        pass

    def _close(self) -> None:
        pass


def open_writer(
    path: Path, request: ResolvedRequest, width: int, height: int, fps: int, live: LiveCopy | None
) -> ClipWriter:
    if request.modality == "image":
        return PictureWriter(path, width, height, fps, request)
    if request.output_format == "npy":
        return NpyWriter(path, width, height, fps)
    return Mp4Writer(path, width, height, fps, request.video_codec_options, live)
