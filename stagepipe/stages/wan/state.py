"""Defines all that a job is between two denoising steps, and how it passes from one expert's pool to the other's."""

import torch
from msgspec import Struct, field

from stagepipe.errors import PayloadError
from stagepipe.payload.flat import flatten, unflatten
from stagepipe.payload.types import Embed, OmniPayload
from stagepipe.stages.diffusion.internals import SolverMemory
from stagepipe.stages.options.step_cache import StepCacheMemory

_CACHE_PREFIX = "wan_state."


class DenoiserState(Struct, kw_only=True):
    """Holds a job's latents, prompts and sampler memory."""

    latents: torch.Tensor
    embed: Embed
    image_latent: torch.Tensor | None = None
    solver: SolverMemory = field(default_factory=SolverMemory)
    generator: torch.Tensor | None = None
    """The random generator's state, under a sampler that draws noise at every step."""
    step_cache: StepCacheMemory = field(default_factory=StepCacheMemory)


def preempt(state: DenoiserState) -> OmniPayload:
    """The latents go in their own field, where the runtime checks them for NaN."""
    cache = flatten(state, _CACHE_PREFIX)
    return OmniPayload(latent=cache.pop(f"{_CACHE_PREFIX}latents"), cache=cache)


def is_half_denoised(payload: OmniPayload) -> bool:
    return any(key.startswith(_CACHE_PREFIX) for key in payload.cache)


def take_over(payload: OmniPayload) -> DenoiserState:
    if not is_half_denoised(payload):
        raise PayloadError("the stage with `expert: low_noise` must come right after one with `expert: high_noise`")
    ours = {key: value for key, value in payload.cache.items() if key.startswith(_CACHE_PREFIX)}
    flat = {key.removeprefix(_CACHE_PREFIX): value for key, value in ours.items()}
    return unflatten(flat | {"latents": payload.latent}, DenoiserState)


def refuse_half_denoised(payload: OmniPayload) -> None:
    if is_half_denoised(payload):
        raise PayloadError("the stage with `expert: high_noise` must be followed by one with `expert: low_noise`")
