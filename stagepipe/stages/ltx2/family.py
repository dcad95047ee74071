"""Reads what an LTX-2 checkpoint's config files say about it, and what its stages hand on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from stagepipe.errors import StartupError
from stagepipe.payload.types import OmniPayload
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.stages.diffusion.checkpoint import read_index
from stagepipe.stages.loading.components import Component, library
from stagepipe.stages.model_files import ModelFiles

TEXT_TOKENS = 1024
_AUDIO_COMPRESSION = 4
"""In time and in frequency alike."""


class Ltx2Latents(OmniPayload, kw_only=True):
    """Carries the sound's latents beside the video's."""

    audio_latent: torch.Tensor | None = None
    """(1, length, channels * bands), beside the video's `latent`."""


@dataclass(frozen=True)
class Ltx2Family:
    """Holds one checkpoint's shapes and rules."""

    channels: int
    spatial_ratio: int
    temporal_ratio: int
    audio_channels: int
    audio_bands: int
    audio_latents_per_second: float
    text_widths: tuple[int, int]
    """Of the prompt as the video sees it, and as the sound does."""

    def video_shape(self, request: ResolvedRequest) -> tuple[int, int, int, int, int]:
        frames = (request.num_frames - 1) // self.temporal_ratio + 1
        return 1, self.channels, frames, request.height // self.spatial_ratio, request.width // self.spatial_ratio

    def audio_shape(self, request: ResolvedRequest) -> tuple[int, int, int, int]:
        length = max(round(request.duration_s * self.audio_latents_per_second), 1)
        return 1, self.audio_channels, length, self.audio_bands


def read_family(model: ModelFiles) -> Ltx2Family:
    read_index(model, "LTX-2", "LTX2Pipeline")
    vae, audio, connectors = (model.read_json(f"{name}/config.json") for name in ("vae", "audio_vae", "connectors"))
    noisy = vae.get("decoder_inject_noise")
    if any(noisy) if isinstance(noisy, list) else noisy:
        raise StartupError("this VAE adds noise that no seed controls (decoder_inject_noise), so results would vary")
    video_width, audio_width = (
        connectors.get(f"{side}_connector_num_attention_heads", 30)
        * connectors.get(f"{side}_connector_attention_head_dim", 128)
        for side in ("video", "audio")
    )
    return Ltx2Family(
        channels=vae.get("latent_channels", 128),
        spatial_ratio=vae.get("spatial_compression_ratio") or 32,
        temporal_ratio=vae.get("temporal_compression_ratio") or 8,
        audio_channels=audio.get("latent_channels", 8),
        audio_bands=audio.get("mel_bins", 64) // _AUDIO_COMPRESSION,
        audio_latents_per_second=audio.get("sample_rate", 16000)
        / audio.get("mel_hop_length", 160)
        / _AUDIO_COMPRESSION,
        text_widths=(video_width, audio_width),
    )


class Ltx2Component(Component):
    """Loads the connectors and the vocoder, which model_index.json may place in Diffusers' package for this family."""

    @cached_property
    def _class(self) -> Any:
        match self._context.model.read_json("model_index.json").get(self._name):
            case ["ltx2", str(name)] if hasattr(package := library("diffusers").pipelines.ltx2, name):
                return getattr(package, name)
        return super()._class
