"""What callers do with jobs: submit, look up, list, cancel and delete."""

import asyncio
import contextlib
import hashlib
import re
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import msgspec

from stagepipe.config.plan import Plan
from stagepipe.engine.database import StorageUnavailableError
from stagepipe.engine.live_jobs import LiveJob, LiveJobs
from stagepipe.engine.served_model import ServedModel
from stagepipe.engine.store import Idempotency, JobStore
from stagepipe.engine.vitals import Vitals
from stagepipe.errors import QueueFullError, RequestError
from stagepipe.protocol.jobs import CANCELLED, JobRecord
from stagepipe.protocol.request import GenerationRequest

JOB_ID = re.compile(r"video_([0-9a-f]{14})[0-9a-f]{24}")
"""Microseconds since 1970, so that ids sort by age, then a part that cannot be guessed."""

_CANCEL_COMMIT_S = 10.0
_LONGEST_RETRY_AFTER_S = 120


class Jobs:
    def __init__(
        self, plan: Plan, store: JobStore, live: LiveJobs, vitals: Vitals, require_ready: Callable[[bool], ServedModel]
    ) -> None:
        self._plan = plan
        self._store = store
        self._live = live
        self._vitals = vitals
        self._require_ready = require_ready
        self._admitting: dict[str, asyncio.Task[JobRecord]] = {}
        self._admitted_at: deque[float] = deque(maxlen=16)
        self._last_stamp = 0

    async def open(self) -> None:
        for record in await self._store.page(None, 1, newest_first=True):
            if found := JOB_ID.fullmatch(record.id):
                self._last_stamp = int(found[1], 16)  # The clock may have been set back since.

    @contextlib.contextmanager
    def blocking(self, request: GenerationRequest, warnings: Sequence[str] = ()) -> Iterator[LiveJob]:
        """A job that lasts as long as its caller waits for it. It is retried like any other, but not stored."""
        model = self._require_ready(False)
        job = self._live.add(self._admit(model, request, warnings), durable=False)
        try:
            self._live.schedule(job, model)
            yield job
        finally:
            self._live.stop(job, CANCELLED)
            if job.output:
                with contextlib.suppress(OSError):
                    job.output.unlink()

    async def submit(self, request: GenerationRequest, warnings: Sequence[str], key: bytes | None = None) -> JobRecord:
        """A durable job. It is on disk when this returns, and a caller that leaves early cannot half-submit it."""
        if key is None:
            return await asyncio.shield(self._vitals.spawn(self._insert(request, warnings, None)))
        idempotency = Idempotency(_digest(key), _digest(msgspec.json.encode(request, order="sorted")))
        while (earlier := self._admitting.get(idempotency.key)) and not earlier.done():
            await asyncio.wait([earlier])
        task = self._admitting[idempotency.key] = self._vitals.spawn(self._insert_once(request, warnings, idempotency))
        return await asyncio.shield(task)

    async def get(self, job: str) -> JobRecord | None:
        if live := self._durable(job):
            return live.record
        return await self._store.get(job) if JOB_ID.fullmatch(job) else None

    async def wait(self, job: str) -> JobRecord | None:
        if live := self._durable(job):
            await live.wait()
        return await self.get(job)

    async def page(self, after: str | None, limit: int, newest_first: bool) -> list[JobRecord]:
        records = await self._store.page(after, limit, newest_first)
        return [live.record if (live := self._durable(record.id)) else record for record in records]

    async def cancel(self, job: str) -> JobRecord | None:
        if live := self._durable(job):
            self._live.stop(live, CANCELLED)
            if not await live.wait(_CANCEL_COMMIT_S):
                raise StorageUnavailableError("the job has stopped, but that cannot be recorded yet")
        return await self.get(job)

    async def delete(self, job: str) -> bool:
        return await asyncio.shield(self._vitals.spawn(self._delete(job)))

    async def _delete(self, job: str) -> bool:
        if record := await self.cancel(job):
            await self._store.delete(record)
        return record is not None

    def _durable(self, job: str) -> LiveJob | None:
        live = self._live.by_id.get(job)
        return live if live and live.durable else None

    async def _insert_once(
        self, request: GenerationRequest, warnings: Sequence[str], idempotency: Idempotency
    ) -> JobRecord:
        try:
            found = await self._store.find_by_key(idempotency.key)
            if found is None:
                return await self._insert(request, warnings, idempotency)
            if found[1] != idempotency.request:
                message = "this Idempotency-Key was first used with a different request; use a new key"
                raise RequestError(message, param="Idempotency-Key", code="idempotency_key_reused")
            return await self.get(found[0].id) or found[0]
        finally:
            del self._admitting[idempotency.key]

    async def _insert(
        self, request: GenerationRequest, warnings: Sequence[str], idempotency: Idempotency | None
    ) -> JobRecord:
        model = self._require_ready(True)
        record = self._admit(model, request, warnings)
        job = self._live.add(record, durable=True)  # Takes its place in the queue while the commit is under way.
        try:
            await self._store.insert(record, idempotency)
        except StorageUnavailableError:
            self._live.remove(job)
            raise
        if not job.ending:
            self._live.schedule(job, model)
        return record

    def _admit(self, model: ServedModel, request: GenerationRequest, warnings: Sequence[str]) -> JobRecord:
        resolved, adjustments = model.admission.resolve(request)
        now, limit = time.time(), self._plan.config.limits.max_queued_jobs
        if self._live.waiting >= limit:
            message = f"the queue is full: {limit} jobs are waiting (limits.max_queued_jobs); try again later"
            raise QueueFullError(message, retry_after_s=self._retry_after_s(now))
        self._admitted_at.append(now)
        self._last_stamp = max(int(now * 1e6), self._last_stamp + 1)
        return JobRecord(
            id=f"video_{self._last_stamp:014x}{secrets.token_hex(12)}",
            model=self._plan.served_name,
            weights=model.weights,
            request=resolved,
            created_at=now,
            warnings=[*warnings, *adjustments],
        )

    def _retry_after_s(self, now: float) -> int:
        """While the queue stays full, jobs are admitted as fast as places come free."""
        gap_s = (now - self._admitted_at[0]) / len(self._admitted_at) if self._admitted_at else 0
        return min(int(gap_s) + 1, _LONGEST_RETRY_AFTER_S)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
