"""Defines the samplers that a request can name.

Each serves one job, and can be rebuilt from the job's state at any step.
"""

import math
from typing import Any

import numpy as np
import torch

from stagepipe.protocol.request import ResolvedRequest
from stagepipe.stages.diffusion.internals import EULER, UNIPC
from stagepipe.stages.diffusion.solver import Solver, fixed_shift, generator_at, linear_sigmas, predict_x0
from stagepipe.stages.loading.components import library
from stagepipe.stages.options.no_waiting import no_waiting
from stagepipe.stages.wan.family import DMD_TIMESTEPS, WanFamily
from stagepipe.stages.wan.state import DenoiserState

_TRAINING_STEPS = 1000
_DMD_SHIFT = 8.0


class Sampler:
    """Steps one job from each noise level to the next."""

    timesteps: torch.Tensor
    sigmas: torch.Tensor
    """The noise level before each step, and after the last."""
    training_steps = _TRAINING_STEPS

    def step(self, state: DenoiserState, velocity: torch.Tensor, index: int) -> None:
        """Replace the state's tensors; never change them in place."""
        raise NotImplementedError

    def steps_at_or_above(self, boundary_ratio: float) -> int:
        return int((self.timesteps >= boundary_ratio * self.training_steps).sum())

    def predict_x0(self, latents: torch.Tensor, velocity: torch.Tensor, index: int) -> torch.Tensor:
        return predict_x0(latents, velocity, self.sigmas[index])

    def log_probability(self, x0: torch.Tensor, sample: torch.Tensor, index: int) -> torch.Tensor:
        """The mean log-density of `sample`. Both stochastic samplers draw it as (1 - sigma) * x0 + sigma * noise."""
        sigma = float(self.sigmas[index + 1])
        if sigma == 0:
            return torch.zeros(())
        noise = (sample.float() - (1 - sigma) * x0) / sigma
        return -noise.square().mean() / 2 - math.log(sigma * math.sqrt(2 * math.pi))


class _DiffusersSampler(Sampler):
    """Wraps one of Diffusers' schedulers."""

    def __init__(self, scheduler: Any, steps: int, device: torch.device, **schedule: object) -> None:
        self._solver = Solver(scheduler, steps, device, **schedule)
        self.timesteps, self.sigmas = scheduler.timesteps, scheduler.sigmas
        self.training_steps = scheduler.config.num_train_timesteps

    def step(self, state: DenoiserState, velocity: torch.Tensor, index: int) -> None:
        after = self._solver.step(state.latents, velocity, index, state.solver, state.generator)
        state.latents, state.solver, state.generator = after


class _Dmd(Sampler):
    """Samples as FastWan does: it predicts the result, and then adds fresh noise of the next level."""

    def __init__(self, given: tuple[float, ...] | None, device: torch.device) -> None:
        if given:
            sigmas = torch.tensor(given)
            timesteps = sigmas * _TRAINING_STEPS
        else:
            table = library("diffusers").FlowMatchEulerDiscreteScheduler(_TRAINING_STEPS, shift=_DMD_SHIFT)
            timesteps = torch.tensor(DMD_TIMESTEPS)
            sigmas = table.sigmas[(table.timesteps[None] - timesteps[:, None]).abs().argmin(dim=1)]
        with no_waiting(device):
            self.timesteps = timesteps.to(device)
        self.sigmas = torch.cat([sigmas, torch.zeros(1)])

    def step(self, state: DenoiserState, velocity: torch.Tensor, index: int) -> None:
        assert state.generator is not None
        latents = self.predict_x0(state.latents, velocity.float(), index)
        if sigma := self.sigmas[index + 1]:
            generator = generator_at(state.generator)
            # FastWan draws with frames before channels.
            noise = torch.randn(latents.transpose(1, 2).shape, generator=generator).transpose(1, 2)
            with no_waiting(latents.device):
                latents = (1 - sigma) * latents + sigma * noise.contiguous().to(latents.device)
            state.generator = generator.get_state()
        state.latents = latents


def build_sampler(family: WanFamily, request: ResolvedRequest, device: torch.device) -> Sampler:
    name = _sampler_name(family, request)
    if name == "dmd":
        return _Dmd(request.sigmas, device)
    config: dict[str, object]
    if name == "unipc":
        kind, config = UNIPC, {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
        chosen: dict[str, object] = {"flow_shift": request.flow_shift}
    else:
        kind, config = EULER, {}
        chosen = {"shift": request.flow_shift, "stochastic_sampling": name == "euler_stochastic"}
    if family.scheduler["_class_name"] == kind:
        config = family.scheduler
    steps, schedule = request.num_inference_steps, {}
    if request.sigmas or name == "euler_linear":
        # Left to itself, Diffusers' Euler starts from sigmas that are already shifted, and shifts them again.
        schedule["sigmas"] = np.array(request.sigmas) if request.sigmas else linear_sigmas(steps)
        chosen |= fixed_shift(request.flow_shift or 1.0)
    scheduler = getattr(library("diffusers"), kind).from_config(config, **chosen)
    return _DiffusersSampler(scheduler, steps, device, **schedule)


def is_stochastic(family: WanFamily, request: ResolvedRequest) -> bool:
    return _sampler_name(family, request) in family.rules.stochastic_samplers


def _sampler_name(family: WanFamily, request: ResolvedRequest) -> str | None:
    return request.sampler or family.rules.defaults.sampler
