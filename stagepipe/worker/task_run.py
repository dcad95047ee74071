"""Runs one task, from its first input to its report."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path

import torch

from stagepipe.errors import RequestError
from stagepipe.payload.flat import Flat
from stagepipe.protocol import from_worker
from stagepipe.protocol.from_worker import Failed, Finished, Progress, Released
from stagepipe.protocol.jobs import FileInfo
from stagepipe.protocol.manifest import PayloadRef
from stagepipe.protocol.to_worker import Setup
from stagepipe.stages.base import Job
from stagepipe.transport.connectors.connector_set import ConnectorSet
from stagepipe.worker import failures
from stagepipe.worker.device import Stopwatch
from stagepipe.worker.failures import run_or_exit
from stagepipe.worker.io.cache import CacheStore, JobCache
from stagepipe.worker.io.checkpoints import Checkpointer
from stagepipe.worker.io.folders import SharedFolders
from stagepipe.worker.io.output_file import OutputFile
from stagepipe.worker.memory import CardMemory, PeakMemory, return_free_pages
from stagepipe.worker.previews import PreviewSender
from stagepipe.worker.stage_runner import PendingStep, ResumePoint, StageRunner, StepResult
from stagepipe.worker.task_queue import AssignedTask, StoppedError, TaskQueue

logger = logging.getLogger(__name__)

_FEW_CHUNKS = 4
"""A stream no longer than this ends before the heap has grown much, so it is spared the page faults of trimming."""


@dataclass
class WorkerContext:
    """Holds what all of a worker's tasks use."""

    setup: Setup
    folders: SharedFolders
    device: torch.device
    runner: StageRunner
    connectors: ConnectorSet
    cache: CacheStore
    checkpoints: Checkpointer
    memory: PeakMemory
    card: CardMemory
    send: Callable[[from_worker.WorkReport], None]
    send_fatal: Callable[[from_worker.Fatal], None]
    file_thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "output"))
    steps_run: int = 0


