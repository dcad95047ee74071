"""Predicts from the cost model when jobs will end, and which pool holds them up."""

import heapq
import math
from collections.abc import Iterable, Sequence
from functools import cache

from stagepipe.scheduler.state import PoolState, ScheduledJob, TenantState


def finish_times(jobs: Iterable[ScheduledJob], pools: Sequence[PoolState]) -> dict[str, float]:
    """Seconds from now, if no other job comes. A job that needs an unmeasured or empty pool is left out."""
    seconds = cache(lambda index, shape: pools[index].costs.seconds(shape))
    free_in = [[0.0] * len(pool.workers) for pool in pools]
    finished_in = {}
    for job in _in_expected_order(jobs):
        ahead = [pool for pool in job.route if job.fraction_done[pool.index] < 1]
        if all(pool.workers and pool.costs.is_measured for pool in ahead):
            at = 0.0
            for index in (pool.index for pool in ahead):
                at = max(at, free_in[index][0]) + seconds(index, job.shape) * (1 - job.fraction_done[index])
                heapq.heapreplace(free_in[index], at)
            finished_in[job.id] = at
    return finished_in


def _in_expected_order(jobs: Iterable[ScheduledJob]) -> list[ScheduledJob]:
    """A job that has no turn yet gets the one that it would have after its tenant's better jobs."""
    keys, next_turns = {}, dict[TenantState, float]()
    for job in sorted(jobs, key=lambda job: job.priority_key):
        priority, turn, *rest = job.priority_key
        if job.tenant and job not in job.tenant.begun:
            turn = next_turns.get(job.tenant, job.tenant.clock)
            next_turns[job.tenant] = turn + job.remaining_s / job.tenant.terms.weight
        keys[job] = (job.running_since is None, priority, turn, *rest)
    return sorted(keys, key=keys.__getitem__)


def departure_gap_s(pools: Sequence[PoolState]) -> float:
    """The time between two jobs leaving the slowest pool."""
    return max(pool.backlog_s / max(pool.jobs_ahead, 1) / max(len(pool.workers), 1) for pool in pools)


def bottleneck(pools: Sequence[PoolState], now: float) -> PoolState | None:
    """The busiest of the pools that jobs wait for. Those before it have queues too, but stand idle for lack of room."""
    waited_for = [
        pool for pool in pools if pool.queue or pool.parked or any(len(worker.tasks) > 1 for worker in pool.workers)
    ]
    return max(waited_for, key=lambda pool: pool.busy.share(now) if pool.workers else math.inf, default=None)
