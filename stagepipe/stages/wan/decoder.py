"""Decodes latents to uint8 frames.

Each step decodes one latent frame, so memory does not grow with the clip's length.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from stagepipe.payload.types import Media, OmniPayload
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages import lean_vae
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion.decoder import PictureDecoder, latent_of
from stagepipe.stages.diffusion.pixels import LatentScale, checked_frames
from stagepipe.stages.wan import internals
from stagepipe.stages.wan.family import read_family
from stagepipe.stages.wan.state import refuse_half_denoised

_CHUNKS_TO_PEAK = 3
"""The first chunk is a single frame, and the VAE's cache is full only after the second."""
_TILED_SPAN = 8
"""The latent frames in each tile's turn. A turn also costs a copy of the tile's cache from the host and back."""


@dataclass
class Decoding:
    """Holds a job's latents and the VAE's cache between two steps."""

    latents: torch.Tensor
    chunks: Iterator[torch.Tensor]


class WanDecoder(PictureDecoder):
    """Streams a clip's frames as it decodes them."""

    streams = True

    def __init__(self, context: StageContext) -> None:
        self._family = read_family(context.model)
        self._is_fast = context.numerics == "fast"
        self._is_fast_on_gpu = self._is_fast and context.device.type != "cpu"
        self.recommended_dtype = torch.bfloat16 if self._is_fast_on_gpu else torch.float32
        super().__init__(context, self._family.channels, self._family.spatial_ratio, self._family.temporal_ratio)

    def output_size(self) -> SizeRule:
        return SizeRule(per_pixel=3 * self._family.temporal_ratio)

    def prepare(self, vae: Any) -> None:
        if self._is_fast:
            lean_vae.install(vae)

    def load(self) -> None:
        super().load()
        vae = self._vae
        self._scale = LatentScale(vae, vae.dtype)
        if self.context.device.type == "cpu":
            # Any parameter that is still a view of the file keeps all of it mapped, beside the copies.
            for parameter in vae.parameters():
                parameter.data = parameter.data.clone()

    def warm_up(self, job: Job) -> None:
        for _ in islice(self._chunks(job, self._blank_latents(job)), _CHUNKS_TO_PEAK):
            pass

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        if self._vae.use_tiling:
            pixels: torch.Tensor = self._vae.decode(self._scale.restored(latents), return_dict=False)[0]
            return pixels
        return torch.cat(list(self._by_frame(latents)), dim=2)

    def count_steps(self, job: Job) -> int:
        return _trajectory_steps(job) + self._family.latent_shape(job.request)[2]

    def start(self, job: Job, payload: OmniPayload) -> Decoding:
        latents = latent_of(payload)
        refuse_half_denoised(payload)
        return Decoding(latents, self._chunks(job, latents))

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
        chunks = self._in_tiles(job, latents) if self._tiling.side_for(job) else self._by_frame(latents)
        yield from checked_frames(chunks, latents.shape[2])

    def _in_tiles(self, job: Job, latents: torch.Tensor) -> Iterator[torch.Tensor]:
        """Streaming takes much host memory. That is the very memory that tiles are to save on a CPU."""
        if self._is_fast_on_gpu and not job.low_memory:
            side = (self._tiling.side_for(job) or 0) // self._family.spatial_ratio
            tiles = lean_vae.Tiles((side, side), (side * 3 // 4,) * 2)
            spans = lean_vae.decode_in_tiles(self._vae, self._scale.restored(latents), tiles, _TILED_SPAN)
        else:
            spans = iter([self.pixels(job, latents)])
        step = self._family.temporal_ratio
        for number, pixels in enumerate(spans):
            yield from pixels.tensor_split(list(range(step if number else 1, pixels.shape[2], step)), dim=2)

    def _by_frame(self, latents: torch.Tensor) -> Iterator[torch.Tensor]:
        decode = lean_vae.decode_by_frame if self._is_fast else internals.decode_by_frame
        return decode(self._vae, self._scale.restored(latents))


def _trajectory_steps(job: Job) -> int:
    return job.request.num_inference_steps if job.trajectory and job.request.return_trajectory_decoded else 0
