"""Runs the compute thread, which takes tasks and advances them, one at a time or as a batch."""

import logging
from collections.abc import Iterator

from stagepipe.worker import failures
from stagepipe.worker.device import Stopwatch
from stagepipe.worker.memory import return_free_pages
from stagepipe.worker.stage_runner import PendingStep
from stagepipe.worker.task_queue import AssignedTask, TaskQueue
from stagepipe.worker.task_run import TaskRun, WorkerContext

logger = logging.getLogger(__name__)

_IDLE_AFTER_S = 0.1
"""A job that follows sooner finds the blocks of the one before it still cached."""


class ComputeLoop:
    """Picks the next task, and forms batches."""

    def __init__(self, context: WorkerContext, tasks: TaskQueue) -> None:
        self._context = context
        self._tasks = tasks
        self._max_batch = context.setup.pool.max_batch
        self._batch: dict[TaskRun, tuple[Iterator[PendingStep], PendingStep]] = {}
        """Tasks that stand before a step that can be shared. Without batching a task never stops there."""
        self._queue_jumps = 0
        """Tasks that have joined ahead of the first in line."""

    def run(self) -> None:
        """Runs until the task queue is closed."""
        while first := self._next_task():
            self._queue_jumps = 0
            self._context.memory.reset()
            self._begin(first)
            while self._batch:
                while len(self._batch) < self._max_batch and (task := self._next_to_join(first)):
                    self._begin(task)
                self._take_steps()
            if first.assign.warm_up:
                return_free_pages()

    def _next_task(self) -> AssignedTask | None:
        """An idle worker keeps only its weights, since it cannot know who else is on its card."""
        if self._context.device.type == "cuda" and self._tasks.stays_idle(_IDLE_AFTER_S):
            self._context.card.release()
        return self._tasks.next_task()

    def _next_to_join(self, first: AssignedTask) -> AssignedTask | None:
        """Finds a task that can join the batch. At most `max_batch` may overtake one that cannot."""
        for place, task in enumerate(self._tasks.waiting()):
            if place and self._queue_jumps >= self._max_batch:
                break
            is_ready = task.assign.request.batch_key == first.assign.request.batch_key and task.inputs[0].done()
            if is_ready and self._tasks.take(task):
                self._queue_jumps += place > 0
                return task
        return None

    def _begin(self, task: AssignedTask) -> None:
        run = TaskRun(task, self._context, self._tasks)
        self._advance(run, run.steps())

    def _take_steps(self) -> None:
        batch, self._batch = self._batch, {}
        stopwatch = Stopwatch(self._context.device)
        self._run_batched_step([pending for run, (_, pending) in batch.items() if run.task.stop != "abort"])
        share_s = stopwatch.lap_s() / len(batch)
        # Only one checkpoint is written at a time, so the task that has gone longest without one asks first.
        for run in sorted(batch, key=lambda run: run.saved_at):
            run.charge_batch_time(share_s, len(batch))
            self._advance(run, batch[run][0])
        self._batch = {
            run: self._batch[run] for run in batch if run in self._batch
        }  # A steady order saves the stage work.

    def _run_batched_step(self, pending: list[PendingStep]) -> None:
        """If that fails, each takes its step alone, so that only a job that is to blame fails."""
        try:
            self._context.runner.batch(pending)
            return
        except Exception as error:
            if failures.breaks_the_device(error):
                raise
            logger.warning("%d jobs take this step one by one: %s", len(pending), failures.explain(error))
        failures.free_memory()

    def _advance(self, run: TaskRun, steps: Iterator[PendingStep]) -> None:
        if pending := next(steps, None):
            self._batch[run] = steps, pending
        elif run.ran_out_of_memory:
            failures.free_memory()  # Only now, with the exception gone, are its tensors unreferenced.
