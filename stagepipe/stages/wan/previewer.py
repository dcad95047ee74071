"""Turns latents to a small picture, in a worker that has no room for a real VAE."""

from functools import cached_property
from typing import Any

import torch

from stagepipe.errors import StartupError
from stagepipe.stages.base import StageContext
from stagepipe.stages.diffusion import previews
from stagepipe.stages.diffusion.pixels import LatentScale, to_frames
from stagepipe.stages.loading.components import Component
from stagepipe.stages.wan.internals import decode_by_frame

_TOY_VAE_BYTES = 16 * 2**20
_LEAD_IN_FRAMES = 2
_LONGEST_SIDE = 160


class Previewer:
    """Paints with the decoder's colour map. A toy VAE, such as the demo's, is simply run instead.

    That costs next to nothing, and no linear map fits it: the demo's gives every colour the same latent direction.
    """

    def __init__(self, context: StageContext) -> None:
        self._context = context

    def middle_frame(self, latents: torch.Tensor) -> torch.Tensor | None:
        middle = latents.shape[2] // 2
        if self._toy_vae is not None:
            return self._decode_last(latents[:, :, max(middle - _LEAD_IN_FRAMES, 0) : middle + 1])
        colour_map = self._context.published.get(previews.COLOUR_MAP)
        return None if colour_map is None else previews.paint(latents[0, :, middle], colour_map)

    def _decode_last(self, latents: torch.Tensor) -> torch.Tensor:
        vae = self._toy_vae
        *_, pixels = decode_by_frame(vae, LatentScale(vae, vae.dtype).restored(latents))
        shrink = -(-max(pixels.shape[3:]) // _LONGEST_SIDE)
        return to_frames(pixels[:, :, -1:, ::shrink, ::shrink].nan_to_num())[0].cpu()

    @cached_property
    def _toy_vae(self) -> Any:
        """Loaded by the first preview, and only if a decoder has put its weights on this machine."""
        component = Component(self._context, "vae", torch.float32)
        if component.weight_bytes(without="encoder") > _TOY_VAE_BYTES:
            return None
        try:
            return component.load(without="encoder")
        except StartupError:
            return None
