"""Holds every use of private API for Wan. pyproject.toml pins the versions that this fits."""

from collections.abc import Iterator
from typing import Any

import torch


def clean_prompt(text: str) -> str:
    from diffusers.pipelines.wan.pipeline_wan import prompt_clean

    return str(prompt_clean(text))


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor | None, backend: object
) -> torch.Tensor:
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    result: torch.Tensor = dispatch_attention_fn(query, key, value, attn_mask=bias, backend=backend)
    return result


def is_plain(layer: torch.nn.Module) -> bool:
    """Whether a linear layer is no more than its weight and bias: neither quantised, nor wrapped."""
    return type(layer) is torch.nn.Linear and "forward" not in vars(layer)


def has_adapters(*layers: torch.nn.Module) -> bool:
    """A job's adapters are hooks, which run only if the layer itself is called. A compiled pass has none."""
    return not torch.compiler.is_compiling() and any(layer._forward_hooks for layer in layers)


def linear_and_gelu(layer: Any, tokens: torch.Tensor) -> torch.Tensor:
    """One kernel on a GPU, with the tanh form of GELU that Wan has. A CPU would take the other form."""
    wide = torch._addmm_activation(layer.bias, tokens.flatten(0, 1), layer.weight.T, use_gelu=True)
    return wide.view(*tokens.shape[:2], -1)


def encode_video(vae: Any, pixels: torch.Tensor) -> torch.Tensor:
    try:
        latents: torch.Tensor = vae.encode(pixels).latent_dist.mode()
        return latents
    finally:
        vae.clear_cache()  # An exception would leave the feature cache on the model.


def decode_by_frame(vae: Any, latents: torch.Tensor) -> Iterator[torch.Tensor]:
    """The loop of `AutoencoderKLWan._decode`, a turn at a time, with the feature cache ours and not the model's."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

    cache = [None] * int(vae._cached_conv_counts["decoder"])
    for index, latent in enumerate(vae.post_quant_conv(latents).split(1, dim=2)):
        pixels: torch.Tensor = vae.decoder(latent, feat_cache=cache, feat_idx=[0], first_chunk=index == 0)
        if vae.config.patch_size is not None:
            pixels = unpatchify(pixels.contiguous(), patch_size=vae.config.patch_size)
        yield pixels.clamp_(-1.0, 1.0)
        del pixels
