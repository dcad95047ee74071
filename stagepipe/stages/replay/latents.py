"""Makes sense of a pipeline's latents from their shapes alone, which is enough for a preview."""

from typing import Any

import torch

from stagepipe.protocol.request import ResolvedRequest
from stagepipe.stages.replay import codec


def predicted_result(scheduler: Any, arguments: tuple[Any, ...], result: Any) -> torch.Tensor:
    """What the model has predicted the finished latents to be, or else the latents as they are."""
    after, *others = codec.tensors_in(result)
    if others and others[0].shape == after.shape:
        return others[0]
    if isinstance(remembered := (getattr(scheduler, "model_outputs", None) or [None])[-1], torch.Tensor):
        return remembered
    index, sigmas = getattr(scheduler, "step_index", None), getattr(scheduler, "sigmas", None)
    if "Flow" in type(scheduler).__name__ and index and sigmas is not None and arguments[0].shape == after.shape:
        guess: torch.Tensor = after.float() - sigmas[index] * arguments[0]
        return guess
    return after


def middle_frame(
    latents: torch.Tensor, request: ResolvedRequest, channels: int, ratios: tuple[int, int]
) -> torch.Tensor | None:
    """As (channels, height, width), or None for a layout that this does not know."""
    first = latents[(0,) * max(latents.ndim - 4, 1)]
    if first.ndim == 2:
        return _from_tokens(first, request, channels, ratios[0])
    if first.ndim == 4:
        clip = first if len(first) == channels else first.transpose(0, 1)
        first = clip[:, clip.shape[1] // 2]
    return first if first.ndim == 3 and len(first) == channels else None


def denormalised(vae: Any, latents: torch.Tensor) -> torch.Tensor:
    """From the scale that the denoiser works at to the VAE's own."""
    config, shape = vae.config, (1, -1, *[1] * (latents.ndim - 2))
    latents = latents / (config.get("scaling_factor") or 1)
    mean, deviation = (config.get(name) or vars(vae)["_buffers"].get(name) for name in ("latents_mean", "latents_std"))
    if mean is not None and deviation is not None:
        mean, deviation = (torch.as_tensor(values).to(latents).view(shape) for values in (mean, deviation))
        return latents * deviation + mean
    return latents + float(config.get("shift_factor") or 0)


def _from_tokens(tokens: torch.Tensor, request: ResolvedRequest, channels: int, ratio: int) -> torch.Tensor | None:
    for patch in (1, 2):
        height, width = request.height // ratio // patch, request.width // ratio // patch
        if tokens.shape[1] == channels * patch**2 and height * width and len(tokens) % (height * width) == 0:
            frames = tokens.view(-1, height, width, tokens.shape[1])
            return torch.nn.functional.pixel_shuffle(frames[len(frames) // 2].permute(2, 0, 1), patch)
    return None
