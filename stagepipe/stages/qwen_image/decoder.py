"""Decodes Qwen-Image's latents to a picture. Its VAE is a video one, given a single frame."""

import torch

from stagepipe.stages.base import StageContext
from stagepipe.stages.diffusion.images import ImageDecoder
from stagepipe.stages.diffusion.pixels import LatentScale
from stagepipe.stages.qwen_image.family import read_family


class QwenImageDecoder(ImageDecoder):
    """Decodes with Qwen-Image's VAE."""

    def __init__(self, context: StageContext) -> None:
        super().__init__(context, read_family(context.model))

    def load(self) -> None:
        super().load()
        self._vae.encoder = torch.nn.Identity()  # Decoding counts the encoder's layers.
        self._scale = LatentScale(self._vae, self._vae.dtype)

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        pixels: torch.Tensor = self._vae.decode(self._scale.restored(latents), return_dict=False)[0]
        return pixels
