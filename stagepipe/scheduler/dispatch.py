"""Gives one pool's waiting jobs to its workers, and takes work back when a more urgent job needs its place."""

from collections.abc import Callable

from stagepipe.scheduler.policy.routing import Router
from stagepipe.scheduler.policy.worker_index import Roster
from stagepipe.scheduler.resources import Ledger
from stagepipe.scheduler.state import Job, Policy, Pool, Task, Worker


class Dispatcher:
    def __init__(self, pool: Pool, policy: Policy, ledger: Ledger, assign: Callable[[Job, Worker], Task]) -> None:
        self.pool = pool
        self.roster = Roster(pool, policy.max_paused)
        self._router = Router(pool, self.roster)
        self._max_paused = policy.max_paused
        self._ledger = ledger
        self._assign = assign

    def run(self) -> None:
        roster, queue = self.roster, self.pool.queue
        self._catch_up()
        # The first jobs in the queue already have workers being cleared for them.
        while (job := queue.nth(0 if roster.idle else len(roster.clearing))) and (worker := self._choose(job)):
            self._make_way(worker, job)
            if roster.can_take(worker, job):
                self._give(job, worker)
            elif not self.pool.changed:
                break
            self._catch_up()
        while not queue and roster.backed_up and len(roster.idle) > len(roster.recalling):
            tasks = next(iter(roster.backed_up)).tasks.values()
            self._ledger.take_back(next(task for task in tasks if task.can_move), "recall")
            self._catch_up()
        self.pool.has_news = False

    def _catch_up(self) -> None:
        while self.pool.changed:
            worker = self.pool.changed.popitem()[0]
            if len(worker.tasks) > 1 and worker in self.pool.workers:
                self._make_way(worker)
            self.roster.refresh(worker)

    def _choose(self, job: Job) -> Worker | None:
        roster, routed = self.roster, self._router.pick(job)
        if roster.idle:
            return routed
        may_pause = len(self.pool.paused) < self._max_paused
        at_once = roster.beaten_by(job, roster.to_start) if may_pause else None
        if at_once or job.suspect:
            return at_once
        return routed or roster.beaten_by(job, roster.to_queue)

    def _give(self, job: Job, worker: Worker) -> None:
        is_chosen_over_idle = bool(self.roster.idle) and worker not in self.roster.idle
        self._router.remember(job, worker)
        task = self._assign(job, worker)
        task.is_pinned = is_chosen_over_idle or self._router.home_of(job) is worker

    def _make_way(self, worker: Worker, newcomer: Job | None = None) -> None:
        """A worker runs its tasks in turn, so each one that a later one beats is taken back."""
        if not worker.tasks:
            return
        staying = [task for task in worker.tasks.values() if task.is_staying]
        best, beaten = newcomer, []
        for task in reversed(staying):
            if best and best.rank < task.job.bar:
                beaten.append(task)
            elif best is None or task.job.rank < best.rank:
                best = task.job
        room = self.pool.spec.max_batch - (len(staying) - len(beaten) + (newcomer is not None))
        if best and room > 0:
            alike = [task for task in beaten if _can_share_steps(task.job, best)]
            beaten = [task for task in beaten if task not in alike[-room:]]  # Those can run beside it.
        for task in beaten:
            if not task.started:
                self._ledger.take_back(task, "recall")
            elif worker.can_pause and len(self.pool.paused) < self._max_paused:
                self.pool.paused.add(task.job)
                self._ledger.take_back(task, "hand_over")


def _can_share_steps(one: Job, other: Job) -> bool:
    return one.spec.request.batch_key == other.spec.request.batch_key and not (one.suspect or other.suspect)
