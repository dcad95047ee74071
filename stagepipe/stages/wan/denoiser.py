"""Turns embeddings to latents, one sampler step at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from stagepipe.errors import PayloadError
from stagepipe.payload.types import Embed, OmniPayload
from stagepipe.protocol.memory import FP8_WEIGHTS, OFFLOAD_BLOCKS, SWAP_EXPERTS, Measure
from stagepipe.protocol.rules import ModelRules, SizeRule
from stagepipe.stages.base import Job, Stage, StageContext
from stagepipe.stages.diffusion.solver import Noise
from stagepipe.stages.lora import AdapterCache
from stagepipe.stages.options import attention_kernels, step_cache
from stagepipe.stages.options.compiled_blocks import CompiledShapes, shape_of
from stagepipe.stages.options.swapping import ModelSwapper
from stagepipe.stages.wan import conditioning
from stagepipe.stages.wan.expert import Expert
from stagepipe.stages.wan.family import EXPERT_FOLDERS, ExpertName, read_family
from stagepipe.stages.wan.guidance import Guidance
from stagepipe.stages.wan.options import WanDenoiserOptions, check_denoiser_options
from stagepipe.stages.wan.predictor import Predictor, StepInput
from stagepipe.stages.wan.previewer import Previewer
from stagepipe.stages.wan.samplers import Sampler, build_sampler, is_stochastic
from stagepipe.stages.wan.state import DenoiserState, preempt, refuse_half_denoised, take_over

_GENERATOR_BYTES = 8192


class WanDenoiser(Stage):
    """Runs Wan's denoising loop, with one expert or two."""

    role = "denoiser"
    Options = WanDenoiserOptions
    State = DenoiserState
    uses_ranks = True
    time_share = 0.85

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._family = read_family(context.model)
        options: WanDenoiserOptions = context.options
        check_denoiser_options(options, self._family)
        self._only = options.expert
        names: list[ExpertName] = list(EXPERT_FOLDERS) if self._family.rules.experts else ["high_noise"]
        if self._only:
            names = [self._only]
            self.time_share /= len(EXPERT_FOLDERS)
        loaded_adapters = AdapterCache(options.max_loaded_loras)
        self._swapper = ModelSwapper(context.device) if options.swap_experts and len(names) > 1 else None
        self._compiled_shapes = CompiledShapes(context, self._only or "denoiser")
        self._experts = {
            name: Expert(context, self._family, name, loaded_adapters, self._swapper, self._compiled_shapes)
            for name in names
        }
        # Memory is counted on the first step, which must then be as heavy as any.
        self._guidance = Guidance(replace(options, guidance_interval=None) if context.is_counting else options)
        self._previewer = Previewer(context)
        self._step_cache = cache = options.step_cache
        self._taylor = step_cache.Taylor(cache.interval) if cache and cache.interval else None

    def rules(self) -> ModelRules:
        return self._family.rules

    def output_size(self) -> SizeRule:
        if self._only != "high_noise":
            return self._family.payload_size(latents=1, conditions=False)
        remembered = self._family.scheduler.get("solver_order", 2) + 1
        return self._family.payload_size(latents=1 + remembered, conditions=True, extra_bytes=_GENERATOR_BYTES)

    def components(self) -> tuple[str, ...]:
        return *(EXPERT_FOLDERS[name] for name in self._experts), "scheduler"

    def download(self) -> None:
        super().download()
        for expert in self._experts.values():
            expert.adapters.download()

    def identities(self) -> tuple[str, ...]:
        return *super().identities(), *(each for held in self._experts.values() for each in held.adapters.identities())

    def weight_bytes(self) -> int:
        sizes = [expert.component.weight_bytes() for expert in self._experts.values()]
        return max(sizes) if self._swapper else sum(sizes)

    def memory_measures(self) -> tuple[Measure, ...]:
        return SWAP_EXPERTS, OFFLOAD_BLOCKS, FP8_WEIGHTS

    def load(self) -> None:
        for expert in self._experts.values():
            expert.load()
        attention_kernels.warn_of_a_slow_kernel(self.context, expert.dtype)

    def warm_up(self, job: Job) -> None:
        self._compiled_shapes.add_default(job.request, partial(self._compile_for, job))
        self._first_steps(job)

    def publish(self) -> dict[str, Any]:
        return self._compiled_shapes.publish()

    def trace(self, job: Job) -> None:
        self._advance(job, self._first_state(job, self._blank_input(job)), 0, next(iter(self._experts.values())))

    def count_steps(self, job: Job) -> int:
        return max(len(self._own_steps(job)), 1)  # A pool with none of its own takes one to pass the job on.

    def start(self, job: Job, payload: OmniPayload) -> DenoiserState:
        if self._only == "low_noise":
            return take_over(payload)
        refuse_half_denoised(payload)
        state = self._first_state(job, payload)
        if job.trajectory:
            job.trajectory.record("initial_latents", 0, state.latents[0])
        return state

    def batch(self, steps: Sequence[tuple[Job, DenoiserState, int]]) -> None:
        """One pass for all the jobs that are at the same expert."""
        if any(expert.caches_first_block for expert in self._experts.values()):
            return  # Each branch decides for itself, in the middle of its pass, whether to finish it.
        groups: dict[object, list[tuple[Job, int, Predictor, StepInput]]] = {}
        for job, state, own_index in sorted(steps, key=lambda step: step[0].id):
            if not (own_steps := self._own_steps(job)):
                continue
            index = own_steps[own_index]
            expert = self._expert_at(job, index)
            predictor = self._predictor(job, state, expert)
            if not self._is_guessed(job, index):
                member = job, index, predictor, self._step_input(job, state, index)
                groups.setdefault(predictor.batch_key, []).append(member)
            elif len(steps) > 1:
                predictor.forget_keys()  # They are those of a whole batch, which goes on without this job.
        for group in groups.values():
            velocities = Predictor.in_one_pass([(predictor, step) for _, _, predictor, step in group])
            for (job, index, _, _), own in zip(group, velocities, strict=True):
                job.scratch["batched"] = {index: own}

    def step(self, job: Job, state: DenoiserState, index: int) -> OmniPayload | None:
        own_steps = self._own_steps(job)
        if own_steps:
            self._advance(job, state, own_steps[index], self._expert_at(job, own_steps[index]))
        if index < len(own_steps) - 1:
            return None
        if self._only == "high_noise":
            return preempt(state)
        if self._step_cache or state.step_cache.skipped_passes:
            passes = job.request.num_inference_steps * (2 if job.request.is_guided else 1)
            job.warnings.append(step_cache.report(state.step_cache.skipped_passes, passes))
        return OmniPayload(latent=conditioning.with_first_frame(self._family, state.latents, state.image_latent))

    def preview(self, job: Job, state: DenoiserState) -> torch.Tensor | None:
        if "last_step" not in job.scratch:
            return None
        x0 = self._sampler(job).predict_x0(*job.scratch["last_step"])
        return self._previewer.middle_frame(conditioning.with_first_frame(self._family, x0, state.image_latent))

    def _compile_for(self, job: Job) -> None:
        for expert in self._experts.values():
            expert.compile_for(shape_of(job.request))
        if not self.context.ranks.is_alone:
            self._first_steps(job)  # The other ranks compile as they take their first pass.

    def _first_steps(self, job: Job) -> None:
        job.scratch.clear()
        state = self._first_state(job, self._blank_input(job))
        for index, name in zip(range(min(job.request.num_inference_steps, 2)), [*self._experts] * 2, strict=False):
            self._advance(job, state, index, self._experts[name])
            state.step_cache = state.step_cache.emptied()

    def _first_state(self, job: Job, payload: OmniPayload) -> DenoiserState:
        family, request, embed = self._family, job.request, payload.embed
        needed = {
            "embed.prompt": (embed.prompt, True),
            "embed.negative_prompt": (embed.negative_prompt, request.is_guided),
            "embed.image": (embed.image, request.has_image and family.clip_shape is not None),
            "image_latent": (payload.image_latent, request.has_image),
        }
        if missing := [key for key, (value, is_needed) in needed.items() if is_needed and value is None]:
            raise PayloadError(f"{missing[0]} is missing; wan.encoder must come first")
        prompt, negative, image, image_latent = (value if is_needed else None for value, is_needed in needed.values())
        noise = Noise(request.seed, self.context.device)
        return DenoiserState(
            latents=noise.draw(family.latent_shape(request)),
            embed=Embed(prompt=prompt, negative_prompt=negative, image=image),
            image_latent=image_latent,
            generator=noise.generator.get_state() if is_stochastic(family, request) else None,
        )

    def _blank_input(self, job: Job) -> OmniPayload:
        family, device = self._family, self.context.device
        text = torch.zeros(1, 2, family.text_width, device=device)
        image = torch.zeros(family.clip_images, *family.clip_shape, device=device) if family.clip_shape else None
        clip = torch.zeros(family.latent_shape(job.request), device=device)
        image_latent = clip[:, :, :1] if family.image_input == "first_frame" else clip
        return OmniPayload(embed=Embed(prompt=text, negative_prompt=text, image=image), image_latent=image_latent)

    def _advance(self, job: Job, state: DenoiserState, index: int, expert: Expert) -> None:
        """`index` counts from the job's first step, whichever pool took that."""
        request, sampler, before = job.request, self._sampler(job), state.latents
        velocity, memory = self._velocity(job, state, index, expert)
        sampler.step(state, velocity, index)
        # What one expert computed says nothing about the other.
        state.step_cache = memory.emptied() if index == self._experts_steps(job, index)[-1] else memory
        job.scratch["last_step"] = before, velocity, index
        if job.trajectory:
            job.trajectory.record("latents", index, state.latents[0].float())
            job.trajectory.record("timesteps", index, sampler.timesteps[index].float())
            if request.return_trajectory_log_probs:
                x0 = sampler.predict_x0(before, velocity, index)
                job.trajectory.record("log_probs", index, sampler.log_probability(x0, state.latents, index))

    def _velocity(
        self, job: Job, state: DenoiserState, index: int, expert: Expert
    ) -> tuple[torch.Tensor, step_cache.StepCacheMemory]:
        request, predictor, memory = job.request, self._predictor(job, state, expert), state.step_cache
        if self._taylor and self._is_guessed(job, index):
            return self._taylor.guess(memory, index, self._guidance.passes(request, index, memory))
        if expert.caches_first_block:
            passes, memory = predictor.velocities_with_first_block_cache(self._step_input(job, state, index), memory)
        else:
            passes = job.scratch.pop("batched", {}).get(index) or predictor.velocities(
                self._step_input(job, state, index)
            )
        scale = request.guidance_scale_2 if expert.name == "low_noise" else request.guidance_scale
        velocity, memory = self._guidance.combined(request, index, scale, passes, memory)
        return velocity, self._taylor.learn(memory, index, velocity) if self._taylor else memory

    def _step_input(self, job: Job, state: DenoiserState, index: int) -> StepInput:
        family, request, image = self._family, job.request, state.image_latent
        return StepInput(
            conditioning.transformer_input(family, state.latents, image, "last_frame" in request.other_inputs),
            conditioning.transformer_timestep(family, self._sampler(job).timesteps[index], image is not None),
            self._guidance.passes(request, index, state.step_cache),
            self._compiled_shapes.has(shape_of(request)),
        )

    def _is_guessed(self, job: Job, index: int) -> bool:
        return self._taylor is not None and self._taylor.skips(index, self._experts_steps(job, index))

    def _expert_at(self, job: Job, index: int) -> Expert:
        return self._experts["high_noise" if index < self._high_noise_steps(job) else "low_noise"]

    def _experts_steps(self, job: Job, index: int) -> range:
        """All the steps of the expert that takes this one."""
        boundary = self._high_noise_steps(job)
        return range(boundary) if index < boundary else range(boundary, job.request.num_inference_steps)

    def _own_steps(self, job: Job) -> range:
        steps, high_noise = range(job.request.num_inference_steps), self._high_noise_steps(job)
        return {None: steps, "high_noise": steps[:high_noise], "low_noise": steps[high_noise:]}[self._only]

    def _high_noise_steps(self, job: Job) -> int:
        if job.request.boundary_ratio is None:
            return job.request.num_inference_steps
        if "high_noise_steps" not in job.scratch:  # Counting waits for the device, so it is done once.
            job.scratch["high_noise_steps"] = self._sampler(job).steps_at_or_above(job.request.boundary_ratio)
        return int(job.scratch["high_noise_steps"])

    def _sampler(self, job: Job) -> Sampler:
        if "sampler" not in job.scratch:
            job.scratch["sampler"] = build_sampler(self._family, job.request, self.context.device)
        sampler: Sampler = job.scratch["sampler"]
        return sampler

    def _predictor(self, job: Job, state: DenoiserState, expert: Expert) -> Predictor:
        """Only the current expert's is kept, which frees the other's keys and values."""
        if "adapters" not in job.scratch:  # For every expert at once, so that a bad one wastes no steps.
            job.scratch["adapters"] = {
                name: each.adapters.select(job, each.model) for name, each in self._experts.items()
            }
        predictor: Predictor | None = job.scratch.get("predictor")
        if predictor is None or predictor.expert is not expert:
            adapters = job.scratch["adapters"][expert.name]
            predictor = job.scratch["predictor"] = Predictor(expert, state.embed, adapters)
        return predictor
