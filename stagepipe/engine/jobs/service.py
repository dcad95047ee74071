"""Lets callers submit, look up, list, cancel and delete jobs."""

import asyncio
import contextlib
import hashlib
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec.structs import replace

from stagepipe.config.plan import Plan
from stagepipe.engine.jobs.estimates import Estimates
from stagepipe.engine.jobs.handle import JobHandle
from stagepipe.engine.jobs.recent import Timeline
from stagepipe.engine.jobs.tracker import ActiveJob, JobTracker
from stagepipe.engine.served_model import ServedModel
from stagepipe.engine.storage.job_files import JobFiles
from stagepipe.engine.storage.job_store import Idempotency, JobStore, StorageUnavailableError
from stagepipe.engine.supervisor import TaskSupervisor
from stagepipe.errors import QueueFullError, RequestError
from stagepipe.media.uploads import inspect_image
from stagepipe.protocol.jobs import CANCELLED, ID_SUFFIX, JobRecord
from stagepipe.protocol.request import GenerationRequest, Modality

_EXPIRY_RETRY_S = 5.0
_CANCEL_COMMIT_S = 10.0


@dataclass(frozen=True)
class Submission:
    """Holds a request with what the API that received it has to add."""

    request: GenerationRequest
    warnings: Sequence[str] = ()
    wants_chunks: bool = False
    """Its caller wants chunks. A stored job always makes them, since a listener may come at any time."""
    remixed_from: str | None = None


