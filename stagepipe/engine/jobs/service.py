"""What callers do with jobs: submit, look up, list, cancel and delete."""

import asyncio
import contextlib
import hashlib
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stagepipe.config.plan import Plan
from stagepipe.engine.jobs.estimates import Estimates
from stagepipe.engine.jobs.handle import JobHandle
from stagepipe.engine.jobs.tracker import ActiveJob, JobTracker
from stagepipe.engine.served_model import ServedModel
from stagepipe.engine.storage.database import StorageUnavailableError
from stagepipe.engine.storage.folders import Folders
from stagepipe.engine.storage.job_store import Idempotency, JobStore, sync
from stagepipe.engine.supervisor import TaskSupervisor
from stagepipe.errors import QueueFullError, RequestError
from stagepipe.media.uploads import inspect_image
from stagepipe.protocol.jobs import CANCELLED, JobRecord
from stagepipe.protocol.request import GenerationRequest, Modality

ID_SUFFIX = "_([0-9a-f]{14})[0-9a-f]{24}"
"""After the modality: microseconds since 1970, so that ids sort by age, then a part that cannot be guessed."""

_CANCEL_COMMIT_S = 10.0


@dataclass(frozen=True)
class Submission:
    request: GenerationRequest
    warnings: Sequence[str] = ()
    live: bool = False
    """Its caller wants chunks. A stored job always makes them, since a listener may come at any time."""
    remixed_from: str | None = None


