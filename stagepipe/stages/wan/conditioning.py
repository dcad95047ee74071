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


def transformer_timestep(
    family: WanFamily, timestep: torch.Tensor, latents: torch.Tensor, image: torch.Tensor | None
) -> torch.Tensor:
    """One for the clip, or one for each token, with 0 for those of a given frame."""
    if family.image_input != "first_frame":
        return timestep.expand(1)
    frames, height, width = latents.shape[2:]
    per_token = timestep.float().repeat(frames, height * width // family.patch_side**2)
    if image is not None:
        per_token[0] = 0
    return per_token.view(1, -1)