class JobService:
    """Admits and stores jobs, hands them to the tracker, and expires old results."""

    def __init__(
        self,
        plan: Plan,
        files: JobFiles,
        store: JobStore,
        tracker: JobTracker,
        supervisor: TaskSupervisor,
        estimates: Estimates,
        require_ready: Callable[[bool], ServedModel],
    ) -> None:
        self._plan = plan
        self._files = files
        self._store = store
        self._tracker = tracker
        self._supervisor = supervisor
        self._estimates = estimates
        self._require_ready = require_ready
        self._admitting: dict[str, asyncio.Task[JobHandle]] = {}
        self._last_stamp = 0

    async def open(self) -> None:
        """Takes up the unfinished jobs of earlier runs. They are scheduled once the workers are ready."""
        for record in await self._store.page("video", None, 1, newest_first=True):
            if found := re.search(ID_SUFFIX, record.id):
                self._last_stamp = int(found[1], 16)  # The clock may have been set back since.
        for record in await self._store.unfinished():
            self._files.upgrade(record)
            self._tracker.add(record, durable=True)
        self._tracker.drop_orphan_files()
        self._supervisor.spawn(self._enforce_retention())

    @contextlib.asynccontextmanager
    async def blocking(self, submission: Submission) -> AsyncIterator[JobHandle]:
        """A job that lasts as long as its caller waits for it. It is retried like any other, but not stored."""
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
        idempotency = Idempotency(_digest(key), _request_digest(submission))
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
        if active := self._durable(job):
            return active
        record = await self._store.get(job)
        return JobHandle(record, self._files.store) if record else None

    def is_active(self, job: str) -> bool:
        return job in self._tracker.by_id

    def eta_s(self, record: JobRecord) -> float | None:
        return self._estimates.eta_s(record)

    def recent(self) -> list[tuple[JobHandle, Timeline]]:
        """The jobs that something has happened to lately, newest first."""
        return self._tracker.recent.newest_first()

    async def page(self, modality: Modality, after: str | None, limit: int, newest_first: bool) -> list[JobRecord]:
        records = await self._store.page(modality, after, limit, newest_first)
        return [active.record if (active := self._durable(record.id)) else record for record in records]

    def abandon(self, job: JobHandle) -> None:
        if isinstance(job, ActiveJob):
            self._tracker.stop(job, CANCELLED)

    async def cancel(self, job: JobHandle) -> None:
        self.abandon(job)
        if not await job.wait(_CANCEL_COMMIT_S):
            raise StorageUnavailableError("the job has stopped, but that cannot be recorded yet")

    async def delete(self, job: JobHandle) -> None:
        async def cancel_and_delete() -> None:
            await self.cancel(job)
            await self._store.delete(job.record)
            await self._files.empty_trash(self._store)
            self._tracker.recent.forget(job.record.id)

        await asyncio.shield(self._supervisor.run_to_end(cancel_and_delete()))

    def _durable(self, job: str) -> ActiveJob | None:
        active = self._tracker.by_id.get(job)
        return active if active and active.durable else None

    def _release(self, accepting: asyncio.Task[ActiveJob]) -> None:
        if not accepting.cancelled() and not accepting.exception():
            self.abandon(job := accepting.result())
            self._files.drop_staged(job.staged)

    async def _enforce_retention(self) -> None:
        with contextlib.suppress(StorageUnavailableError):  # On a full disk this may free the room that expiry needs.
            await self._files.empty_trash(self._store)
        while True:
            stored = self._tracker.commit_count
            try:
                again = await self._store.expire(self._plan.config.retention, time.time())
                await self._files.empty_trash(self._store)
            except StorageUnavailableError:
                again = time.time() + _EXPIRY_RETRY_S
            wait_s = None if again is None else max(again - time.time(), 0.001)
            await self._tracker.changes.wait_until(partial(self._has_stored_since, stored), wait_s)

    def _has_stored_since(self, count: int) -> bool:
        return self._tracker.commit_count != count

    async def _accept_once(self, submission: Submission, idempotency: Idempotency) -> JobHandle:
        try:
            found = await self._store.find_by_key(idempotency.key)
            if found is None:
                return await self._accept(submission, True, idempotency)
            record, digest = found
            if digest != idempotency.request:
                message = "this Idempotency-Key was first used with a different request; use a new key"
                raise RequestError(message, param="Idempotency-Key", code="idempotency_key_reused")
            return await self.get(record.request.modality, record.id) or JobHandle(record, self._files.store)
        finally:
            del self._admitting[idempotency.key]

    async def _accept(self, submission: Submission, durable: bool, idempotency: Idempotency | None = None) -> ActiveJob:
        image, max_pixels = submission.request.image, self._plan.config.limits.max_image_pixels
        image_size = await asyncio.to_thread(inspect_image, image, max_pixels) if image is not None else None
        model = self._require_ready(durable)
        record = self._admit(model, submission, image_size)
        job = self._tracker.add(record, durable)  # Takes its place in the queue while it is being written.
        try:
            await self._files.write_inputs(record, submission.request.inputs)
            if durable:
                self._files.store.require_space()
                await self._store.insert(record, idempotency)
        except Exception:
            self._files.drop_staged(job.staged)
            if not job.ending:
                self._tracker.remove(job)
            raise
        if not job.ending:
            self._tracker.schedule(job, model, emit_fragments=durable or submission.wants_chunks)
        return job

    def _admit(self, model: ServedModel, submission: Submission, image_size: tuple[int, int] | None) -> JobRecord:
        resolved, adjustments = model.admission.resolve(submission.request, image_size)
        now, limit = time.time(), self._plan.config.limits.max_queued_jobs
        if self._tracker.waiting >= limit:
            message = f"the queue is full: {limit} jobs are waiting (limits.max_queued_jobs); try again later"
            self._tracker.metrics.rejections.inc()
            raise QueueFullError(message, retry_after_s=self._estimates.retry_after_s())
        self._last_stamp = max(int(now * 1e6), self._last_stamp + 1)
        return JobRecord(
            id=f"{resolved.modality}_{self._last_stamp:014x}{secrets.token_hex(12)}",
            model=self._plan.served_name,
            weights=model.weights,
            request=resolved,
            created_at=now,
            warnings=[*submission.warnings, *adjustments],
            inputs={name: len(data) for name, data in submission.request.inputs.items()},
            remixed_from=submission.remixed_from,
        )


def _request_digest(submission: Submission) -> str:
    """Digests are stored, so this form must stay as it is for every request that was possible before."""
    inputs = submission.request.inputs
    settings = replace(submission.request, **dict.fromkeys(inputs))
    digests = [_digest(inputs.pop("image", b"")), submission.remixed_from]
    return _digest(msgspec.json.encode([settings, *digests, *([name, _digest(data)] for name, data in inputs.items())]))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
