"""Keeps the jobs that something has happened to lately, with when each was on which worker. Nothing here is stored."""

import time
from collections import OrderedDict, deque

from msgspec import Struct

from stagepipe.engine.jobs.handle import JobHandle
from stagepipe.scheduler import commands

_MOST_JOBS, _MOST_SPANS = 50, 100


class Span(Struct):
    """Records one stay of a job on a worker."""

    stage: str
    worker: str
    start: float
    end: float | None = None


class Timeline:
    """Collects one job's spans."""

    def __init__(self) -> None:
        self.spans: deque[Span] = deque(maxlen=_MOST_SPANS)
        self.waits: dict[str, float] = {}
        """The seconds that it has waited for each pool."""
        self._open: dict[tuple[str, str], Span] = {}

    def record(self, update: commands.JobStarted | commands.JobLeftWorker) -> None:
        if isinstance(update, commands.JobStarted):
            self._open[update.job, update.pool] = span = Span(update.pool, update.worker, time.time())
            self.spans.append(span)
            self.waits[update.pool] = self.waits.get(update.pool, 0.0) + update.waited_s
        elif ended := self._open.pop((update.job, update.pool), None):
            ended.end = time.time()


class RecentJobs:
    """Holds a bounded number of jobs with their timelines, for the page."""

    def __init__(self) -> None:
        self._jobs: OrderedDict[str, tuple[JobHandle, Timeline]] = OrderedDict()

    def note(self, job: JobHandle, timeline: Timeline) -> None:
        self._jobs[job.record.id] = job, timeline
        self._jobs.move_to_end(job.record.id)
        if len(self._jobs) > _MOST_JOBS:
            self._jobs.popitem(last=False)

    def forget(self, job: str) -> None:
        self._jobs.pop(job, None)

    def newest_first(self) -> list[tuple[JobHandle, Timeline]]:
        return sorted(self._jobs.values(), key=lambda entry: -entry[0].record.created_at)
