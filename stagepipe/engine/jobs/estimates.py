"""Predicts when jobs will end, and when a full queue will have room."""

import math
import time

from stagepipe.protocol.jobs import JobRecord
from stagepipe.scheduler.policy import forecast
from stagepipe.scheduler.scheduler import Scheduler

_LONGEST_RETRY_AFTER_S = 120
_FEW_JOBS = 32
_REUSE_S_PER_JOB = 2e-4
"""A forecast visits every job, so one of many jobs is reused for about fifty times as long as it took."""


class Estimates:
    """Answers from the scheduler's cost model."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._finish_in: dict[str, float] = {}
        self._made_at = -math.inf

    def eta_s(self, record: JobRecord) -> float | None:
        jobs, now = self._scheduler.jobs, time.monotonic()
        parts = [part for part in record.parts if part in jobs]
        if not parts:
            return None
        if len(jobs) <= _FEW_JOBS or now - self._made_at > len(jobs) * _REUSE_S_PER_JOB:
            self._finish_in, self._made_at = forecast.finish_times(jobs.values(), self._scheduler.pools), now
        finish_in = max(self._finish_in.get(part, math.inf) for part in parts)
        return None if finish_in == math.inf else round(max(finish_in - (now - self._made_at), 0.0), 2)

    def waiting_for(self, record: JobRecord) -> str | None:
        """The pool that a job is to go on in, unless a worker is computing one of its parts."""
        parts = [job for part in record.parts if (job := self._scheduler.jobs.get(part))]
        if any(part.running_since is not None for part in parts):
            return None
        pools = (part.tasks[0].worker.pool if part.tasks else part.parked_for or part.queued_in for part in parts)
        return next((pool.name for pool in pools if pool), None)

    def retry_after_s(self) -> int:
        return min(int(forecast.departure_gap_s(self._scheduler.pools)) + 1, _LONGEST_RETRY_AFTER_S)
