"""Follows a job that is on another server, by way of the shared store."""

import asyncio
import contextlib
import time

from msgspec.structs import replace

from stagepipe.engine.jobs.handle import JobHandle
from stagepipe.engine.storage.job_store import JobStore, StorageUnavailableError
from stagepipe.protocol.events import ProgressEvent
from stagepipe.protocol.jobs import CANCELLED, JobRecord, JobState

_POLL_S = 0.3


class JobFollower:
    """Polls the record of a job for each caller that waits for it."""

    def __init__(self, store: JobStore) -> None:
        self.is_dismissed = False
        """This server is about to exit, so its callers must ask another."""
        self._store = store

    async def __call__(self, job: JobHandle) -> None:
        await asyncio.sleep(_POLL_S)
        job.is_suspended = self.is_dismissed
        with contextlib.suppress(StorageUnavailableError):
            record = await self._store.get(job.record.id)
            if not job.record.state.ended:  # Another caller with the same handle may have been quicker.
                job.record = record or as_cancelled(job.record)
        if job.record.saved and (step := job.record.saved.step):
            progress = ProgressEvent(job.record.id, *step, job.record.progress)
            if progress != job.last_progress:
                job.last_progress = progress


def as_cancelled(record: JobRecord) -> JobRecord:
    return replace(record, state=JobState.CANCELLED, failure=CANCELLED, ended_at=time.time(), saved=None)
