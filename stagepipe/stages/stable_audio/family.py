"""Reads what a Stable Audio 3 checkpoint's config files say about it."""

import math
from dataclasses import dataclass

from stagepipe.protocol.request import ResolvedRequest
from stagepipe.stages.diffusion.checkpoint import read_index
from stagepipe.stages.model_files import ModelFiles


@dataclass(frozen=True)
class StableAudioFamily:
    """Holds one checkpoint's shapes and rules."""

    text_width: int
    latent_channels: int
    audio_channels: int
    sample_rate: int
    samples_per_latent: int

    def latent_shape(self, request: ResolvedRequest) -> tuple[int, int, int]:
        return 1, self.latent_channels, math.ceil(request.duration_s * self.sample_rate / self.samples_per_latent)


def read_family(model: ModelFiles) -> StableAudioFamily:
    read_index(model, "Stable Audio", "StableAudio3Pipeline")
    vae = model.read_json("vae/config.json")
    return StableAudioFamily(
        text_width=model.read_json("transformer/config.json").get("cond_token_dim", 768),
        latent_channels=vae.get("latent_dim", 256),
        audio_channels=vae.get("audio_channels", 2),
        sample_rate=vae.get("sampling_rate", 44100),
        samples_per_latent=vae.get("patch_size", 256) * math.prod(vae.get("encoder_strides", [16])),
    )