class TaskRun:
    """Steps one task, and after each step reports, hands off, saves or stops."""

    def __init__(self, task: AssignedTask, context: WorkerContext, tasks: TaskQueue) -> None:
        self.task = task
        self.ran_out_of_memory = False
        self._context, self._runner, self._send, self._tasks = context, context.runner, context.send, tasks
        self._attempt = task.assign.attempt
        self._cache = JobCache(context.cache, task.assign.cache, context.device)
        self._job = self._make_job()
        self._file = self._make_file() if task.assign.next is None else None
        self._began = self.saved_at = time.monotonic()
        self._stopwatch = Stopwatch(context.device)
        self._unreported_s = self._send_s = self._fraction = 0.0
        self._batch_size = 1
        self._has_checkpoint = self._has_just_resumed = self._is_streaming = False
        self._last_ref: PayloadRef | None = None

    def steps(self) -> Iterator[PendingStep]:
        """Does the whole task, stopping before each step that may be shared with others."""
        outcome: Failed | Released | None = None
        try:
            with self._input_files() as self._job.inputs:
                yield from self._compute()
        except StoppedError:
            outcome = Released(self._attempt, time.monotonic() - self._began)
        except Exception as error:
            if failures.breaks_the_device(error):
                raise
            outcome = self._failed(error)
            self.ran_out_of_memory = outcome.kind == "out_of_memory"
        if self.ran_out_of_memory and self._context.device.type == "cuda" and not self.task.stop:
            # Neighbours free memory first, since another failure brings `low_memory`, which can change the result.
            self._context.card.ask_neighbours(self.task.assign.step_limit_s)
        # A failure may make the front process discard the job's checkpoints, and none may come after that.
        if self.task.stop == "suspend" or isinstance(outcome, Failed):
            self._context.checkpoints.flush()
        if self.task.inputs:
            wait(self.task.inputs)  # A prefetch must not read a slot after it has been given back.
        peak_mb = self._context.memory.megabytes()
        if self._file:
            self._context.file_thread.submit(
                run_or_exit, self._context.send_fatal, self._report_outcome, outcome, peak_mb
            )
        else:
            self._report_outcome(outcome, peak_mb)

    def charge_batch_time(self, share_s: float, batch_size: int) -> None:
        """A step costs its share of the batch's time, and nothing of the time spent on other tasks."""
        self._stopwatch.restart()
        self._unreported_s, self._batch_size = share_s, batch_size

    def _make_job(self) -> Job:
        assign = self.task.assign
        job = Job(assign.job, assign.request, self.task.warnings, assign.low_memory, assign.warm_up, cache=self._cache)
        if job.request.wants_trajectory:
            folders = self._context.folders
            job.trajectory = folders.trajectory(folders.layout.trajectory(job.id))
        return job

    @contextlib.contextmanager
    def _input_files(self) -> Iterator[dict[str, Path]]:
        folders, paths = self._context.folders, {}
        with contextlib.ExitStack() as stack:
            for name, file_name in self.task.assign.input_files.items():
                try:
                    paths[name] = stack.enter_context(folders.reading(folders.layout.input(file_name)))
                except OSError as error:
                    raise failures.InputLostError(f"cannot fetch the request's {name}: {error.strerror}") from None
            yield paths

    def _make_file(self) -> OutputFile:
        def on_fragment(end: int) -> None:
            self._context.folders.deliver_part(layout.output(self._attempt, "stream"), end)
            self._send(from_worker.Fragment(self._attempt, end))

        layout, thread = self._context.folders.layout, self._context.file_thread
        return OutputFile(
            layout, self._attempt, self._job, thread, on_fragment if self.task.assign.emit_fragments else None
        )

    def _compute(self) -> Iterator[PendingStep]:
        task, jobs = self.task, self._runner.jobs_per_stage(self._job)
        previews = PreviewSender(self._runner, self._attempt, self._send)
        for start in self._inputs():
            if start.step or start.stage_index:
                logger.info("resuming after step %d", start.step, extra={"job": self._job.id})
                self._has_checkpoint = self._has_just_resumed = True
            for result in self._runner.iter_steps(jobs, start):
                if isinstance(result, PendingStep):
                    if not self._is_streaming:
                        yield result
                    if task.stop == "abort":
                        raise StoppedError
                    continue
                self._report(result)
                previews.offer(jobs, result, task.watched)
                if result.output is not None and result.stage_index == len(jobs) - 1:
                    self._emit(result.output)
                stop = task.stop  # Read once: a pause that came after the decision to save would lose steps.
                is_leaving = stop == "suspend" or task.preempt
                is_saved = stop != "abort" and self._save_if_due(jobs, result, is_leaving)
                if result.last and result.stage_index == len(jobs) - 1:
                    continue
                # If the checkpoint could not be written, the job keeps running here.
                if stop or (is_leaving and is_saved and self._context.checkpoints.flush()):
                    raise StoppedError

    def _inputs(self) -> Iterator[ResumePoint]:
        steps = self._runner.stages[0].stage.count_steps(self._job)
        self._send(
            Progress(attempt=self._attempt, step=0, steps=steps, fraction=0.0, steps_run=self._context.steps_run)
        )
        while True:
            if not self.task.inputs or self.task.stop:
                self._wait(lambda: self.task.inputs)
            start = self.task.inputs.popleft().result()
            index, last = start.values.get("meta.chunk_index", 0), start.values.get("meta.last_chunk", True)
            if index or not last:
                self._is_streaming = True
                self._send(from_worker.Consumed(self._attempt, index + 1))
            yield start
            if last:
                return

    def _wait(self, condition: Callable[[], object]) -> None:
        """For another worker, which is no part of a step's time."""
        self._unreported_s += self._stopwatch.lap_s()
        self._tasks.wait(self.task, condition)
        self._stopwatch.restart()

    def _report(self, result: StepResult) -> None:
        if not self._is_streaming:
            self._fraction = self._runner.fraction_done(result) or self._fraction
        self._context.steps_run += not self._job.warm_up
        progress = Progress(
            attempt=self._attempt,
            step=result.step,
            steps=result.steps,
            fraction=self._fraction,
            steps_run=self._context.steps_run,
            seconds=self._unreported_s + self._stopwatch.lap_s(),
            is_inference_step=self._runner.counts_as_inference_step(result),
            resumed=self._has_just_resumed,
        )
        self._send(progress)
        self._unreported_s, self._has_just_resumed = 0.0, False

    def _emit(self, output: Flat) -> None:
        if output["meta.chunk_index"] >= _FEW_CHUNKS and self._context.device.type == "cpu":
            return_free_pages()
        if self._file:
            self._file.put(output)
            return
        task, slots, connectors = self.task, self.task.assign.slots, self._context.connectors
        index, last = output["meta.chunk_index"], output["meta.last_chunk"]
        if index >= len(slots):
            self._wait(lambda: index - task.consumed < len(slots))
        began, to_adjacent_pool = time.monotonic(), task.assign.next == self._context.setup.pool.next
        ref = connectors.send(slots[index % len(slots)], output, index, last, to_adjacent_pool)
        self._send_s += time.monotonic() - began
        if last:
            self._last_ref = ref
        else:
            self._send(from_worker.OutputChunk(self._attempt, ref))

    def _save_if_due(self, jobs: list[Job], result: StepResult, is_leaving: bool) -> bool:
        checkpoints, job = self._context.checkpoints, self._job
        is_wanted = checkpoints.enabled or self.task.preempt
        if self._is_streaming or job.warm_up or not (is_wanted and self._runner.can_save(result.stage_index)):
            return False
        is_due = is_leaving or checkpoints.is_due(time.monotonic() - self.saved_at, self._batch_size)
        if result.output is None:
            if is_due:
                checkpoints.save(job, self._runner.resume_point_after(jobs, result))
                self.saved_at, self._has_checkpoint = time.monotonic(), True
            return is_due
        if result.stage_index + 1 < len(self._runner.stages):
            checkpoints.save(job, ResumePoint(result.stage_index + 1, 0, result.output))
            return True
        # A job that was worth saving midway has its output saved too, as has one whose output dies with this worker.
        if self._last_ref and (is_due or self._has_checkpoint or not self._last_ref.outlives_producer):
            checkpoints.save(job, ResumePoint(0, 0, result.output), self.task.assign.next)
        return False

    def _report_outcome(self, outcome: Finished | Failed | Released | None, peak_mb: float) -> None:
        """For the last pool this runs on the file's thread, so that the next job need not wait for the encoder."""
        if outcome is None:
            try:
                output = self._finish_file(self._file) if self._file else self._last_ref
                assert output is not None
                outcome = Finished(
                    attempt=self._attempt,
                    output=output,
                    seconds=time.monotonic() - self._began,
                    send_s=self._send_s,
                    receive_s=self.task.receive_s,
                    peak_memory_mb=peak_mb,
                    warnings=tuple(dict.fromkeys(self._job.warnings)),
                    cached=self._cache.sizes,
                )
            except Exception as error:  # noqa: BLE001 - a bad file fails its job alone
                outcome = self._failed(error)
        if self._file and not isinstance(outcome, Finished):
            self._file.discard()
            self._context.folders.drop_outputs(self._attempt)
        if self._job.trajectory:
            self._context.folders.drop(self._job.trajectory.folder)
        self._send(outcome)
        self._tasks.remove(self.task)

    def _finish_file(self, file: OutputFile) -> FileInfo:
        file_info = file.finish()
        self._context.folders.deliver_outputs(self._attempt)
        return file_info

    def _failed(self, error: Exception) -> Failed:
        kind, message = failures.kind_of(error), failures.explain(error)
        if isinstance(error, RequestError):
            code = None if error.code == RequestError.code else failures.as_name(error.code)
            return Failed(self._attempt, kind, message, code, error.param and failures.as_name(error.param))
        if self.task.stop != "abort":  # Its files may have been deleted under the step, which is nobody's fault.
            logger.warning(message, exc_info=error if kind == "stage_error" else None, extra={"job": self._job.id})
        return Failed(self._attempt, kind, message)
