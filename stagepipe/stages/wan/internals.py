"""Holds every use of Diffusers' private API for Wan. pyproject.toml pins the versions that this fits."""

from functools import partial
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


def speed_up_decoder(decoder: Any) -> None:
    """The same mathematics, with channels last and fewer passes over the activations."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanRMS_norm

    torch.nn.utils.convert_conv3d_weight_memory_format(decoder, torch.channels_last_3d)
    torch.nn.utils.convert_conv2d_weight_memory_format(decoder, torch.channels_last)
    for module in decoder.modules():
        if isinstance(module, WanRMS_norm) and module.channel_first and module.gamma.dtype == torch.float32:
            if not isinstance(module.bias, torch.Tensor):
                module.forward = partial(_normalise_channels, module.gamma * module.scale)
        elif isinstance(module, torch.nn.Conv3d) and _suits_onednn(module.weight):
            vars(module)["_conv_forward"] = partial(_convolve_with_onednn, module)


def _normalise_channels(gain: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    by_pixel = features.movedim(1, -1).contiguous()  # Where this copies, the next convolution would have.
    length = torch.linalg.vector_norm(by_pixel, dim=-1, keepdim=True).clamp_min_(1e-12)
    normalised: torch.Tensor = (by_pixel / length).mul_(gain.view(-1)).movedim(-1, 1)
    return normalised


def _suits_onednn(weight: torch.Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def _convolve_with_onednn(layer: Any, features: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """For a small input torch would choose its own convolution, which is much slower."""
    return torch.mkldnn_convolution(features, weight, bias, layer.padding, layer.stride, layer.dilation, layer.groups)


def encode_video(vae: Any, pixels: torch.Tensor) -> torch.Tensor:
    try:
        latents: torch.Tensor = vae.encode(pixels).latent_dist.mode()
        return latents
    finally:
        vae.clear_cache()  # An exception would leave the feature cache on the model.


def empty_decoder_cache(vae: Any) -> list[Any]:
    return [None] * int(vae._cached_conv_counts["decoder"])


def decode_latent_frame(vae: Any, latent: torch.Tensor, cache: list[Any], first: bool) -> torch.Tensor:
    """One turn of the loop in `AutoencoderKLWan._decode`, with the feature cache ours and not the model's."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

    pixels: torch.Tensor = vae.decoder(latent, feat_cache=cache, feat_idx=[0], first_chunk=first)
    if vae.config.patch_size is not None:
        pixels = unpatchify(pixels.contiguous(), patch_size=vae.config.patch_size)
    return pixels.clamp(-1.0, 1.0)
