"""Decodes latents to samples.

The VAE attends only to nearby latents, but through a mask over all pairs, which for minutes of sound takes tens of
gigabytes. Windows with a margin as wide as its reach give the same mathematics in constant memory.
"""

import math

import torch

from stagepipe.payload.types import Media, OmniPayload
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages.base import Job, Stage, StageContext
from stagepipe.stages.diffusion.decoder import latent_of
from stagepipe.stages.loading.components import Component
from stagepipe.stages.stable_audio.family import read_family

_WINDOW_LATENTS = 128
_IN_WINDOWS = "the VAE ran out of memory, so the sound was decoded in windows, which changes its rounding"


class StableAudioDecoder(Stage):
    """Decodes with Stable Audio's autoencoder."""

    role = "decoder"
    streams = True
    time_share = 0.1

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._family = read_family(context.model)
        self._component = Component(context, "vae", torch.float32)

    def output_size(self) -> SizeRule:
        return SizeRule(per_second=self._family.sample_rate * self._family.audio_channels * torch.float32.itemsize)

    def components(self) -> tuple[str, ...]:
        return ("vae",)

    def weight_bytes(self) -> int:
        return self._component.weight_bytes(without="encoder")

    def load(self) -> None:
        self._vae = vae = self._component.load(without="encoder")
        self._reach = vae.config.sliding_window * sum(vae.config.encoder_transformer_depths)

    def warm_up(self, job: Job) -> None:
        self.step(job, torch.zeros(self._family.latent_shape(job.request), device=self.context.device), 0)

    def count_steps(self, job: Job) -> int:
        return math.ceil(self._family.latent_shape(job.request)[2] / self._window(job))

    def start(self, job: Job, payload: OmniPayload) -> torch.Tensor:
        if self.context.numerics == "reference" and self.count_steps(job) > 1 and _IN_WINDOWS not in job.warnings:
            job.warnings.append(_IN_WINDOWS)
        return latent_of(payload)

    def step(self, job: Job, state: torch.Tensor, index: int) -> OmniPayload:
        family, window = self._family, self._window(job)
        begin, end, ratio = index * window, (index + 1) * window, family.samples_per_latent
        first = max(begin - self._reach, 0)
        samples = self._vae.decode(state[:, :, first : end + self._reach].to(self._vae.dtype)).sample[0]
        last_sample = min(end * ratio, int(job.request.duration_s * family.sample_rate))
        audio = samples[:, (begin - first) * ratio : last_sample - first * ratio].clamp(-1.0, 1.0).float()
        return OmniPayload(media=Media(audio=audio, sample_rate=family.sample_rate))

    def _window(self, job: Job) -> int:
        is_whole = self.context.numerics == "reference" and not job.low_memory
        return self._family.latent_shape(job.request)[2] if is_whole else _WINDOW_LATENTS
