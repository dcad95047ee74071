"""Gives one pool's waiting jobs to its workers, and takes work back when a more urgent job needs its place."""

from collections.abc import Callable

from stagepipe.scheduler.policy.routing import Router
from stagepipe.scheduler.policy.worker_index import WorkerIndex
from stagepipe.scheduler.resources import ResourceManager
from stagepipe.scheduler.state import Policy, PoolState, ScheduledJob, Task, Worker


class Dispatcher:
    """Assigns, preempts and recalls work in one pool."""

    def __init__(
        self,
        pool: PoolState,
        policy: Policy,
        resources: ResourceManager,
        assign: Callable[[ScheduledJob, Worker], Task],
    ) -> None:
        self.pool = pool
        self.workers = WorkerIndex(pool, policy.max_preempted)
        self._router = Router(pool, self.workers)
        self._max_preempted = policy.max_preempted
        self._resources = resources
        self._assign = assign

    def run(self) -> None:
        workers, queue = self.workers, self.pool.queue
        self._refresh_changed()
        # The first jobs in the queue already have workers being cleared for them.
        while (job := queue.nth(0 if workers.idle else len(workers.awaiting_release))) and (
            worker := self._choose(job)
        ):
            self._preempt_for(worker, job)
            if workers.can_take(worker, job):
                self._give(job, worker)
            elif not self.pool.dirty_workers:
                break
            self._refresh_changed()
        while not queue and workers.with_movable_prefetch and len(workers.idle) > len(workers.recalling):
            tasks = next(iter(workers.with_movable_prefetch)).tasks.values()
            self._resources.reclaim(next(task for task in tasks if task.can_move), "recall")
            self._refresh_changed()
        self.pool.needs_dispatch = False

    def _refresh_changed(self) -> None:
        while self.pool.dirty_workers:
            worker = self.pool.dirty_workers.popitem()[0]
            if len(worker.tasks) > 1 and worker in self.pool.workers:
                self._preempt_for(worker)
            self.workers.refresh(worker)

    def _choose(self, job: ScheduledJob) -> Worker | None:
        workers, routed = self.workers, self._router.pick(job)
        if workers.idle:
            return routed
        may_preempt = len(self.pool.preempted) < self._max_preempted
        at_once = workers.preemptible_by(job, workers.preempt_thresholds) if may_preempt else None
        if at_once or job.suspect:
            return at_once
        return routed or workers.preemptible_by(job, workers.recall_thresholds)

    def _give(self, job: ScheduledJob, worker: Worker) -> None:
        is_chosen_over_idle = bool(self.workers.idle) and worker not in self.workers.idle
        self._router.remember(job, worker)
        task = self._assign(job, worker)
        task.is_pinned = is_chosen_over_idle or self._router.preferred_worker(job) is worker

    def _preempt_for(self, worker: Worker, newcomer: ScheduledJob | None = None) -> None:
        """Reclaims each task that is outranked by the newcomer or by a task behind it, since tasks run in turn."""
        if not worker.tasks:
            return
        staying = [task for task in worker.tasks.values() if task.is_staying]
        best, outranked = newcomer, []
        for task in reversed(staying):
            if best and best.priority_key < task.job.preempt_threshold:
                outranked.append(task)
            elif best is None or task.job.priority_key < best.priority_key:
                best = task.job
        room = self.pool.spec.max_batch - (len(staying) - len(outranked) + (newcomer is not None))
        if best and room > 0:
            alike = [task for task in outranked if _can_share_steps(task.job, best)]
            outranked = [task for task in outranked if task not in alike[-room:]]  # Those can run beside it.
        for task in outranked:
            if not task.started:
                self._resources.reclaim(task, "recall")
            elif worker.can_checkpoint and len(self.pool.preempted) < self._max_preempted:
                self.pool.preempted.add(task.job)
                self._resources.reclaim(task, "preempt")


def _can_share_steps(one: ScheduledJob, other: ScheduledJob) -> bool:
    return one.spec.request.batch_key == other.spec.request.batch_key and not (one.suspect or other.suspect)
