"""Decides which of the workers that have a credit gets a job."""

from collections import OrderedDict
from collections.abc import Hashable

from stagepipe.scheduler.policy.worker_index import WorkerIndex
from stagepipe.scheduler.state import PoolState, ScheduledJob, Worker

_MOST_AFFINITIES = 10_000


class Router:
    """Applies one pool's routing policy."""

    def __init__(self, pool: PoolState, workers: WorkerIndex) -> None:
        self._pool = pool
        self._workers = workers
        self._affinities: OrderedDict[Hashable, Worker] = OrderedDict()

    def pick(self, job: ScheduledJob) -> Worker | None:
        if (first := self._workers.accepting.first()) is None:
            return None
        if job.suspect:
            return first[0]
        if self._pool.spec.routing == "cost":
            return min(self._workers.accepting, key=lambda worker: (_done_in_s(worker, job), len(worker.tasks)))
        home = self.preferred_worker(job)
        return home if home is not None and home in self._workers.accepting else first[0]

    def preferred_worker(self, job: ScheduledJob) -> Worker | None:
        return self._affinities.get(_affinity(job)) if self._affinities else None

    def remember(self, job: ScheduledJob, worker: Worker) -> None:
        """A job that spills over to another worker does not move its key's home."""
        if self._pool.spec.routing == "affinity" and (key := _affinity(job)):
            if self._affinities.get(key) not in self._pool.workers:
                self._affinities[key] = worker
            self._affinities.move_to_end(key)
            if len(self._affinities) > _MOST_AFFINITIES:
                self._affinities.popitem(last=False)


def _affinity(job: ScheduledJob) -> Hashable:
    request = job.spec.request
    return request.affinity_key or frozenset(lora.path for lora in request.loras)


def _done_in_s(worker: Worker, job: ScheduledJob) -> float:
    index = worker.pool.index
    jobs = [job, *(task.job for task in worker.tasks.values() if task.is_staying)]
    # One that has not been measured counts as fast, or it might never be tried.
    return sum(worker.costs.seconds(held.shape) * (1 - held.fraction_done[index]) for held in jobs)
