"""Decides which job goes first, and how much work each pool has ahead of it.

A priority key does not change with time, so a waiting job keeps its place in a heap. Ageing comes from a clock added
to the keys of later arrivals. It runs only while the oldest waiting job is passed over: waiting in turn earns nothing.
"""

import operator
from collections.abc import Collection, Sequence

from stagepipe.protocol.from_worker import Progress
from stagepipe.scheduler.costs import CostModel, Shape
from stagepipe.scheduler.heap import KeyedHeap
from stagepipe.scheduler.state import Policy, PoolState, ScheduledJob, Task, Worker

_WORTHWHILE_SHARE, _WORTHWHILE_S = 0.25, 0.02
"""By how much a job must be shorter than another to displace it."""
_MOST_SHAPES = 4096


class PriorityPolicy:
    """Gives each job its priority key, and learns the pools' costs."""

    def __init__(self, pools: Sequence[PoolState], policy: Policy) -> None:
        self._pools = pools
        self._policy = policy
        self._predictions: dict[Shape, tuple[float, ...]] = {}
        """Fixed until `revise`, so that equal jobs stay in the order of their arrival."""
        self._waiting: KeyedHeap[ScheduledJob, float] = KeyedHeap()
        self._age = 0.0
        self._aged_at = 0.0
        self._is_outdated = False
        self._measurements = 0

    def admit(self, job: ScheduledJob) -> None:
        job.ageing_offset, job.predicted_s, job.fraction_done = (
            self._age,
            self._predict(job.shape),
            [1.0] * len(self._pools),
        )
        for pool in job.route:
            self.set_fraction_done(job, pool, 0.0)
            pool.arrived_jobs += 1
            pool.arrived_s += job.predicted_s[pool.index]

    def dismiss(self, job: ScheduledJob) -> None:
        """Takes the job's unfinished work out of the pools' load."""
        for pool in job.route:
            pool.arrived_s -= job.left_s(pool)
            self.set_fraction_done(job, pool, 1.0)
        self._waiting.discard(job)

    def set_job_waiting(self, job: ScheduledJob, is_waiting: bool) -> None:
        if is_waiting:
            self._waiting.put(job, job.order)
        else:
            self._waiting.discard(job)

    def set_fraction_done(self, job: ScheduledJob, pool: PoolState, fraction: float) -> None:
        before, job.fraction_done[pool.index] = job.fraction_done[pool.index], fraction
        change_s = job.predicted_s[pool.index] * (before - fraction)
        pool.jobs_ahead += (fraction < 1) - (before < 1)
        pool.backlog_s = pool.backlog_s + change_s if pool.jobs_ahead else 0.0

    def update_key(self, job: ScheduledJob) -> None:
        remaining_s = job.remaining_s = sum(job.predicted_s) - sum(
            map(operator.mul, job.predicted_s, job.fraction_done)
        )
        if job.is_urgent and job.spec.deadline is not None:
            score = job.spec.deadline
        else:
            score = 0.0 if self._policy.order == "fifo" else remaining_s + job.ageing_offset
        tier = (job.spec.request.priority, job.turn, not job.is_urgent)
        job.priority_key = (*tier, score, job.order)
        job.preempt_threshold = (*tier, score - _WORTHWHILE_SHARE * remaining_s - _WORTHWHILE_S, 0)

    def send_to_back(self, job: ScheduledJob, order: int) -> None:
        job.order, job.ageing_offset = order, self._age

    def age(self, task: Task, step_s: float, now: float) -> None:
        """The task has taken a step. Steps that ran side by side count once."""
        if (first := self._waiting.first()) and (oldest := first[0]).order < task.job.order:
            waits_in = oldest.queued_in or (oldest.tasks[-1].worker.pool if oldest.tasks else task.worker.pool)
            if waits_in.index <= task.worker.pool.index:
                self._age += self._policy.ageing * min(step_s, now - self._aged_at)
                self._aged_at = now

    def learn_step(self, task: Task, step: Progress) -> None:
        self._measurements += 1
        if step.is_inference_step:
            shape = task.job.shape
            for costs in _models_of(task.worker):
                self._is_outdated |= costs.per_pass.add(shape.size, step.seconds * step.steps / shape.passes)
        else:
            task.fixed_cost_s += step.seconds

    def learn_task(self, task: Task) -> None:
        """A task that has resumed may have left out some of its pool's stages, so its time is not learnt."""
        if task.fixed_cost_s and not (task.may_resume and task.worker.can_checkpoint):
            for costs in _models_of(task.worker):
                self._is_outdated |= costs.once.add(task.job.shape.size, task.fixed_cost_s)

    def needs_revision(self, jobs: int) -> bool:
        """A revision visits every job, so with many it has to wait its turn."""
        return (self._is_outdated or len(self._predictions) > jobs + _MOST_SHAPES) and self._measurements >= jobs // 8

    def revise(self, jobs: Collection[ScheduledJob]) -> None:
        self._predictions.clear()
        self._is_outdated, self._measurements = False, 0
        for job in jobs:
            job.predicted_s = self._predict(job.shape)
            self.update_key(job)
        for pool in self._pools:
            pool.backlog_s = sum(job.left_s(pool) for job in jobs)

    def _predict(self, shape: Shape) -> tuple[float, ...]:
        if shape not in self._predictions:
            self._predictions[shape] = tuple(pool.costs.seconds(shape) for pool in self._pools)
        return self._predictions[shape]


def _models_of(worker: Worker) -> tuple[CostModel, ...]:
    return (worker.pool.costs, worker.costs) if worker.pool.spec.routing == "cost" else (worker.pool.costs,)
