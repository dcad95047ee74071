"""Puts the lean halves behind a VAE's own `decode` and `encode`. pyproject.toml pins the versions that this fits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stagepipe.stages.lean_vae import encoder
from stagepipe.stages.lean_vae.decoder import decode_by_frame
from stagepipe.stages.lean_vae.layers import lay_out
from stagepipe.stages.lean_vae.tiles import Tiles, decode_in_tiles

_CLASSES = ("AutoencoderKLWan", "AutoencoderKLQwenImage")


def install(vae: Any) -> None:
    """Any other kind of model is left as it is."""
    if type(vae).__name__ in _CLASSES:
        lay_out(vae)
        vars(vae).update(_decode=partial(_decode, vae), _encode=partial(_encode, vae, vae._encode))


def _tiles_of(vae: Any, latents: Tensor) -> Tiles | None:
    """The tiles that `enable_tiling` has asked for, if these latents are larger than one."""
    ratio = vae.spatial_compression_ratio
    size = vae.tile_sample_min_height // ratio, vae.tile_sample_min_width // ratio
    if not vae.use_tiling or (latents.shape[3] <= size[0] and latents.shape[4] <= size[1]):
        return None
    return Tiles(size, (vae.tile_sample_stride_height // ratio, vae.tile_sample_stride_width // ratio))


def _decode(vae: Any, latents: Tensor) -> Any:
    from diffusers.models.autoencoders.vae import DecoderOutput

    tiles = _tiles_of(vae, latents)
    chunks = decode_in_tiles(vae, latents, tiles, latents.shape[2]) if tiles else decode_by_frame(vae, latents)
    return DecoderOutput(sample=torch.cat(list(chunks), dim=2).contiguous())


def _encode(vae: Any, stock: Callable[[Tensor], Tensor], clip: Tensor) -> Tensor:
    """Stock takes the frames after the first in fours, and drops any that are left over."""
    if vae.use_tiling:
        return stock(clip)
    return encoder.encode(vae, encoder.frames_of(clip[:, :, : 1 + (clip.shape[2] - 1) // 4 * 4]))
