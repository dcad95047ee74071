"""Decodes one latent frame at a time, for the decoder and for previews."""

from collections.abc import Iterator
from typing import Any

import torch

from stagepipe.stages.wan import internals


def decode_by_frame(vae: Any, latents: torch.Tensor, channels_last: bool = False) -> Iterator[torch.Tensor]:
    """The pixels of each latent frame in turn."""
    cache = internals.empty_decoder_cache(vae)
    for index, latent in enumerate(vae.post_quant_conv(latents).split(1, dim=2)):
        if channels_last:
            latent = latent.contiguous(memory_format=torch.channels_last_3d)
        yield internals.decode_latent_frame(vae, latent, cache, first=index == 0)
