"""Latents to uint8 frames. Each step decodes one latent frame, so memory does not grow with the clip's length."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from stagepipe.errors import PayloadError
from stagepipe.payload.types import Media, OmniPayload
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages import previews
from stagepipe.stages.base import Job, Stage, StageContext
from stagepipe.stages.components import Component
from stagepipe.stages.wan import internals
from stagepipe.stages.wan.family import read_family
from stagepipe.stages.wan.options import DecoderOptions, refusal
from stagepipe.stages.wan.state import refuse_half_denoised
from stagepipe.stages.wan.vae import LatentScale, checked_frames, decode_by_frame

_LARGEST_TILE = 256
_CPU_SWATCH_PIXELS, _GPU_SWATCH_PIXELS = 16, 32
_TILED = "the VAE ran out of memory, so the clip was decoded in tiles, which changes it slightly"


@dataclass
class Decoding:
    latents: torch.Tensor
    chunks: Iterator[torch.Tensor]


class WanDecoder(Stage):
    Options = DecoderOptions
    streams = True
    time_share = 0.1

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._family = read_family(context.model)
        self._component = Component(context, "vae", torch.float32, dtype=context.options.vae_dtype)
        self._tile: int | None = context.options.vae_tile
        self._tile_unit = 4 * self._family.spatial_ratio  # Tiles overlap by a quarter, in whole latent pixels.
        if self._tile and self._tile % self._tile_unit:
            raise refusal("vae_tile", f"must be a multiple of {self._tile_unit} for this model, got {self._tile}")

    def output_size(self) -> SizeRule:
        return SizeRule(per_pixel=3 * self._family.temporal_ratio)

    def components(self) -> tuple[str, ...]:
        return ("vae",)

    def weight_bytes(self) -> int:
        return self._component.weight_bytes(without="encoder")

    def load(self) -> None:
        self._vae = vae = self._component.load(without="encoder")
        self._scale = LatentScale(vae, vae.dtype)
        if self.context.numerics == "fast":
            internals.speed_up_decoder(vae.decoder)
        if self.context.device.type == "cpu":
            # Any parameter that is still a view of the file keeps all of it mapped, beside the copies.
            for parameter in vae.parameters():
                parameter.data = parameter.data.clone()

    def warm_up(self, job: Job) -> None:
        noise = torch.zeros(self._family.latent_shape(job.request), device=self.context.device)
        state = self.start(job, OmniPayload(latent=noise))
        for index in range(self.count_steps(job)):
            self.step(job, state, index)

    def publish(self) -> dict[str, Any]:
        def decode_stills(latents: torch.Tensor) -> torch.Tensor:
            return next(self._decode(latents.unsqueeze(2).to(self.context.device)))[:, :, 0]

        # Larger swatches are less skewed by their edges, but a real VAE on a CPU would take minutes over them.
        pixels = _CPU_SWATCH_PIXELS if self.context.device.type == "cpu" else _GPU_SWATCH_PIXELS
        side = -(-pixels // self._family.spatial_ratio)
        return {previews.COLOUR_MAP: previews.fit_colour_map(self._family.channels, side, decode_stills)}

    def count_steps(self, job: Job) -> int:
        return _trajectory_steps(job) + self._family.latent_shape(job.request)[2]

    def start(self, job: Job, payload: OmniPayload) -> Decoding:
        if payload.latent is None:
            raise PayloadError("latent is missing; wan.denoiser must come first")
        refuse_half_denoised(payload)
        return Decoding(payload.latent, self._chunks(job, payload.latent))

    def step(self, job: Job, state: Decoding, index: int) -> OmniPayload | None:
        """The trajectory comes first, because the last chunk ends the job."""
        if job.trajectory is None or index >= _trajectory_steps(job):
            return OmniPayload(media=Media(frames=next(state.chunks)))
        latents = job.trajectory.recorded("latents", index)[None].to(self.context.device)
        if self._family.starts_with_image(job.request):
            latents = torch.cat([state.latents[:, :, :1], latents[:, :, 1:]], dim=2)
        job.trajectory.record("decoded", index, torch.cat([chunk.cpu() for chunk in self._chunks(job, latents)]))
        return None

    def _chunks(self, job: Job, latents: torch.Tensor) -> Iterator[torch.Tensor]:
        """The frames of each latent frame in turn."""
        if tile := self._tile_for(job):
            pixels = internals.decode_in_tiles(self._vae, self._scale.restored(latents), tile, tile * 3 // 4)
            if job.low_memory:
                pixels = pixels.cpu()
                if _TILED not in job.warnings:
                    job.warnings.append(_TILED)
            chunks = iter(pixels.tensor_split(list(range(1, pixels.shape[2], self._family.temporal_ratio)), dim=2))
        else:
            chunks = self._decode(latents)
        yield from checked_frames(chunks, latents.shape[2])

    def _decode(self, latents: torch.Tensor) -> Iterator[torch.Tensor]:
        return decode_by_frame(self._vae, self._scale.restored(latents), self.context.numerics == "fast")

    def _tile_for(self, job: Job) -> int | None:
        side = max(job.request.width, job.request.height)
        configured = self._tile if self._tile and self._tile < side else None
        if not job.low_memory:
            return configured
        return max(min((configured or side) // 2, _LARGEST_TILE) // self._tile_unit, 1) * self._tile_unit


def _trajectory_steps(job: Job) -> int:
    return job.request.num_inference_steps if job.trajectory and job.request.return_trajectory_decoded else 0
