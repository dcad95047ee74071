"""The compute thread: takes a task, steps it, and reports."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from stagepipe.payload.flat import Flat, flatten
from stagepipe.payload.trajectory import Trajectory
from stagepipe.protocol import files
from stagepipe.protocol.from_worker import (
    Checkpointed,
    Chunk,
    Consumed,
    Failed,
    Finished,
    Fragment,
    FromWorker,
    Progress,
    Released,
)
from stagepipe.protocol.manifest import Parcel
from stagepipe.protocol.to_worker import Setup
from stagepipe.stages.base import Job
from stagepipe.transport.connectors import Connectors
from stagepipe.worker import failures, memory
from stagepipe.worker.board import Board, StoppedError, Task
from stagepipe.worker.chain import Chain, Position, Stepped
from stagepipe.worker.checkpoints import Checkpoints
from stagepipe.worker.output_file import OutputFile
from stagepipe.worker.previews import Previews
from stagepipe.worker.threads import run_or_exit

logger = logging.getLogger(__name__)


@dataclass
class _Run:
    """One task while it is being computed."""

    task: Task
    job: Job
    file: OutputFile | None
    began: float
    saved_at: float
    step_began: float
    send_s: float = 0.0
    has_checkpoint: bool = False
    has_just_resumed: bool = False
    is_streaming: bool = False
    fraction: float = 0.0
    last_parcel: Parcel | None = None


class Runner:
    def __init__(
        self,
        setup: Setup,
        chain: Chain,
        board: Board,
        connectors: Connectors,
        checkpoints: Checkpoints,
        send: Callable[[FromWorker], None],
    ) -> None:
        self._setup = setup
        self._chain = chain
        self._board = board
        self._connectors = connectors
        self._checkpoints = checkpoints
        self._send = send
        self._device = chain.links[0].stage.context.device
        self._file_thread = ThreadPoolExecutor(1, "output")
        self._steps_run = 0

    def run_forever(self) -> NoReturn:
        while True:
            if self._run(self._board.next_task()) == "out_of_memory":
                failures.free_memory()  # Only now, with the exception gone, are its tensors unreferenced.

    def _run(self, task: Task) -> str | None:
        assign, now = task.assign, time.monotonic()
        job = self._job_for(task)
        file = None
        if assign.next is None:
            on_fragment = (lambda end: self._send(Fragment(assign.attempt, end))) if assign.live else None
            file = OutputFile(Path(self._setup.work_folder), assign.attempt, job, self._file_thread, on_fragment)
        run = _Run(task, job, file, began=now, saved_at=now, step_began=now)
        outcome: Failed | Released | None = None
        try:
            memory.reset_peak(self._device)
            self._compute(run)
        except StoppedError:
            outcome = Released(assign.attempt, time.monotonic() - now)
        except Exception as error:
            if failures.breaks_the_device(error):
                raise
            outcome = self._failed(run, error)
        if task.stop == "pause":
            self._checkpoints.flush()
        wait(task.inputs)  # A prefetch must not read a slot after it has been given back.
        peak_mb = memory.peak_mb(self._device)
        if file:
            self._file_thread.submit(run_or_exit, self._send, self._conclude, run, outcome, peak_mb)
        else:
            self._conclude(run, outcome, peak_mb)
        return outcome.kind if isinstance(outcome, Failed) else None

    def _job_for(self, task: Task) -> Job:
        assign = task.assign
        job = Job(assign.job, assign.request, task.warnings, assign.low_memory, assign.warm_up)
        job.image_file = Path(assign.image_file) if assign.image_file else None
        if job.request.wants_trajectory:
            folder = files.checkpoint_file(Path(self._setup.checkpoint_folder), job.id, files.TRAJECTORY)
            job.trajectory = Trajectory(folder)
        return job

    def _compute(self, run: _Run) -> None:
        jobs, previews = self._chain.views_of(run.job), Previews(self._chain, run.task.assign.attempt, self._send)
        for start in self._inputs(run):
            if start.step or start.link:
                logger.info("resuming after step %d", start.step, extra={"job": run.job.id})
                run.has_checkpoint = run.has_just_resumed = True
            for stepped in self._chain.run(jobs, start):
                self._report(run, stepped)
                if run.task.watched:
                    previews.offer(jobs, stepped)
                if stepped.output is not None and stepped.link == len(jobs) - 1:
                    self._emit(run, stepped.output)
                stop = run.task.stop  # Read once: a pause that came after the decision to save would lose steps.
                is_leaving = stop == "pause" or run.task.hand_over
                is_saved = stop != "abort" and self._save_if_due(run, stepped, is_leaving)
                if stepped.last and stepped.link == len(jobs) - 1:
                    continue
                # With the disk full, the job is better finished here.
                if stop or (is_leaving and is_saved and self._checkpoints.flush()):
                    raise StoppedError

    def _inputs(self, run: _Run) -> Iterator[Position]:
        task, attempt = run.task, run.task.assign.attempt
        steps = self._chain.links[0].stage.count_steps(run.job)
        self._send(Progress(attempt=attempt, step=0, steps=steps, fraction=0.0, steps_run=self._steps_run))
        while True:
            self._wait(run, lambda: task.inputs)
            start = task.inputs.popleft().result()
            index, last = start.values.get("meta.chunk_index", 0), start.values.get("meta.last_chunk", True)
            if index or not last:
                run.is_streaming = True
                self._send(Consumed(attempt, index + 1))
            yield start
            if last:
                return

    def _wait(self, run: _Run, condition: Callable[[], object]) -> None:
        began = time.monotonic()
        self._board.wait(run.task, condition)
        run.step_began += time.monotonic() - began

    def _report(self, run: _Run, stepped: Stepped) -> None:
        began, run.step_began = run.step_began, time.monotonic()
        if not run.is_streaming:
            run.fraction = self._chain.fraction_done(stepped) or run.fraction
        self._steps_run += not run.job.warm_up
        self._send(
            Progress(
                attempt=run.task.assign.attempt,
                step=stepped.step,
                steps=stepped.steps,
                fraction=run.fraction,
                steps_run=self._steps_run,
                seconds=run.step_began - began,
                repeats=self._chain.links[stepped.link].stage.State is not None,
                resumed=run.has_just_resumed,
            )
        )
        run.has_just_resumed = False

    def _emit(self, run: _Run, output: Flat) -> None:
        if run.file:
            run.file.put(output)
            return
        task, slots = run.task, run.task.assign.slots
        index, last = output["meta.chunk_index"], output["meta.last_chunk"]
        if index >= len(slots):
            self._wait(run, lambda: index - task.consumed < len(slots))
        # Trials are held only with the next pool. A job that skips it takes the connector that always works.
        is_usual_edge = task.assign.next == self._setup.pool.next
        connector, began = self._connectors.output if is_usual_edge else self._connectors["shm"], time.monotonic()
        parcel = connector.send(slots[index % len(slots)], output, index, last)
        run.send_s += time.monotonic() - began
        if last:
            run.last_parcel = parcel
        else:
            self._send(Chunk(task.assign.attempt, parcel))

    def _save_if_due(self, run: _Run, stepped: Stepped, is_leaving: bool) -> bool:
        is_wanted = self._checkpoints.enabled or run.task.hand_over
        if run.is_streaming or run.job.warm_up or not (is_wanted and self._chain.can_save(stepped.link)):
            return False
        is_due = is_leaving or self._checkpoints.is_due(time.monotonic() - run.saved_at)
        if stepped.output is None:
            if is_due:
                self._checkpoints.save(run.job, Position(stepped.link, stepped.step, flatten(stepped.state)))
                run.saved_at, run.has_checkpoint = time.monotonic(), True
            return is_due
        if stepped.link + 1 < len(self._chain.links):
            self._checkpoints.save(run.job, Position(stepped.link + 1, 0, stepped.output))
            return True
        if run.last_parcel and (is_due or run.has_checkpoint or not run.last_parcel.outlives_producer):
            self._checkpoints.save(run.job, Position(0, 0, stepped.output), run.task.assign.next)
        return False

    def _conclude(self, run: _Run, outcome: Finished | Failed | Released | None, peak_mb: float) -> None:
        """For the last pool this runs on the file's thread, so that the next job need not wait for the encoder."""
        if outcome is None:
            try:
                output = run.file.finish() if run.file else run.last_parcel
                assert output is not None
                outcome = Finished(
                    attempt=run.task.assign.attempt,
                    output=output,
                    seconds=time.monotonic() - run.began,
                    send_s=run.send_s,
                    receive_s=run.task.receive_s,
                    peak_memory_mb=peak_mb,
                    warnings=tuple(dict.fromkeys(run.job.warnings)),
                )
            except Exception as error:  # noqa: BLE001 - a bad file fails its job alone
                outcome = self._failed(run, error)
        if run.file and not isinstance(outcome, Finished):
            run.file.discard()
        if run.job.trajectory and not isinstance(outcome, Finished):
            self._send(Checkpointed(run.job.id, files.TRAJECTORY))  # It may have been written after the job's end.
        self._send(outcome)
        self._board.remove(run.task)

    def _failed(self, run: _Run, error: Exception) -> Failed:
        kind, message = failures.kind_of(error), failures.explain(error)
        logger.warning(message, exc_info=error if kind == "stage_error" else None, extra={"job": run.job.id})
        return Failed(run.task.assign.attempt, kind, message)
