"""Runs the denoising loop, one step at a time, over one or several streams of latents."""

from typing import Annotated, Any, ClassVar

import torch
from msgspec import Meta, Struct, structs

from stagepipe.payload.types import OmniPayload
from stagepipe.stages import lora
from stagepipe.stages.base import Job, Stage, StageContext
from stagepipe.stages.diffusion import previews
from stagepipe.stages.diffusion.checkpoint import read_scheduler
from stagepipe.stages.diffusion.internals import UNIPC, SolverMemory
from stagepipe.stages.diffusion.solver import Noise, Solver, predict_x0
from stagepipe.stages.loading.components import Component, library

Streams = dict[str, torch.Tensor]
"""A tensor for each thing that is denoised, such as the video and its sound. Each has a solver of its own."""


class DenoiserOptions(Struct, frozen=True):
    """Holds the options of the shared denoising loop."""

    max_loaded_loras: Annotated[int, Meta(ge=0, le=1000)] = 4


class Denoising(Struct, kw_only=True):
    """Holds all that a job is between two steps. Replace its tensors; never change them in place."""

    given: OmniPayload
    """The stage's input."""
    latents: Streams
    generator: torch.Tensor
    """The random generator's state."""
    solvers: dict[str, Any] = {}
    """The fields of each SolverMemory, under `stream.field`."""


class Denoiser(Stage):
    """Takes a job through its sampler's steps.

    A family gives `rules`, `output_size`, and the methods down to `output`.

    It keeps in `job.scratch` whatever it works out from the state, since any step may be the first in this process.
    """

    role = "denoiser"
    Options: ClassVar[type[Struct]] = DenoiserOptions
    State: ClassVar[type[Struct]] = Denoising
    time_share = 0.85
    lora_layout: ClassVar[lora.Layout | None] = None
    """The family's names in adapters' keys, if its rules say `takes_lora`."""

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self.component = Component(context, "transformer", torch.bfloat16)
        self.scheduler_config = read_scheduler(context.model)
        cache = lora.AdapterCache(context.options.max_loaded_loras)
        self._adapters = lora.Adapters(context, self.component, self.lora_layout, cache)

    def blank_input(self, job: Job) -> OmniPayload:
        """Something like the encoder's output, for the warm-up."""
        raise NotImplementedError

    def first_latents(self, job: Job, given: OmniPayload, noise: Noise) -> Streams:
        raise NotImplementedError

    def predict(self, job: Job, state: Denoising, index: int) -> Streams:
        """Each stream's velocity, guidance included. The job's adapters are on `self.model` meanwhile."""
        raise NotImplementedError

    def output(self, job: Job, state: Denoising) -> OmniPayload:
        raise NotImplementedError

    def schedule(self, job: Job) -> dict[str, Any]:
        """Further arguments of the scheduler's `set_timesteps`, such as `sigmas` and `mu`."""
        return {}

    def still(self, job: Job, latents: Streams) -> torch.Tensor | None:
        """The (channels, height, width) latents that a preview shows, in the decoder's colours."""
        return None

    def components(self) -> tuple[str, ...]:
        return "transformer", "scheduler"

    def download(self) -> None:
        super().download()
        self._adapters.download()

    def identities(self) -> tuple[str, ...]:
        return super().identities() + self._adapters.identities()

    def weight_bytes(self) -> int:
        return self.component.weight_bytes()

    def load(self) -> None:
        self.model = self.component.load(prepare=self._adapters.prepare)

    def warm_up(self, job: Job) -> None:
        state = self.start(job, self.blank_input(job))
        for index in range(min(self.count_steps(job), 2)):
            self.advance(job, state, index)

    def trace(self, job: Job) -> None:
        self.advance(job, self.start(job, self.blank_input(job)), 0)

    def count_steps(self, job: Job) -> int:
        return job.request.num_inference_steps

    def start(self, job: Job, payload: OmniPayload) -> Denoising:
        noise = Noise(job.request.seed, self.context.device)
        # Dense, as a checkpoint would bring them back: kernels round differently on other layouts.
        latents = {name: first.contiguous() for name, first in self.first_latents(job, payload, noise).items()}
        return Denoising(given=payload, latents=latents, generator=noise.generator.get_state())

    def step(self, job: Job, state: Denoising, index: int) -> OmniPayload | None:
        self.advance(job, state, index)
        return self.output(job, state) if index == self.count_steps(job) - 1 else None

    def advance(self, job: Job, state: Denoising, index: int) -> None:
        if "adapters" not in job.scratch:
            job.scratch["adapters"] = self._adapters.select(job, self.model)
        with lora.applied(self.model, job.scratch["adapters"]):
            velocities = self.predict(job, state, index)
        before, after, solvers = state.latents, dict(state.latents), dict(state.solvers)
        generator: Any = state.generator
        for stream, velocity in velocities.items():
            own = {key.partition(".")[2]: value for key, value in solvers.items() if key.startswith(f"{stream}.")}
            solver = self.solver(job, stream)
            latents, memory, generator = solver.step(before[stream], velocity, index, SolverMemory(**own), generator)
            after[stream] = latents.contiguous()
            solvers |= {f"{stream}.{field}": value for field, value in structs.asdict(memory).items()}
        state.latents, state.solvers, state.generator = after, solvers, generator
        job.scratch["last_step"] = before, velocities, index

    def solver(self, job: Job, stream: str) -> Solver:
        """It has the job's `timesteps` and `sigmas`."""
        solvers: dict[str, Solver] = job.scratch.setdefault("solvers", {})
        if stream not in solvers:
            kind, shift = self.scheduler_config["_class_name"], job.request.flow_shift
            chosen = {} if shift is None else {"flow_shift" if kind == UNIPC else "shift": shift}
            scheduler = getattr(library("diffusers"), kind).from_config(self.scheduler_config, **chosen)
            solvers[stream] = Solver(scheduler, self.count_steps(job), self.context.device, **self.schedule(job))
        return solvers[stream]

    def preview(self, job: Job, state: Denoising) -> torch.Tensor | None:
        colour_map = self.context.published.get(previews.COLOUR_MAP)
        if colour_map is None or "last_step" not in job.scratch:
            return None
        before, velocities, index = job.scratch["last_step"]
        predicted = {
            stream: predict_x0(before[stream], velocity, self.solver(job, stream).sigmas[index])
            for stream, velocity in velocities.items()
        }
        still = self.still(job, predicted)
        return None if still is None else previews.paint(still, colour_map)
