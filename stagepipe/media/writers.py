"""Writers that take a clip chunk by chunk, so that no more than a chunk is ever in memory."""

import contextlib
from abc import ABC, abstractmethod
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter
from numpy.typing import NDArray

from stagepipe.errors import PayloadError
from stagepipe.protocol.jobs import FileFacts
from stagepipe.protocol.request import CodecOptions, ResolvedRequest

Frames = NDArray[np.uint8]
"""(frames, height, width, 3), RGB."""

# x264's output depends on its thread count, so that must not follow the machine or the load.
_X264_THREADS = 4
_EXACT_SCALING = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT
_BT709_MATRIX = 1


class ClipWriter(ABC):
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

    def finish(self) -> FileFacts:
        self._finish()
        nbytes = self._path.stat().st_size
        return FileFacts(width=self._width, height=self._height, num_frames=self._count, fps=self._fps, nbytes=nbytes)

    def discard(self) -> None:
        with contextlib.suppress(OSError, av.FFmpegError):
            self._close()
        self._path.unlink(missing_ok=True)

    @abstractmethod
    def _write(self, frames: Frames) -> None: ...

    @abstractmethod
    def _finish(self) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...


class Mp4Writer(ClipWriter):
    """H.264 in yuv420p, converted to and tagged as BT.709, with the index first."""

    def __init__(self, path: Path, width: int, height: int, fps: int, codec: CodecOptions) -> None:
        super().__init__(path, width, height, fps)
        if width % 2 or height % 2:
            raise PayloadError(f"media.frames: an MP4 needs even sides, got {width}x{height}")
        self._container = av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"})
        self._stream = self._container.add_stream("libx264", fps, {"crf": str(codec.crf), "preset": codec.preset})
        context = self._stream.codec_context
        context.width, context.height, context.pix_fmt = width, height, "yuv420p"
        context.colorspace, context.color_range = _BT709_MATRIX, ColorRange.MPEG
        context.color_primaries, context.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        context.thread_type, context.thread_count = "FRAME", _X264_THREADS
        self._reformatter = VideoReformatter()

    def _write(self, frames: Frames) -> None:
        for index, pixels in enumerate(frames, start=self._count):
            frame = self._reformatter.reformat(
                av.VideoFrame.from_ndarray(pixels, format="rgb24"),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=_EXACT_SCALING,
                threads=1,
            )
            frame.pts = index
            self._container.mux(self._stream.encode(frame))

    def _finish(self) -> None:
        self._container.mux(self._stream.encode(None))
        self._close()

    def _close(self) -> None:
        self._container.close()


class NpyWriter(ClipWriter):
    """Lossless. NumPy pads its header so that the first dimension can grow, which lets us rewrite it in place."""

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

    def _write_header(self) -> None:
        shape = (self._count, self._height, self._width, 3)
        np.lib.format.write_array_header_1_0(self._file, {"descr": "|u1", "fortran_order": False, "shape": shape})


def open_writer(path: Path, request: ResolvedRequest, width: int, height: int, fps: int) -> ClipWriter:
    if request.output_format == "npy":
        return NpyWriter(path, width, height, fps)
    return Mp4Writer(path, width, height, fps, request.video_codec_options)
