"""Runs a whole pipeline in the calling process, through the same step loop and writer as the workers."""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stagepipe import schema
from stagepipe.config.plan import Plan, PoolPlan
from stagepipe.errors import JobError
from stagepipe.media.input_files import inspect_inputs, write_inputs
from stagepipe.payload.trajectory import Trajectory
from stagepipe.protocol.events import ProgressEvent, Result, result_of
from stagepipe.protocol.files import FILE_KINDS, FileLayout
from stagepipe.protocol.jobs import JobRecord
from stagepipe.protocol.request import GenerationRequest
from stagepipe.stages.base import Job, Stage
from stagepipe.worker import failures, memory
from stagepipe.worker.io.output_file import OutputFile
from stagepipe.worker.stage_runner import BoundStage, ResumePoint, StageRunner, build_stages, describe

OnProgress = Callable[[ProgressEvent], None]


def stages_of(plan: Plan, pool: PoolPlan) -> list[BoundStage]:
    try:
        return build_stages(pool.settings)
    except schema.FieldError as error:
        raise plan.stage_error(pool.name, error.path, error.problem) from None


def _may_compile(stage: Stage) -> bool:
    return stage.role == "denoiser" and stage.context.device.type == "cuda" and stage.context.numerics == "fast"


class InlinePipeline:
    """Loads every stage here, and runs one job at a time."""

    def __init__(self, plan: Plan) -> None:
        pools = {pool.name: stages_of(plan, pool) for pool in plan.pools}
        facts = {name: describe(stages) for name, stages in pools.items()}
        self._name = plan.served_name
        self._admission = plan.admission(facts)
        self._runner = StageRunner([bound for stages in pools.values() for bound in stages])
        self._runner.download()
        self._runner.load()
        # A denoiser on a GPU compiles as it warms up, and without that it would round differently from a server's.
        if compiling := [bound for bound in self._runner.stages if _may_compile(bound.stage)]:
            StageRunner(compiling).warm_up(self._admission.heaviest_default_job)

    def generate(self, request: GenerationRequest, on_progress: OnProgress | None = None) -> Result:
        files = request.inputs
        resolved, warnings = self._admission.resolve(request, inspect_inputs(files, self._admission.limits))
        record = JobRecord(id="inline", model=self._name, weights="", request=resolved, created_at=time.time())
        with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(1) as thread:
            folder = Path(temporary)
            layout, inputs = FileLayout(folder, folder), write_inputs(files, folder)
            for index in range(resolved.n):
                job = Job(record.part(index), resolved.for_output(index), warnings, inputs=inputs)
                job.trajectory = Trajectory(folder / job.id) if resolved.wants_trajectory else None
                file = OutputFile(layout, index, job, thread)
                try:
                    self._run(job, record, file, on_progress)
                    record.files += (file.finish(),)
                except Exception as error:
                    file.discard()
                    raise JobError(failures.explain(error), code=failures.kind_of(error)) from error
            record.warnings = list(dict.fromkeys(warnings))
            record.usage.peak_memory_mb = memory.PeakMemory(self._runner.stages[-1].stage.context.device).megabytes()
            paths = {
                record.file_name(kind, index): layout.output(index, kind)
                for index in range(resolved.n)
                for kind in FILE_KINDS
            }
            return result_of(record, lambda name: paths[name].read_bytes())

    def _run(self, job: Job, record: JobRecord, file: OutputFile, on_progress: OnProgress | None) -> None:
        stages, durations = self._runner.stages, record.usage.stage_durations
        before = time.monotonic()
        for result in self._runner.run(self._runner.jobs_per_stage(job), ResumePoint(0, 0, {})):
            pool, now = stages[result.stage_index].pool.name, time.monotonic()
            durations[pool], before = durations.get(pool, 0.0) + now - before, now
            if result.output is not None and result.stage_index == len(stages) - 1:
                file.put(result.output)
            if on_progress and (fraction := self._runner.fraction_done(result)) is not None:
                on_progress(ProgressEvent(job.id, pool, result.step, result.steps, int(100 * fraction)))
