"""Decodes latents to uint8 frames, in one call of the VAE."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import torch
from msgspec import Meta, Struct, structs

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
_CPU_SWATCH_PIXELS, _GPU_SWATCH_PIXELS = 16, 32


class DecoderOptions(Struct, frozen=True):
    """Holds the options of every picture decoder."""

    vae_dtype: VaeDtype | None = None
    vae_tile: Annotated[int, Meta(ge=1, le=8192)] | None = None
    """The side of a tile, in pixels."""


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
        self._tile: int | None = context.options.vae_tile
        self._tile_unit = 4 * spatial_ratio  # Tiles overlap by a quarter, in whole latent pixels.
        if self._tile and self._tile % self._tile_unit:
            problem = f"must be a multiple of {self._tile_unit} for this model, got {self._tile}"
            raise FieldError(("options", "vae_tile"), problem)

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
        self._vae = self._component.load(without="encoder")

    def warm_up(self, job: Job) -> None:
        self.frames(job, self._blank_latents(job))

    def trace(self, job: Job) -> None:
        """All of a tiled decode would take minutes to trace, so one tile is decoded while the others are held."""
        request, tile = job.request, self._tile_for(job)
        copies = (_COPIES_WHILE_TILING if tile else 0, 3, request.num_frames, request.height, request.width)
        held = torch.empty(copies, dtype=self._vae.dtype, device=self.context.device)
        self.warm_up(replace(job, request=structs.replace(request, width=tile, height=tile)) if tile else job)
        del held

    def memory_measures(self) -> tuple[Measure, ...]:
        tile = max(_LARGEST_TILE // self._tile_unit, 1) * self._tile_unit
        return (Measure("decode in tiles", {"vae_tile": tile}),)

    def publish(self) -> dict[str, Any]:
        def decode_stills(latents: torch.Tensor) -> torch.Tensor:
            return self.decode(latents.unsqueeze(2).to(self.context.device))[:, :, 0].clamp(-1, 1)

        # Larger swatches are less skewed by their edges, but a real VAE on a CPU would take minutes over them.
        pixels = _CPU_SWATCH_PIXELS if self.context.device.type == "cpu" else _GPU_SWATCH_PIXELS
        side = max(-(-pixels // self._spatial_ratio), 2)  # Reflected padding needs two.
        return {previews.COLOUR_MAP: previews.fit_colour_map(self._channels, side, decode_stills)}

    def run(self, job: Job, payload: OmniPayload) -> OmniPayload:
        return OmniPayload(media=Media(frames=self.frames(job, latent_of(payload))))

    def frames(self, job: Job, latents: torch.Tensor) -> torch.Tensor:
        return next(checked_frames(iter([self.pixels(job, latents)]), 1))

    def pixels(self, job: Job, latents: torch.Tensor) -> torch.Tensor:
        """In tiles if the options ask for them, or if the job has run out of memory before."""
        with internals.decoding(self._vae, self._tile_for(job), self._spatial_ratio):
            pixels = self.decode(latents)
        if not job.low_memory:
            return pixels
        made = "image" if job.request.modality == "image" else "clip"
        warning = f"the VAE ran out of memory, so the {made} was decoded in tiles, which changes it slightly"
        if warning not in job.warnings:
            job.warnings.append(warning)
        return pixels.cpu()

    def _blank_latents(self, job: Job) -> torch.Tensor:
        request, ratio = job.request, self._spatial_ratio
        shape = (request.num_frames - 1) // self._temporal_ratio + 1, request.height // ratio, request.width // ratio
        return torch.zeros(1, self._channels, *shape, device=self.context.device)

    def _tile_for(self, job: Job) -> int | None:
        side = max(job.request.width, job.request.height)
        configured = self._tile if self._tile and self._tile < side else None
        if not job.low_memory:
            return configured
        return max(min((configured or side) // 2, _LARGEST_TILE) // self._tile_unit, 1) * self._tile_unit


def latent_of(payload: OmniPayload) -> torch.Tensor:
    if payload.latent is None:
        raise PayloadError("latent is missing; the family's denoiser must come first")
    return payload.latent
