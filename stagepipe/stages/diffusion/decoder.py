"""Decodes latents to uint8 frames, in one call of the VAE."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal

import torch
from msgspec import Meta, Struct

from stagepipe.errors import PayloadError
from stagepipe.payload.types import Media, OmniPayload
from stagepipe.protocol.memory import Measure
from stagepipe.protocol.rules import SizeRule
from stagepipe.schema import FieldError
from stagepipe.stages.base import Job, Stage, StageContext
from stagepipe.stages.diffusion import internals, previews
from stagepipe.stages.diffusion.pixels import checked_frames
from stagepipe.stages.loading.components import Component

VaeDtype = Literal["float32", "bfloat16", "float16"]

_LARGEST_TILE = 256
_COPIES_WHILE_TILING = 4
"""Diffusers holds the overlapping tiles, their blended rows, and the joined result."""


class DecoderOptions(Struct, frozen=True):
    """Holds the options of every picture decoder."""

    vae_dtype: VaeDtype | None = None
    vae_tile: Annotated[int, Meta(ge=1, le=8192)] | None = None
    """The side of a tile, in pixels."""


class Tiling:
    """Decides the tiles in which a job is decoded: those of the options, or smaller ones after a lack of memory."""

    def __init__(self, side: int | None, spatial_ratio: int) -> None:
        self._side, self._spatial_ratio = side, spatial_ratio
        self._unit = 4 * spatial_ratio  # Tiles overlap by a quarter, in whole latent pixels.
        if side and side % self._unit:
            raise FieldError(("options", "vae_tile"), f"must be a multiple of {self._unit} for this model, got {side}")
        self.measure = Measure("decode in tiles", {"vae_tile": max(_LARGEST_TILE // self._unit, 1) * self._unit})

    def side_for(self, job: Job) -> int | None:
        side = max(job.request.width, job.request.height)
        configured = self._side if self._side and self._side < side else None
        if not job.low_memory:
            return configured
        return max(min((configured or side) // 2, _LARGEST_TILE) // self._unit, 1) * self._unit

    @contextmanager
    def applied(self, vae: Any, job: Job) -> Iterator[None]:
        with internals.decoding(vae, self.side_for(job), self._spatial_ratio):
            yield
        if job.low_memory:
            made = "image" if job.request.modality == "image" else "clip"
            job.warn(f"the VAE ran out of memory, so the {made} was decoded in tiles, which changes it slightly")

    @contextmanager
    def one_tile_of(self, job: Job, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Iterator[Job]:
        """All of a tiled decode would take minutes to trace, so one tile is decoded while the others are held."""
        request, tile = job.request, self.side_for(job)
        copies = (_COPIES_WHILE_TILING if tile else 0, 3, request.num_frames, request.height, request.width)
        held = torch.empty(copies, dtype=dtype, device=device)
        yield with_shape(job, tile, tile, request.num_frames) if tile else job
        del held


class PictureDecoder(Stage):
    """Decodes latents with a VAE. A family passes its VAE's shape to `__init__`, and gives `decode`."""

    role = "decoder"
    Options: ClassVar[type[Struct]] = DecoderOptions
    time_share = 0.1
    recommended_dtype = torch.bfloat16

    def __init__(self, context: StageContext, channels: int, spatial_ratio: int, temporal_ratio: int = 1) -> None:
        super().__init__(context)
        self._component = Component(context, "vae", self.recommended_dtype, dtype=context.options.vae_dtype)
        self._channels, self._spatial_ratio, self._temporal_ratio = channels, spatial_ratio, temporal_ratio
        self._tiling = Tiling(context.options.vae_tile, spatial_ratio)

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        """The denoiser's (n, channels, frames, height, width) to (n, 3, frames, height, width) in -1..1."""
        raise NotImplementedError

    def output_size(self) -> SizeRule:
        return SizeRule(per_pixel_and_frame=3)

    def components(self) -> tuple[str, ...]:
        return ("vae",)

    def weight_bytes(self) -> int:
        return self._component.weight_bytes(without="encoder")

    def load(self) -> None:
        self._vae = self._component.load(without="encoder", prepare=self.prepare)

    def prepare(self, vae: Any) -> None:
        """Gets the model while it is on the host."""

    def warm_up(self, job: Job) -> None:
        self.frames(job, self._blank_latents(job))

    def trace(self, job: Job) -> None:
        with self._tiling.one_tile_of(job, self.context.device, self._vae.dtype) as small:
            self.warm_up(small)

    def memory_measures(self) -> tuple[Measure, ...]:
        return (self._tiling.measure,)

    def publish(self) -> dict[str, Any]:
        def decode_stills(latents: torch.Tensor) -> torch.Tensor:
            return self.decode(latents.unsqueeze(2).to(self.context.device))[:, :, 0].clamp(-1, 1)

        side = previews.swatch_side(self.context.device, self._spatial_ratio)
        return {previews.COLOUR_MAP: previews.fit_colour_map(self._channels, side, decode_stills)}

    def run(self, job: Job, payload: OmniPayload) -> OmniPayload:
        return OmniPayload(media=Media(frames=self.frames(job, latent_of(payload))))

    def frames(self, job: Job, latents: torch.Tensor) -> torch.Tensor:
        return next(checked_frames(iter([self.pixels(job, latents)]), 1))

    def pixels(self, job: Job, latents: torch.Tensor) -> torch.Tensor:
        """In tiles if the options ask for them, or if the job has run out of memory before."""
        with self._tiling.applied(self._vae, job):
            pixels = self.decode(latents)
        return pixels.cpu() if job.low_memory else pixels

    def _blank_latents(self, job: Job) -> torch.Tensor:
        request, ratio = job.request, self._spatial_ratio
        shape = (request.num_frames - 1) // self._temporal_ratio + 1, request.height // ratio, request.width // ratio
        return torch.zeros(1, self._channels, *shape, device=self.context.device)


def with_shape(job: Job, width: int, height: int, num_frames: int) -> Job:
    shape = {"width": width, "height": height, "num_frames": num_frames}
    return dataclasses.replace(job, request=job.request.with_values(shape))


def latent_of(payload: OmniPayload) -> torch.Tensor:
    if payload.latent is None:
        raise PayloadError("latent is missing; the family's denoiser must come first")
    return payload.latent
