"""Decodes latents to frames, and through a spectrogram and the vocoder to the sound that goes with them."""

import torch
from msgspec.structs import replace
from torch.nn.functional import pad

from stagepipe.errors import PayloadError
from stagepipe.payload.packing import ALIGNMENT
from stagepipe.payload.types import Media, OmniPayload
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion.decoder import PictureDecoder, latent_of
from stagepipe.stages.loading.components import Component
from stagepipe.stages.ltx2.family import Ltx2Component, Ltx2Latents, read_family


class Ltx2Decoder(PictureDecoder):
    """Decodes a clip and its sound."""

    Input = Ltx2Latents

    def __init__(self, context: StageContext) -> None:
        self._family = read_family(context.model)
        super().__init__(context, self._family.channels, self._family.spatial_ratio, self._family.temporal_ratio)
        self._audio_component = Component(context, "audio_vae", torch.float32)
        self._vocoder_component = Ltx2Component(context, "vocoder", torch.float32)
        self._sample_rate: int = self._vocoder_component.config.get("output_sampling_rate", 24000)

    def output_size(self) -> SizeRule:
        second = self._sample_rate * self._vocoder_component.config.get("out_channels", 2) * torch.float32.itemsize
        # The sound is a whole number of latents, so it can be a little longer than the clip.
        spare = int(second / self._family.audio_latents_per_second)
        return replace(super().output_size(), fixed=spare + 2 * ALIGNMENT, per_second=second)

    def components(self) -> tuple[str, ...]:
        return *super().components(), "audio_vae", "vocoder"

    def weight_bytes(self) -> int:
        sound = self._audio_component.weight_bytes(without="encoder") + self._vocoder_component.weight_bytes()
        return super().weight_bytes() + sound

    def load(self) -> None:
        super().load()
        self._audio_vae = self._audio_component.load(without="encoder")
        self._vocoder = self._vocoder_component.load()

    def warm_up(self, job: Job) -> None:
        super().warm_up(job)
        _, channels, length, bands = self._family.audio_shape(job.request)
        self._sound(torch.zeros(1, length, channels * bands, device=self.context.device))

    def run(self, job: Job, payload: Ltx2Latents) -> OmniPayload:  # type: ignore[override]
        frames = self.frames(job, latent_of(payload))
        if payload.audio_latent is None:
            raise PayloadError("audio_latent is missing; ltx2.denoiser must come first")
        sound = self._sound(payload.audio_latent)
        return OmniPayload(media=Media(frames=frames, audio=sound, sample_rate=self._sample_rate))

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        vae, ratio, (height, width) = self._vae, self._family.spatial_ratio, latents.shape[3:]
        mean, deviation = (values.view(1, -1, 1, 1, 1).to(vae.dtype) for values in (vae.latents_mean, vae.latents_std))
        latents = latents.to(vae.dtype) * deviation / vae.config.scaling_factor + mean
        # The VAE pads by reflection, which fails on a picture, or a last tile, that is a single latent across.
        stride = vae.tile_sample_stride_width // ratio if vae.use_tiling else max(height, width)
        right, below = (int((side - 1) % stride == 0) for side in (width, height))
        if right or below:
            latents = pad(latents, (0, right, 0, below, 0, 0), mode="replicate")
        timestep = latents.new_zeros(len(latents)) if vae.config.timestep_conditioning else None
        pixels: torch.Tensor = vae.decode(latents, timestep).sample
        return pixels[..., : height * ratio, : width * ratio]

    def _sound(self, latents: torch.Tensor) -> torch.Tensor:
        vae = self._audio_vae
        latents = (latents * vae.latents_std + vae.latents_mean).unflatten(2, (-1, self._family.audio_bands))
        spectrogram = vae.decode(latents.transpose(1, 2).to(vae.dtype)).sample
        samples: torch.Tensor = self._vocoder(spectrogram)[0].float()
        return samples
