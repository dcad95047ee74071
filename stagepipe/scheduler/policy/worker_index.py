"""Indexes one pool's workers by what it takes to get a job onto each, so that no event has to visit them all."""

import math

from stagepipe.scheduler.heap import KeyedHeap
from stagepipe.scheduler.state import PoolState, PriorityKey, ScheduledJob, Worker

_ANY_JOB: PriorityKey = (math.inf,)
_NO_JOB: PriorityKey = (-math.inf,)

Thresholds = KeyedHeap[Worker, PriorityKey]
"""Orders workers by the priority key that a job must beat to get onto them, the easiest first."""


class WorkerIndex:
    """Keeps the workers in heaps and sets, which `refresh` brings up to date one worker at a time."""

    def __init__(self, pool: PoolState, max_preempted: int) -> None:
        self.accepting: KeyedHeap[Worker, PriorityKey] = KeyedHeap()
        """They have a credit and room for an output. The least loaded is first, then the longest unused."""
        self.idle: dict[Worker, None] = {}
        """Those of `accepting` that have nothing to go on with."""
        self.preempt_thresholds: Thresholds = KeyedHeap()
        """A job that beats a worker's threshold here preempts it, and runs from the next step on."""
        self.recall_thresholds: Thresholds = KeyedHeap()
        """A job that beats a worker's threshold here takes the credit of a task that has not started."""
        self.awaiting_release: dict[Worker, None] = {}
        """They have no credit until work that they were asked to give back has come back."""
        self.recalling: dict[Worker, None] = {}
        self.with_movable_prefetch: dict[Worker, None] = {}
        """They hold a prefetch that an idle worker could have."""
        self._pool = pool
        self._max_preempted = max_preempted

    def can_take(self, worker: Worker, job: ScheduledJob) -> bool:
        return (
            _has_credit(worker)
            and not (job.suspect and worker.tasks)
            and job.priority_key < self._output_threshold(worker)
        )

    def preemptible_by(self, job: ScheduledJob, thresholds: Thresholds) -> Worker | None:
        """A running job's key improves with every step, so an entry is refreshed before it is used."""
        while (first := thresholds.first()) and job.priority_key < _negated(first[1]):
            self.refresh(first[0])
            if thresholds.first() == first:
                return first[0]
        return None

    def refresh(self, worker: Worker) -> None:
        is_listed, has_credit = worker in self._pool.workers, _has_credit(worker)
        staying = [task for task in worker.tasks.values() if task.is_staying]
        is_reclaiming = is_listed and len(staying) < len(worker.tasks)
        awaits_release = is_reclaiming and not has_credit
        output_threshold = self._output_threshold(worker) if is_listed and not awaits_release else _NO_JOB
        is_accepting = has_credit and output_threshold is _ANY_JOB
        ahead = [task for task in staying if task.is_prefetch] if len(worker.tasks) > 1 else []
        if is_accepting:
            self.accepting.put(worker, (len(staying), len(worker.tasks), worker.last_attempt))
        else:
            self.accepting.discard(worker)
        _set_member(self.idle, worker, is_accepting and not staying)
        _set_member(self.awaiting_release, worker, awaits_release)
        _set_member(
            self.recalling,
            worker,
            is_reclaiming and any(task.reclaim_mode == "recall" for task in worker.tasks.values()),
        )
        _set_member(
            self.with_movable_prefetch, worker, is_listed and bool(ahead) and not all(task.is_pinned for task in ahead)
        )
        start_threshold = credit_threshold = _NO_JOB
        if (staying or not is_accepting) and (worker.can_checkpoint or len(ahead) == len(staying)):
            start_threshold = min([output_threshold, *[task.job.preempt_threshold for task in staying]])
        if not is_accepting:
            credit_threshold = (
                output_threshold
                if has_credit
                else min(output_threshold, max([_NO_JOB, *[task.job.preempt_threshold for task in ahead]]))
            )
        _set_threshold(self.preempt_thresholds, worker, start_threshold)
        _set_threshold(self.recall_thresholds, worker, credit_threshold)

    def _output_threshold(self, worker: Worker) -> PriorityKey:
        """The key that a job must beat to exceed the worker's limit on unclaimed outputs, within a bound."""
        usual, waiting = worker.pool.spec.max_waiting_outputs, worker.waiting_outputs
        if len(waiting) < usual:
            return _ANY_JOB
        if len(worker.outputs) >= usual + worker.peak_handed_off + self._max_preempted or not self._max_preempted:
            return _NO_JOB
        return sorted(output.job.preempt_threshold for output in waiting)[usual - 1]


def _has_credit(worker: Worker) -> bool:
    tasks = worker.tasks
    return not tasks or (len(tasks) < worker.pool.spec.credits and not any(t.job.suspect for t in tasks.values()))


def _negated(priority_key: PriorityKey) -> PriorityKey:
    return tuple([-part for part in priority_key])


def _set_member(group: dict[Worker, None], worker: Worker, belongs: bool) -> None:
    if belongs:
        group[worker] = None
    else:
        group.pop(worker, None)


def _set_threshold(thresholds: Thresholds, worker: Worker, preempt_threshold: PriorityKey) -> None:
    if preempt_threshold is _NO_JOB:
        thresholds.discard(worker)
    else:
        thresholds.put(worker, _negated(preempt_threshold))
