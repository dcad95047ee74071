"""What the cost model says about the jobs in hand."""

import heapq
from collections.abc import Iterable, Sequence
from functools import cache

from stagepipe.scheduler.state import Job, Pool


def finish_times(jobs: Iterable[Job], pools: Sequence[Pool]) -> dict[str, float]:
    """Seconds from now, if no other job comes. A job that needs an unmeasured or empty pool is left out."""
    seconds = cache(lambda index, shape: pools[index].costs.seconds(shape))
    free_in = [[0.0] * len(pool.workers) for pool in pools]
    finished_in = {}
    for job in sorted(jobs, key=lambda job: (job.running_since is None, job.rank)):
        ahead = [pool for pool in job.route if job.done[pool.index] < 1]
        if all(pool.workers and pool.costs.is_measured for pool in ahead):
            at = 0.0
            for index in (pool.index for pool in ahead):
                at = max(at, free_in[index][0]) + seconds(index, job.shape) * (1 - job.done[index])
                heapq.heapreplace(free_in[index], at)
            finished_in[job.id] = at
    return finished_in


def departure_gap_s(pools: Sequence[Pool]) -> float:
    """The time between two jobs leaving the slowest pool."""
    return max(pool.backlog_s / max(pool.jobs_ahead, 1) / max(len(pool.workers), 1) for pool in pools)


def bottleneck(pools: Sequence[Pool]) -> Pool | None:
    """Pressure travels upstream, so it is the last pool that jobs queue for, or else that has some fetched ahead."""
    queued = [pool for pool in pools if pool.queue]
    backed_up = (pool for pool in reversed(pools) if any(len(worker.tasks) > 1 for worker in pool.workers))
    return queued[-1] if queued else next(backed_up, None)
