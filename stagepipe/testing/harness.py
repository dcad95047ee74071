"""Runs one stage of a config by itself, through the workers' step loop and checkpoint format."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from stagepipe import schema
from stagepipe.admission.resolver import parse_fields
from stagepipe.config.plan import Plan
from stagepipe.errors import ConfigError
from stagepipe.media.input_files import inspect_inputs, with_file_bytes, write_inputs
from stagepipe.payload import packing
from stagepipe.payload.flat import Flat, map_tensors
from stagepipe.payload.trajectory import Trajectory
from stagepipe.protocol.request import GenerationRequest, ResolvedRequest
from stagepipe.stages.base import Job
from stagepipe.worker.inline import stages_of
from stagepipe.worker.io import checkpoint_file
from stagepipe.worker.stage_runner import BoundStage, ResumePoint, StageRunner, StepResult, describe


@dataclass
class Case:
    """Holds a request, and what the earlier stages made of it: one input, or one for each chunk."""

    request: ResolvedRequest
    folder: Path
    files: dict[str, Path]
    inputs: list[Flat] = field(default_factory=list)


class HarnessRun:
    """Runs one job on one instance of the stage. It works on copies of the inputs, and keeps copies of the outputs."""

    def __init__(self, runner: StageRunner, job: Job, starts: list[ResumePoint]) -> None:
        self.job = job
        self.outputs: list[Flat] = []
        device = runner.stages[0].stage.context.device
        # The step loop would copy one that is not dense, and a change to that copy would not show here.
        dense = partial(torch.Tensor.to, device=device, copy=True, memory_format=torch.contiguous_format)
        self.inputs = [map_tensors(start.values, dense) for start in starts]
        copies = [ResumePoint(0, start.step, values) for start, values in zip(starts, self.inputs, strict=True)]
        self.steps = self._take_steps(runner, copies)

    def finish(self) -> dict[str, object]:
        """All that the job gave. Ids differ from job to job, so they are left out."""
        for _ in self.steps:
            pass
        outputs = [output | {"request_id": None} for output in self.outputs]
        return {"outputs": outputs, "warnings": list(dict.fromkeys(self.job.warnings))}

    def _take_steps(self, runner: StageRunner, starts: list[ResumePoint]) -> Iterator[StepResult]:
        for start in starts:
            for result in runner.run([self.job], start):
                if result.output is not None:
                    self.outputs.append(map_tensors(result.output, torch.clone))
                yield result


class StageHarness:
    """Makes inputs for a stage, and fresh instances of it."""

    def __init__(self, plan: Plan, stage: str, folder: Path) -> None:
        self._plan, self._folder = plan, folder
        self._numbers = itertools.count()
        pools = {pool.name: stages_of(plan, pool) for pool in plan.pools}
        self.admission = plan.admission({name: describe(stages) for name, stages in pools.items()})
        stages = [bound for its_stages in pools.values() for bound in its_stages]
        index = _find(stage, stages)
        self.stage_index, self._earlier = stages[index], StageRunner(stages[:index])
        self.is_last = index == len(stages) - 1
        self._place_in_pool = pools[self.stage_index.pool.name].index(self.stage_index)
        StageRunner(stages[: index + 1]).download()
        self._earlier.load()

    def fresh(self) -> StageRunner:
        """A new instance, loaded, as a worker that has just started would have it."""
        pool = next(pool for pool in self._plan.pools if pool.name == self.stage_index.pool.name)
        runner = StageRunner([stages_of(self._plan, pool)[self._place_in_pool]])
        runner.load()
        return runner

    def case(self, fields: Mapping[str, object]) -> Case:
        request = parse_fields(GenerationRequest, with_file_bytes(fields))
        files, folder = request.inputs, self._new_path()
        resolved, _ = self.admission.resolve(request, inspect_inputs(files, self.admission.limits))
        case = Case(resolved.for_output(0), folder, write_inputs(files, folder))
        if not (earlier := self._earlier).stages:
            case.inputs.append({})
            return case
        for result in earlier.run(earlier.jobs_per_stage(self._job(case)), ResumePoint(0, 0, {})):
            if result.output is not None and result.stage_index == len(earlier.stages) - 1:
                case.inputs.append(map_tensors(result.output, torch.clone))
        return case

    def start(self, runner: StageRunner, case: Case) -> HarnessRun:
        job = self._job(case)
        return HarnessRun(runner, job, [ResumePoint(0, 0, values | {"request_id": job.id}) for values in case.inputs])

    def save(self, runner: StageRunner, job: Job, result: StepResult) -> Path:
        manifest, pieces = packing.lay_out(runner.resume_point_after([job], result).values)
        packing.copy_pieces(pieces, body := torch.empty(manifest.nbytes, dtype=torch.uint8))
        header = checkpoint_file.Header(
            fingerprint="", job=job.id, stage_index=0, step=result.step, warnings=tuple(job.warnings), manifest=manifest
        )
        checkpoint_file.write(path := self._new_path(), self._new_path(), header, body, sync=False)
        return path

    def resume(self, runner: StageRunner, case: Case, checkpoint: Path) -> HarnessRun:
        header, body = checkpoint_file.read(checkpoint)
        job = self._job(case)
        job.id, job.warnings = header.job, list(header.warnings)
        return HarnessRun(runner, job, [ResumePoint(0, header.step, packing.views(header.manifest, body))])

    def _job(self, case: Case) -> Job:
        job = Job(f"job-{next(self._numbers)}", case.request, inputs=dict(case.files))
        if case.request.wants_trajectory:
            job.trajectory = Trajectory(case.folder / "trajectory")
        return job

    def _new_path(self) -> Path:
        return self._folder / str(next(self._numbers))


def _find(stage: str, stages: list[BoundStage]) -> int:
    found = [index for index, bound in enumerate(stages) if stage in (bound.name, bound.pool.name)]
    if not found:
        names = dict.fromkeys(name for bound in stages for name in (bound.pool.name, bound.name))
        raise ConfigError(f"the config has no stage {schema.show(stage)}; {schema.suggest(stage, names)}")
    if len(found) > 1:
        meant = ", ".join(f"{stages[index].name} in the pool {stages[index].pool.name}" for index in found)
        raise ConfigError(f"{schema.show(stage)} could mean {meant}; name one by its pool or its `uses` entry")
    return found[0]
