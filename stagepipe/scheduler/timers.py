"""Keeps at most one deadline for each job, worker and pool."""

import math
from collections.abc import Iterator

from stagepipe.scheduler.heap import KeyedHeap
from stagepipe.scheduler.policy import deadlines, retries
from stagepipe.scheduler.state import Policy, PoolState, ScheduledJob, Worker, WorkerState


class Timers:
    """Holds the deadlines in a heap, so that the driver needs only one real timer."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._heap: KeyedHeap[ScheduledJob | Worker | PoolState, float] = KeyedHeap()

    @property
    def next_deadline(self) -> float | None:
        first = self._heap.first()
        return first[1] if first else None

    def take_due(self, now: float) -> Iterator[ScheduledJob | Worker | PoolState]:
        while (first := self._heap.first()) and first[1] <= now:
            self._heap.discard(first[0])
            yield first[0]

    def watch(self, worker: Worker) -> None:
        if worker.tasks and worker.state is WorkerState.READY:
            self._heap.put(worker, deadlines.worker_deadline(worker, self._policy)[0])
        else:
            self._heap.discard(worker)

    def retime(self, job: ScheduledJob, now: float) -> None:
        """Call it whenever the job may have begun or ceased to run."""
        deadlines.update_run_clock(job, now)
        if job.state.ended:
            self._heap.discard(job)
        else:  # A timer that is too early only has the job looked at again.
            when = min(deadlines.job_deadline(job, self._policy)[0], deadlines.urgent_at(job))
            when = min(when, job.retry_at) if job.retry_at > now else when
            if when < (self._heap.key_of(job) or math.inf):
                self._heap.put(job, when)

    def back_off(self, pool: PoolState, now: float) -> None:
        pool.storage_failures += 1
        pool.backing_off = True
        self._heap.put(pool, now + retries.storage_wait_s(pool.storage_failures))
