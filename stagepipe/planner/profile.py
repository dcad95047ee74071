"""Describes what each stage of a model costs. docs/operations.md explains the keys, which are a file format."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from stagepipe.config.keys import Duration, StageName, Text
from stagepipe.errors import RequestError
from stagepipe.planner.workload import Frames, JobShape, Size, Steps
from stagepipe.protocol.request import Count, ResolvedRequest
from stagepipe.scheduler.costs import CostModel, Shape

FORMAT_VERSION = 1


class Timing(Struct, frozen=True, kw_only=True):
    """Gives a stage's times at one size."""

    volume: Count | None = None
    """Width times height times frames. By default that of the profile's `defaults`."""
    once_s: Duration = 0.0
    step_s: Duration = 0.0
    """For each of the request's steps, with guidance if the default job has it."""


class StageProfile(Struct, frozen=True, kw_only=True):
    """Gives one stage's memory and times."""

    name: StageName
    gpu: bool = True
    memory_gb: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    weights_gb: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    """The least that it needs, where its peak is not known."""
    times: list[Timing]

    @property
    def known_gb(self) -> float:
        return (self.memory_gb or self.weights_gb or 0.0) if self.gpu else 0.0


class DefaultJob(Struct, frozen=True, kw_only=True):
    """Gives the shape of a job that sets nothing."""

    steps: Steps
    size: Size | None = None
    frames: Frames | None = None


class Profile(Struct, frozen=True, kw_only=True):
    """Gives the costs of all of a model's stages."""

    version: int
    source: str = ""
    defaults: DefaultJob
    stages: Annotated[list[StageProfile], Meta(min_length=1)]
    preset: Text | None = None
    config: dict[str, Any] = {}
    """A config's keys. They replace the preset's."""

    def request_for(self, shape: JobShape) -> ResolvedRequest:
        """It has no guidance, so that a step is one pass to the cost model."""
        if (shape.size or shape.frames) and not self.defaults.size:
            problem = "the profile does not say at what size it was measured, so only steps can be changed"
            raise RequestError(f"--shape '{shape.label}': {problem}")
        width, height = map(int, (shape.size or self.defaults.size or "1x1").split("x"))
        frames, steps = shape.frames or self.defaults.frames or 1, shape.steps or self.defaults.steps
        return ResolvedRequest(
            prompt="", width=width, height=height, num_frames=frames, fps=1, num_inference_steps=steps, seed=0
        )

    def volume_of(self, shape: JobShape) -> int:
        return Shape.of(self.request_for(shape)).size

    def costs_of(self, stage: StageProfile) -> CostModel:
        costs = CostModel()
        for timing in stage.times:
            volume = timing.volume or self.volume_of(JobShape())
            costs.once.add(volume, timing.once_s)
            costs.per_pass.add(volume, timing.step_s)
        return costs
