"""Every use of a part of Diffusers that is not its public API. pyproject.toml pins the versions that this fits."""

from typing import Any

import torch
from msgspec import Struct


class SolverMemory(Struct, kw_only=True):
    """What UniPC remembers between steps. Euler remembers only the step's index."""

    model_outputs: list[torch.Tensor | None] = []
    last_sample: torch.Tensor | None = None
    lower_order_nums: int = 0
    this_order: int = 0


def solver_memory(solver: Any) -> SolverMemory:
    if not hasattr(solver, "model_outputs"):
        return SolverMemory()
    return SolverMemory(
        model_outputs=list(solver.model_outputs),
        last_sample=solver.last_sample,
        lower_order_nums=solver.lower_order_nums,
        this_order=solver.this_order,
    )


def restore_solver(solver: Any, memory: SolverMemory, index: int) -> None:
    """By index, because timesteps can repeat."""
    solver.set_begin_index(index)
    if memory.model_outputs:
        solver.model_outputs = list(memory.model_outputs)
        solver.last_sample = memory.last_sample
        solver.lower_order_nums = memory.lower_order_nums
        solver.this_order = memory.this_order


def clean_prompt(text: str) -> str:
    from diffusers.pipelines.wan.pipeline_wan import prompt_clean

    return str(prompt_clean(text))


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor | None, backend: object
) -> torch.Tensor:
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    result: torch.Tensor = dispatch_attention_fn(query, key, value, attn_mask=bias, backend=backend)
    return result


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


def decode_in_tiles(vae: Any, latents: torch.Tensor, tile: int, stride: int) -> torch.Tensor:
    vae.enable_tiling(tile, tile, stride, stride)
    try:
        pixels: torch.Tensor = vae.tiled_decode(latents, return_dict=False)[0]
        return pixels
    finally:
        vae.disable_tiling()
        vae.clear_cache()  # An exception would leave the feature cache on the model.
