"""Holds every use of a private part of Diffusers' Cosmos 3 pipeline. pyproject.toml pins the versions that this fits.

The caption, the canvas and the order of tokens are what the model was trained on, so they stay Diffusers' own.
"""

import importlib
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image

from stagepipe.protocol.request import ResolvedRequest

_NOT_FOR_THE_MODEL = ("_mrope_ids", "_offset", "_tokens", "action_len")


@dataclass(frozen=True)
class Embodiment:
    """Describes the robot that a job is for."""

    number: int
    action_width: int


def embodiments() -> dict[str, Embodiment]:
    numbers, widths = _module()._EMBODIMENT_TO_DOMAIN_ID, _module()._EMBODIMENT_TO_RAW_ACTION_DIM
    return {name: Embodiment(numbers[name], width) for name, width in widths.items()}


def view_points() -> tuple[str, ...]:
    return tuple(_module()._ACTION_VIEWPOINT_TEMPLATES)


def resolution_tiers() -> tuple[int, ...]:
    return tuple(map(int, _module()._ACTION_RESOLUTION_BINS))


def input_pipeline(tokenizer: Any, vae: Any) -> Any:
    """A pipeline with no transformer, to prepare inputs with."""
    return _module().Cosmos3OmniPipeline(None, tokenizer, vae, None, enable_safety_checker=False)


def first_latent(pipeline: Any, image: Image.Image, tier: int, frames: int) -> tuple[torch.Tensor, int, int]:
    """Of `frames` copies of the image on the tier's canvas, less the padding. Then the canvas's height and width."""
    vae = pipeline.vae
    clip, sizes, *canvas = pipeline._prepare_action_video_conditioning([image], tier, frames, vae.device, torch.float32)
    try:
        latents = pipeline._encode_video(clip)
    finally:
        vae.clear_cache()  # An exception would leave the feature cache on the model.
    return pipeline._remove_action_video_padding_from_latent(latents[:, :, :1], sizes), canvas[0], canvas[1]


def sequence(
    transformer: Any, temporal_ratio: int, request: ResolvedRequest, ids: torch.Tensor, latents: dict[str, torch.Tensor]
) -> dict[str, Any]:
    """The transformer's arguments that place the text, the video and the actions in one sequence."""
    layout, device, fps = _module().Cosmos3OmniPipeline, ids.device, float(request.fps)
    pipeline = SimpleNamespace(transformer=transformer, vae_scale_factor_temporal=temporal_ratio)
    text = layout._prepare_text_segment(pipeline, ids.tolist(), device)
    offset = text["vision_start_temporal_offset"]
    video = layout._prepare_vision_segment(pipeline, latents["video"], True, offset, fps, len(ids), device)
    actions_at = len(ids) + video["num_vision_tokens"]
    actions = layout._prepare_action_segment(pipeline, latents["action"][0], [], offset, fps, actions_at, device)
    positions = torch.cat([text["text_mrope_ids"], video["vision_mrope_ids"], actions["action_mrope_ids"]], dim=1)
    arguments = {key: value for key, value in (text | video | actions).items() if not key.endswith(_NOT_FOR_THE_MODEL)}
    return arguments | {"position_ids": positions, "sequence_length": positions.shape[1]}


def _module() -> Any:
    return importlib.import_module("diffusers.pipelines.cosmos.pipeline_cosmos3_omni")
