"""Which of the workers that have a credit gets a job."""

from collections import OrderedDict
from collections.abc import Hashable

from stagepipe.scheduler.policy.worker_index import Roster
from stagepipe.scheduler.state import Job, Pool, Worker

_MOST_HOMES = 10_000


class Router:
    def __init__(self, pool: Pool, roster: Roster) -> None:
        self._pool = pool
        self._roster = roster
        self._homes: OrderedDict[Hashable, Worker] = OrderedDict()

    def pick(self, job: Job) -> Worker | None:
        if (first := self._roster.open.first()) is None:
            return None
        if job.suspect:
            return first[0]
        if self._pool.spec.routing == "cost":
            return min(self._roster.open, key=lambda worker: (_done_in_s(worker, job), len(worker.tasks)))
        home = self.home_of(job)
        return home if home is not None and home in self._roster.open else first[0]

    def home_of(self, job: Job) -> Worker | None:
        return self._homes.get(_affinity(job)) if self._homes else None

    def remember(self, job: Job, worker: Worker) -> None:
        """A job that spills over to another worker does not move its key's home."""
        if self._pool.spec.routing == "affinity" and (key := _affinity(job)):
            if self._homes.get(key) not in self._pool.workers:
                self._homes[key] = worker
            self._homes.move_to_end(key)
            if len(self._homes) > _MOST_HOMES:
                self._homes.popitem(last=False)


def _affinity(job: Job) -> Hashable:
    request = job.spec.request
    return request.affinity_key or frozenset(lora.path for lora in request.loras)


def _done_in_s(worker: Worker, job: Job) -> float:
    index = worker.pool.index
    jobs = [job, *(task.job for task in worker.tasks.values() if task.is_staying)]
    # One that has not been measured counts as fast, or it might never be tried.
    return sum(worker.costs.seconds(held.shape) * (1 - held.done[index]) for held in jobs)
