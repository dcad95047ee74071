"""Converts between a VAE's numbers and ours."""

from collections.abc import Iterator
from typing import Any

import torch


class LatentScale:
    """Converts between the VAE's own latents and the unit-variance ones that the transformer works on."""

    def __init__(self, vae: Any, dtype: torch.dtype) -> None:
        def per_channel(values: list[float]) -> torch.Tensor:
            return torch.tensor(values).view(1, -1, 1, 1, 1).to(vae.device, dtype)

        self._dtype = dtype
        self._mean = per_channel(vae.config.latents_mean)
        # Stock Diffusers works with the reciprocal, which rounds differently from the deviation itself.
        self._inverse_deviation = 1.0 / per_channel(vae.config.latents_std)

    def normalised(self, latents: torch.Tensor) -> torch.Tensor:
        return (latents.to(self._dtype) - self._mean) * self._inverse_deviation

    def restored(self, latents: torch.Tensor) -> torch.Tensor:
        return latents.to(self._dtype) / self._inverse_deviation + self._mean


def checked_frames(chunks: Iterator[torch.Tensor], count: int) -> Iterator[torch.Tensor]:
    """`count` chunks of pixels as frames. Looking for NaN waits for a GPU, so there it is done only before the last."""
    total: torch.Tensor | float = 0.0
    for number in range(1, count + 1):
        pixels = next(chunks)
        total = pixels.sum(dtype=torch.float32) + total
        if (pixels.is_cpu or number == count) and total.isnan():
            raise FloatingPointError("the VAE produced NaN")
        frames = to_frames(pixels)
        del pixels  # Or they would be held through the next chunk's peak.
        yield frames


def to_frames(pixels: torch.Tensor) -> torch.Tensor:
    """(1, 3, frames, height, width) in -1..1 to uint8 (frames, height, width, 3)."""
    unit_range = (pixels[0] * 0.5 + 0.5).clamp(0, 1)
    return (unit_range.float() * 255).round().to(torch.uint8).permute(1, 2, 3, 0).contiguous()
