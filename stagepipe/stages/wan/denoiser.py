"""Text embeddings to latents, one solver step at a time."""

from typing import Any

import torch
from msgspec import Struct, field

from stagepipe.errors import PayloadError, StartupError
from stagepipe.payload.types import Embed, OmniPayload
from stagepipe.protocol.rules import ModelRules, SizeRule
from stagepipe.stages.base import Job, Stage, StageContext
from stagepipe.stages.components import Component, component_class
from stagepipe.stages.wan import internals
from stagepipe.stages.wan.family import SHIFT_KEYS, read_family, uses_guidance
from stagepipe.stages.wan.text_attention import CachedTextAttention, TextContext


class DenoiserOptions(Struct, frozen=True):
    fold_padding: bool | None = None
    """By default only on a CPU: on a GPU the bias that it needs can force a slower attention kernel."""


class DenoiserState(Struct, kw_only=True):
    latents: torch.Tensor
    prompt: torch.Tensor
    negative_prompt: torch.Tensor | None = None
    solver: internals.SolverMemory = field(default_factory=internals.SolverMemory)


class WanDenoiser(Stage):
    Options = DenoiserOptions
    State = DenoiserState
    time_share = 0.85

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._family = read_family(context.model)
        self._component = Component(context, "transformer", torch.bfloat16)
        self._solver_config = context.model.read_json("scheduler/scheduler_config.json")
        if self._solver_config.get("stochastic_sampling"):
            raise StartupError("scheduler_config.json: stochastic_sampling is not supported")
        fold = context.options.fold_padding
        self._fold = context.numerics == "fast" and (context.device.type == "cpu" if fold is None else fold)

    def rules(self) -> ModelRules:
        return self._family.rules

    def output_size(self) -> SizeRule:
        family = self._family
        latent_frame = family.channels * torch.float32.itemsize / family.spatial_ratio**2
        per_frame = latent_frame / family.temporal_ratio
        return SizeRule(per_pixel=latent_frame - per_frame, per_pixel_and_frame=per_frame)

    def components(self) -> tuple[str, ...]:
        return ("transformer", "scheduler")

    def weight_bytes(self) -> int:
        return self._component.weight_bytes()

    def load(self) -> None:
        self._solver_class = component_class(self.context, "scheduler")
        self._model = self._component.load()
        self._dtype = self._model.dtype
        if self.context.numerics == "fast":
            for block in self._model.blocks:
                block.attn2.set_processor(CachedTextAttention())

    def warm_up(self, job: Job) -> None:
        text = torch.zeros(1, 2, self._family.text_width, device=self.context.device)
        state = self.start(job, OmniPayload(embed=Embed(prompt=text, negative_prompt=text)))
        for index in range(self.count_steps(job)):
            self.step(job, state, index)

    def count_steps(self, job: Job) -> int:
        return job.request.num_inference_steps

    def start(self, job: Job, payload: OmniPayload) -> DenoiserState:
        prompt, negative = payload.embed.prompt, payload.embed.negative_prompt if uses_guidance(job.request) else None
        if prompt is None or (negative is None and uses_guidance(job.request)):
            raise PayloadError("embed.prompt or embed.negative_prompt is missing; wan.encoder must come first")
        generator = torch.Generator("cpu").manual_seed(job.request.seed)
        noise = torch.randn(self._family.latent_shape(job.request), generator=generator, dtype=torch.float32)
        return DenoiserState(latents=noise.to(self.context.device), prompt=prompt, negative_prompt=negative)

    def step(self, job: Job, state: DenoiserState, index: int) -> OmniPayload | None:
        solver = self._solver(job, state, index)
        timestep = solver.timesteps[index]
        latents = state.latents.to(self._dtype)
        velocity = self._predict(job, "prompt", state.prompt, latents, timestep)
        if state.negative_prompt is not None and job.request.guidance_scale is not None:
            unguided = self._predict(job, "negative_prompt", state.negative_prompt, latents, timestep)
            velocity = unguided + job.request.guidance_scale * (velocity - unguided)
        state.latents = solver.step(velocity, timestep, state.latents, return_dict=False)[0]
        state.solver = internals.solver_memory(solver)
        return OmniPayload(latent=state.latents) if index == self.count_steps(job) - 1 else None

    def _solver(self, job: Job, state: DenoiserState, index: int) -> Any:
        if "solver" not in job.scratch:
            shift = {SHIFT_KEYS[self._solver_config["_class_name"]]: job.request.flow_shift}
            solver = job.scratch["solver"] = self._solver_class.from_config(self._solver_config, **shift)
            solver.set_timesteps(job.request.num_inference_steps, device=self.context.device)
            internals.restore_solver(solver, state.solver, index)
        return job.scratch["solver"]

    def _predict(
        self, job: Job, branch: str, text: torch.Tensor, latents: torch.Tensor, timestep: torch.Tensor
    ) -> torch.Tensor:
        if branch not in job.scratch:
            job.scratch[branch] = TextContext(text.to(self._dtype), self._fold)
        with job.scratch[branch].rows() as rows:
            velocity: torch.Tensor = self._model(latents, timestep.expand(1), rows, return_dict=False)[0]
        return velocity
