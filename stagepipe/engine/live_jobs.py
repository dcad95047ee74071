"""The jobs that have not ended: what the scheduler says about them, and how each comes to rest."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from stagepipe.engine.changes import Changes
from stagepipe.engine.database import StorageUnavailableError
from stagepipe.engine.folders import Folders
from stagepipe.engine.served_model import ServedModel
from stagepipe.engine.store import JobStore
from stagepipe.engine.vitals import Vitals
from stagepipe.errors import JobError
from stagepipe.protocol import files
from stagepipe.protocol.events import ProgressEvent, Result, result_of
from stagepipe.protocol.jobs import Failure, JobRecord, JobState, state_after
from stagepipe.scheduler import commands, events

logger = logging.getLogger(__name__)

_COMMIT_RETRY_S = 1.0


@dataclass(eq=False)
class LiveJob:
    record: JobRecord
    durable: bool
    """It is in the store, and outlives both its client and this process."""
    checkpoints: set[str] = field(default_factory=set)
    """Pools whose checkpoint files go when the job's end is safe."""
    model: ServedModel | None = None
    """Set once the scheduler has the job."""
    ending: bool = False
    latest: ProgressEvent | None = None
    output: Path | None = None
    changes: Changes = field(default_factory=Changes)

    async def wait(self, timeout_s: float | None = None) -> bool:
        return await self.changes.wait_until(lambda: self.record.state.ended, timeout_s)

    async def result(self) -> Result:
        await self.wait()
        if failure := self.record.failure:
            raise JobError(failure.message, code=failure.code, stage=failure.stage)
        assert self.output
        return result_of(self.record, await asyncio.to_thread(self.output.read_bytes))

    async def follow(self) -> AsyncIterator[ProgressEvent]:
        """Until the job ends. A slow listener skips to the latest event, so nothing is buffered for it."""
        seen = None

        def has_news() -> bool:
            return self.latest is not seen

        while await self.changes.wait_until(lambda: has_news() or self.record.state.ended) and has_news():
            seen = self.latest
            assert seen
            yield seen


class LiveJobs:
    def __init__(
        self, folders: Folders, store: JobStore, vitals: Vitals, tell_scheduler: Callable[[events.Event], None]
    ) -> None:
        self.by_id: dict[str, LiveJob] = {}
        self.waiting = 0
        """Jobs that no worker has begun."""
        self.stored = 0
        """Ends that have been committed."""
        self.changes = Changes()
        self._folders = folders
        self._store = store
        self._vitals = vitals
        self._tell_scheduler = tell_scheduler

    def add(self, record: JobRecord, durable: bool) -> LiveJob:
        job = self.by_id[record.id] = LiveJob(record, durable)
        self.waiting += 1
        return job

    def remove(self, job: LiveJob) -> None:
        del self.by_id[job.record.id]
        self.waiting -= job.record.state is JobState.WAITING
        self.changes.notify()

    def schedule(self, job: LiveJob, model: ServedModel, warm_up: bool = False) -> None:
        record, job.model = job.record, model
        deadline = None
        if record.request.deadline_s is not None:
            deadline = asyncio.get_running_loop().time() + record.created_at + record.request.deadline_s - time.time()
        self._tell_scheduler(
            events.Submit(
                job=record.id,
                request=record.request,
                step_limit_s=model.step_limit_s(record.request),
                deadline=deadline,
                checkpoints=frozenset(job.checkpoints),
                warm_up=warm_up,
            )
        )

    def stop(self, job: LiveJob, reason: Failure) -> None:
        """The one way in which a job is ended from outside, in whatever state it is."""
        if job.model and not job.ending:
            self._tell_scheduler(events.Cancel(job.record.id, reason))
        if not job.ending and (job.model is None or self._vitals.fault):
            self._end(job, replace(job.record, state=state_after(reason), failure=reason))

    def stop_blocking(self, reason: Failure) -> None:
        """For when the wait would be open-ended. Durable jobs can afford that; a client that is waiting cannot."""
        for job in [job for job in self.by_id.values() if not job.durable]:
            self.stop(job, reason)

    def sweep_checkpoints(self) -> None:
        """After a crash, give each checkpoint that was never reported to its job, or delete it."""
        for path in self._folders.checkpoints.glob("video_*.*"):
            self.on_news(commands.DropCheckpoint(*path.name.split(".", 1)))

    def on_news(self, news: commands.JobNews | commands.DropCheckpoint) -> None:
        job = self.by_id.get(news.job)
        if isinstance(news, commands.DropCheckpoint):
            if job:
                job.checkpoints.add(news.pool)
            else:
                self._drop_checkpoint(news.job, news.pool)
        elif job and not job.ending:
            self._update(job, news)

    def _update(self, job: LiveJob, news: commands.JobNews) -> None:
        record = job.record
        match news:
            case commands.JobProgressed() if job.model:
                self.waiting -= record.state is JobState.WAITING
                record.state = JobState.RUNNING
                record.progress = max(record.progress, job.model.progress(news.pool, news.fraction))
                job.latest = ProgressEvent(record.id, news.pool, news.step, news.steps, record.progress)
                job.changes.notify()
                if news.step == 0:
                    logger.info("started", extra={"job": record.id, "stage": news.pool})
            case commands.JobRetried(_, cause):
                record.usage.attempts += 1
                logger.warning("trying again: %s", cause.message, extra={"job": record.id, "stage": cause.stage})
                if cause.code == "storage" and not job.durable:
                    self.stop(job, replace(cause, code=StorageUnavailableError.code))
            case commands.JobCompleted():
                job.output = files.output_file(self._folders.work, news.attempt)
                warnings = [*record.warnings, *news.warnings]
                done = replace(record, progress=100, file=news.file, warnings=warnings, usage=news.usage)
                self._end(job, replace(done, state=JobState.COMPLETED))
            case commands.JobFailed(_, failure, usage):
                self._end(job, replace(record, state=state_after(failure), failure=failure, usage=usage))

    def _end(self, job: LiveJob, record: JobRecord) -> None:
        job.ending = True
        record.ended_at = time.time()
        if job.durable:
            self._vitals.spawn(self._commit(job, record))
        else:
            self._announce(job, record)

    async def _commit(self, job: LiveJob, record: JobRecord) -> None:
        """Nobody hears of the end before it is on disk, so that a job never ends twice."""
        has_complained = False
        while True:
            try:
                await self._store.finish(record, job.output)
                break
            except StorageUnavailableError as error:
                if not has_complained:
                    logger.error("cannot record the job's end yet: %s", error, extra={"job": record.id})
                has_complained = True
                await asyncio.sleep(_COMMIT_RETRY_S)
        job.output = self._store.result_path(record) if record.file else None
        self._announce(job, record)

    def _announce(self, job: LiveJob, record: JobRecord) -> None:
        self.stored += job.durable
        self.remove(job)
        job.record = record
        job.changes.notify()
        for pool in job.checkpoints:
            self._drop_checkpoint(record.id, pool)
        if failure := record.failure:
            level = logging.INFO if record.state is JobState.CANCELLED else logging.WARNING
            logger.log(level, "%s: %s", record.state, failure.message, extra={"job": record.id, "stage": failure.stage})
        else:
            logger.info("completed in %.2f s", record.usage.inference_time_s, extra={"job": record.id})

    def _drop_checkpoint(self, job: str, pool: str) -> None:
        with contextlib.suppress(OSError):
            files.checkpoint_file(self._folders.checkpoints, job, pool).unlink()
