"""Latents to uint8 frames. Each step decodes one latent frame, so memory does not grow with the clip's length."""

import torch

from stagepipe.errors import PayloadError
from stagepipe.payload.types import Media, OmniPayload
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages.base import Job, Stage, StageContext
from stagepipe.stages.components import Component
from stagepipe.stages.wan import internals
from stagepipe.stages.wan.family import read_family

_LARGEST_TILE = 256


class WanDecoder(Stage):
    streams = True
    time_share = 0.1

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._family = read_family(context.model)
        self._component = Component(context, "vae", torch.float32)

    def output_size(self) -> SizeRule:
        return SizeRule(per_pixel=3 * self._family.temporal_ratio)

    def components(self) -> tuple[str, ...]:
        return ("vae",)

    def weight_bytes(self) -> int:
        return self._component.weight_bytes(without="encoder")

    def load(self) -> None:
        self._vae = vae = self._component.load(without="encoder")
        self._dtype = vae.dtype
        # Stock Diffusers divides by the reciprocal, which rounds differently from multiplying.
        self._mean = self._per_channel(vae.config.latents_mean)
        self._inverse_deviation = 1.0 / self._per_channel(vae.config.latents_std)
        if self.context.numerics == "fast":
            torch.nn.utils.convert_conv3d_weight_memory_format(vae.decoder, torch.channels_last_3d)
            torch.nn.utils.convert_conv2d_weight_memory_format(vae.decoder, torch.channels_last)

    def warm_up(self, job: Job) -> None:
        noise = torch.zeros(self._family.latent_shape(job.request), device=self.context.device)
        latents = self.start(job, OmniPayload(latent=noise))
        for index in range(self.count_steps(job)):
            self.step(job, latents, index)

    def count_steps(self, job: Job) -> int:
        return self._family.latent_shape(job.request)[2]

    def start(self, job: Job, payload: OmniPayload) -> torch.Tensor:
        if payload.latent is None:
            raise PayloadError("latent is missing; wan.denoiser must come first")
        latents = payload.latent.to(self._dtype) / self._inverse_deviation + self._mean
        if job.low_memory:
            return self._decode_in_tiles(job, latents)
        job.scratch["cache"] = internals.empty_decoder_cache(self._vae)
        projected: torch.Tensor = self._vae.post_quant_conv(latents)
        return projected

    def step(self, job: Job, state: torch.Tensor, index: int) -> OmniPayload:
        if job.low_memory:
            end = index * self._family.temporal_ratio + 1
            return OmniPayload(media=Media(frames=state[max(end - self._family.temporal_ratio, 0) : end]))
        latent = state[:, :, index : index + 1]
        if self.context.numerics == "fast":
            latent = latent.contiguous(memory_format=torch.channels_last_3d)
        pixels = internals.decode_latent_frame(self._vae, latent, job.scratch["cache"], first=index == 0)
        return OmniPayload(media=Media(frames=_to_frames(pixels)))

    def _decode_in_tiles(self, job: Job, latents: torch.Tensor) -> torch.Tensor:
        """The whole clip's frames. A tile's overlap is a quarter of it, and both are whole latent pixels."""
        unit = 4 * self._family.spatial_ratio
        tile = max(min(max(job.request.width, job.request.height) // 2, _LARGEST_TILE) // unit, 1) * unit
        pixels = internals.decode_in_tiles(self._vae, latents, tile, tile * 3 // 4)
        job.warnings.append("the VAE ran out of memory, so the clip was decoded in tiles, which changes it slightly")
        return _to_frames(pixels.cpu())

    def _per_channel(self, values: list[float]) -> torch.Tensor:
        return torch.tensor(values).view(1, -1, 1, 1, 1).to(self.context.device, self._dtype)


def _to_frames(pixels: torch.Tensor) -> torch.Tensor:
    if pixels.isnan().any():
        raise FloatingPointError("the VAE produced NaN")
    unit_range = (pixels[0] * 0.5 + 0.5).clamp(0, 1)
    return (unit_range.float() * 255).round().to(torch.uint8).permute(1, 2, 3, 0).contiguous()
