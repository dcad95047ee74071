"""Raises a clip's frame rate with FFmpeg's motion-compensated filter, which needs no weights."""

from collections import deque
from fractions import Fraction
from typing import Annotated, Literal

import av
import av.filter
import numpy as np
import torch
from msgspec import Meta, Struct, field, structs

from stagepipe.errors import PayloadError
from stagepipe.media.writers import Frames
from stagepipe.payload.types import OmniPayload
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages.base import Job, Stage

_SMALLEST_SIDE = 32
_LARGEST_FACTOR = 8
_SOUND_BYTES_PER_S = 2 * 48_000 * torch.float32.itemsize
# The filter works in YUV. A coarser conversion shifts dark colours in every new frame, which flickers.
_EXACT = "flags=accurate_rnd+full_chroma_int+full_chroma_inp+bitexact"


class Method(Struct, frozen=True):
    """Holds the settings of the `minterpolate` filter, under its own names."""

    mi_mode: Literal["mci", "blend"] = "mci"
    mc_mode: Literal["obmc", "aobmc"] = "obmc"
    me_mode: Literal["bidir", "bilat"] = "bidir"
    me: Literal["esa", "tss", "tdls", "ntss", "fss", "ds", "hexbs", "epzs", "umh"] = "epzs"
    search_param: Annotated[int, Meta(ge=4, le=256)] = 32


class InterpolatorOptions(Struct, frozen=True):
    """Holds the interpolator's options."""

    interpolators: Annotated[dict[str, Method], Meta(min_length=1)] = field(
        default_factory=lambda: {"motion": Method()}
    )


class Interpolator(Stage):
    """N frames become (N - 1) * 2**exp + 1. One filter lasts for the whole clip, so chunks leave no seam."""

    role = "other"
    Options = InterpolatorOptions
    allows_previews = True
    only_if = "enable_frame_interpolation"

    def offers(self) -> dict[str, tuple[str, ...]]:
        names = tuple(self.context.options.interpolators)
        return {"enable_frame_interpolation": (), "frame_interpolation_model_path": names}

    def output_size(self) -> SizeRule:
        return SizeRule(fixed=2**20, per_pixel_and_frame=3 * _LARGEST_FACTOR, per_second=_SOUND_BYTES_PER_S)

    def run(self, job: Job, payload: OmniPayload) -> OmniPayload | None:
        """Sound and actions are passed on in the chunk that brought them, even if it frees no frame."""
        media, factor = payload.media, 2**job.request.frame_interpolation_exp
        frames = [] if media.frames is None else list(media.frames.cpu().numpy())
        if frames and "filter" not in job.scratch:
            methods = self.context.options.interpolators
            method = methods[job.request.frame_interpolation_model_path or next(iter(methods))]
            height, width, _ = frames[0].shape
            job.scratch.update(filter=_Filter(method, factor, width, height), fps=media.fps or job.request.fps)
        if "filter" in job.scratch:
            ready = torch.from_numpy(job.scratch["filter"].feed(frames, payload.meta.last_chunk))
            media = structs.replace(media, frames=ready, fps=job.scratch["fps"] * factor)
        elif payload.meta.last_chunk:
            raise PayloadError("media.frames is missing; a decoder must come first")
        if (media.frames is None or not len(media.frames)) and media.audio is None and payload.action is None:
            return None
        return OmniPayload(media=media, action=payload.action)


class _Filter:
    """Runs one clip through FFmpeg's filter graph."""

    def __init__(self, method: Method, factor: int, width: int, height: int) -> None:
        self._factor, self._width, self._height = factor, width, height
        self._padding = ((0, max(_SMALLEST_SIDE - height, 0)), (0, max(_SMALLEST_SIDE - width, 0)), (0, 0))
        self._originals: deque[Frames] = deque()
        self._pushed = self._pulled = 0
        settings = {name: str(getattr(method, name)) for name in method.__struct_fields__}
        size = f"{max(width, _SMALLEST_SIDE)}x{max(height, _SMALLEST_SIDE)}"
        self._graph = graph = av.filter.Graph()
        graph.link_nodes(
            graph.add("buffer", video_size=size, pix_fmt="rgb24", time_base="1/1", pixel_aspect="1/1"),
            graph.add("scale", f"out_range=full:{_EXACT}"),
            graph.add("format", "yuv444p"),
            graph.add("minterpolate", fps=str(factor), scd="none", **settings),
            graph.add("scale", f"in_range=full:{_EXACT}"),
            graph.add("format", "rgb24"),
            graph.add("buffersink"),
        ).configure()

    def feed(self, frames: list[Frames], is_last: bool) -> Frames:
        self._originals.extend(frames)
        ready = [made for frame in frames for made in self._push(frame)]
        if is_last:
            # The filter holds back the last interval until it has seen a frame beyond it.
            total = (self._pushed - 1) * self._factor + 1
            last = self._originals[-1]
            while self._pulled < total - 1:
                ready += self._push(last, until=total - 1)
            ready.append(last)
        return np.stack(ready) if ready else np.zeros((0, self._height, self._width, 3), np.uint8)

    def _push(self, pixels: Frames, until: int | None = None) -> list[Frames]:
        frame = av.VideoFrame.from_ndarray(np.pad(pixels, self._padding, mode="edge"), format="rgb24")
        frame.pts, frame.time_base = self._pushed, Fraction(1)
        self._pushed += 1
        self._graph.vpush(frame)
        made = []
        # The newest original is kept back, so that the last chunk is never empty.
        while self._pulled < (until or (self._pushed - 1) * self._factor):
            try:
                between = np.asarray(self._graph.vpull().to_ndarray(), np.uint8)[: self._height, : self._width]
            except BlockingIOError:
                break
            # The clip's own frames are passed on as they came, not by way of YUV.
            made.append(between if self._pulled % self._factor else self._originals.popleft())
            self._pulled += 1
        return made