class JobService:
    def __init__(
        self,
        plan: Plan,
        folders: Folders,
        store: JobStore,
        live: JobTracker,
        supervisor: TaskSupervisor,
        estimates: Estimates,
        require_ready: Callable[[bool], ServedModel],
    ) -> None:
        self._plan = plan
        self._results = folders.results
        self._store = store
        self._live = live
        self._supervisor = supervisor
        self._estimates = estimates
        self._require_ready = require_ready
        self._admitting: dict[str, asyncio.Task[JobHandle]] = {}
        self._last_stamp = 0

    async def open(self) -> None:
        for record in await self._store.page("video", None, 1, newest_first=True):
            if found := re.search(ID_SUFFIX, record.id):
                self._last_stamp = int(found[1], 16)  # The clock may have been set back since.

    @contextlib.asynccontextmanager
    async def blocking(self, submission: Submission) -> AsyncIterator[JobHandle]:
        """A job that lasts as long as its caller waits for it. It is retried like any other, but not stored."""
        if submission.request.image is None:  # Then accepting it never waits, and so cannot be cut short.
            job = await self._accept(submission, durable=False)
            try:
                yield job
            finally:
                self._release_hold(job)
            return
        accepting = self._supervisor.run_to_end(self._accept(submission, durable=False))
        try:
            yield await asyncio.shield(accepting)
        finally:
            if accepting.done():
                self._release(accepting)
            else:
                accepting.add_done_callback(self._release)

    async def submit(self, submission: Submission, key: bytes | None = None) -> JobHandle:
        """A durable job. It is on disk when this returns, and a caller that leaves early cannot half-submit it."""
        if key is None:
            return await asyncio.shield(self._supervisor.run_to_end(self._accept(submission, durable=True)))
        asked = submission.request
        request = msgspec.json.encode(
            [replace(asked, image=None), _digest(asked.image or b""), submission.remixed_from]
        )
        idempotency = Idempotency(_digest(key), _digest(request))
        while (earlier := self._admitting.get(idempotency.key)) and not earlier.done():
            await asyncio.wait([earlier])
        task = self._admitting[idempotency.key] = self._supervisor.run_to_end(
            self._accept_once(submission, idempotency)
        )
        return await asyncio.shield(task)

    async def get(self, modality: Modality, job: str) -> JobHandle | None:
        """A stored job, whether or not it has ended."""
        if not re.fullmatch(modality + ID_SUFFIX, job):
            return None
        if live := self._durable(job):
            return live
        record = await self._store.get(job)
        return JobHandle(record, self._results) if record else None

    async def page(self, modality: Modality, after: str | None, limit: int, newest_first: bool) -> list[JobRecord]:
        records = await self._store.page(modality, after, limit, newest_first)
        return [live.record if (live := self._durable(record.id)) else record for record in records]

    def abandon(self, job: JobHandle) -> None:
        if isinstance(job, ActiveJob):
            self._live.stop(job, CANCELLED)

    async def cancel(self, job: JobHandle) -> None:
        self.abandon(job)
        if not await job.wait(_CANCEL_COMMIT_S):
            raise StorageUnavailableError("the job has stopped, but that cannot be recorded yet")

    async def delete(self, job: JobHandle) -> None:
        async def cancel_and_delete() -> None:
            await self.cancel(job)
            await self._store.delete(job.record)
            self._live.recent.forget(job.record.id)

        await asyncio.shield(self._supervisor.run_to_end(cancel_and_delete()))

    def _durable(self, job: str) -> ActiveJob | None:
        live = self._live.by_id.get(job)
        return live if live and live.durable else None

    def _release(self, accepting: asyncio.Task[ActiveJob]) -> None:
        if not accepting.cancelled() and not accepting.exception():
            self._release_hold(accepting.result())

    def _release_hold(self, job: ActiveJob) -> None:
        self.abandon(job)
        job.delete_files()

    async def _accept_once(self, submission: Submission, idempotency: Idempotency) -> JobHandle:
        try:
            found = await self._store.find_by_key(idempotency.key)
            if found is None:
                return await self._accept(submission, True, idempotency)
            record, digest = found
            if digest != idempotency.request:
                message = "this Idempotency-Key was first used with a different request; use a new key"
                raise RequestError(message, param="Idempotency-Key", code="idempotency_key_reused")
            return await self.get(record.request.modality, record.id) or JobHandle(record, self._results)
        finally:
            del self._admitting[idempotency.key]

    async def _accept(self, submission: Submission, durable: bool, idempotency: Idempotency | None = None) -> ActiveJob:
        image, max_pixels = submission.request.image, self._plan.config.limits.max_image_pixels
        image_size = await asyncio.to_thread(inspect_image, image, max_pixels) if image is not None else None
        model = self._require_ready(durable)
        record = self._admit(model, submission, image_size)
        job = self._live.add(record, durable)  # Takes its place in the queue while it is being written.
        try:
            if image:
                await asyncio.to_thread(_write_image, job.path_of(record.file_name("image")), image)
            if durable:
                await self._store.insert(record, idempotency)
        except Exception:
            job.delete_files()
            if not job.ending:
                self._live.remove(job)
            raise
        if not job.ending:
            self._live.schedule(job, model, live=durable or submission.live)
        return job

    def _admit(self, model: ServedModel, submission: Submission, image_size: tuple[int, int] | None) -> JobRecord:
        resolved, adjustments = model.admission.resolve(submission.request, image_size)
        now, limit = time.time(), self._plan.config.limits.max_queued_jobs
        if self._live.waiting >= limit:
            message = f"the queue is full: {limit} jobs are waiting (limits.max_queued_jobs); try again later"
            self._live.metrics.rejections.inc()
            raise QueueFullError(message, retry_after_s=self._estimates.retry_after_s())
        self._last_stamp = max(int(now * 1e6), self._last_stamp + 1)
        return JobRecord(
            id=f"{resolved.modality}_{self._last_stamp:014x}{secrets.token_hex(12)}",
            model=self._plan.served_name,
            weights=model.weights,
            request=resolved,
            created_at=now,
            warnings=[*submission.warnings, *adjustments],
            image_bytes=len(submission.request.image or b""),
            remixed_from=submission.remixed_from,
        )


def _write_image(path: Path, data: bytes) -> None:
    try:
        path.write_bytes(data)
        sync(path)
        sync(path.parent)
    except OSError as error:
        raise StorageUnavailableError(error.strerror) from None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
