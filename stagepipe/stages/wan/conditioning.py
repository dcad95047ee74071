"""Lays out the reference image's latent and the timestep for each kind of Wan transformer."""

import torch

from stagepipe.stages.wan.family import WanFamily


def transformer_input(
    family: WanFamily, latents: torch.Tensor, image: torch.Tensor | None, has_last_frame: bool
) -> torch.Tensor:
    if image is None or family.image_input != "channels":
        return with_first_frame(family, latents, image)
    is_given = image.new_zeros(1, family.temporal_ratio, *image.shape[2:])
    is_given[:, :, 0] = 1
    if has_last_frame:
        is_given[:, -1, -1] = 1  # Each later latent frame stands for several frames, with a channel for each.
    return torch.cat([latents, is_given, image], dim=1)


def with_first_frame(family: WanFamily, latents: torch.Tensor, image: torch.Tensor | None) -> torch.Tensor:
    """The sampler moves every frame, so a model whose first frame is given has it put back after each step."""
    if image is None or family.image_input != "first_frame":
        return latents
    return torch.cat([image, latents[:, :, 1:]], dim=2)


def transformer_timestep(family: WanFamily, timestep: torch.Tensor, has_image: bool) -> torch.Tensor:
    """A row of one for the clip, or of one for the first frame and one for the rest. A given frame's is 0."""
    if family.image_input != "first_frame":
        return timestep.expand(1, 1)
    rest = timestep.float()
    return torch.stack([torch.zeros_like(rest) if has_image else rest, rest])[None]


def stock_timestep(family: WanFamily, timestep: torch.Tensor, latents: torch.Tensor) -> torch.Tensor:
    """Diffusers takes one for each prompt, or one for each token."""
    if timestep.shape[1] == 1:
        return timestep[:, 0]
    frames, height, width = latents.shape[2:]
    in_frame = height * width // family.patch_side**2
    return torch.cat([timestep[:, :1].expand(-1, in_frame), timestep[:, 1:].expand(-1, (frames - 1) * in_frame)], dim=1)
