"""Lets callers submit, look up, list, cancel and delete jobs."""

import asyncio
import contextlib
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Protocol

from stagepipe.admission.inputs import may_mask_by_transparency
from stagepipe.config.plan import Plan
from stagepipe.config.tenants import TenantDirectory
from stagepipe.engine.jobs.estimates import Estimates
from stagepipe.engine.jobs.following import as_cancelled
from stagepipe.engine.jobs.handle import JobHandle
from stagepipe.engine.jobs.leases import LeaseKeeper
from stagepipe.engine.jobs.outages import OutageDetector
from stagepipe.engine.jobs.recent import Timeline
from stagepipe.engine.jobs.submission import Submission, key_reused, stored_key
from stagepipe.engine.jobs.terms import within_terms
from stagepipe.engine.jobs.tracker import ActiveJob, JobTracker
from stagepipe.engine.served_model import ServedModel
from stagepipe.engine.storage.job_files import JobFiles
from stagepipe.engine.storage.job_store import (
    Idempotency,
    JobQuery,
    JobStore,
    KeyTakenError,
    SharedStoreError,
    StorageUnavailableError,
)
from stagepipe.engine.storage.reserve import DiskReserve
from stagepipe.engine.supervisor import TaskSupervisor
from stagepipe.errors import QueueFullError, UnavailableError
from stagepipe.media.input_files import inspect_inputs, may_have_clip
from stagepipe.protocol.jobs import CANCELLED, DAMAGED, FIRST_LEASE, ID_SUFFIX, JobRecord
from stagepipe.protocol.request import Modality
from stagepipe.protocol.tenants import Tenant

logger = logging.getLogger(__name__)

_EXPIRY_RETRY_S = 5.0
_CANCEL_COMMIT_S = 10.0


class Availability(Protocol):
    """Says whether the engine can take a job."""

    @property
    def model(self) -> ServedModel | None: ...

    def require_ready(self) -> ServedModel: ...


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
        reserve: DiskReserve,
        tenants: TenantDirectory,
        leases: LeaseKeeper | None,
        outages: OutageDetector,
        engine: Availability,
    ) -> None:
        self._plan = plan
        self._files = files
        self._store = store
        self._tracker = tracker
        self._supervisor = supervisor
        self._estimates = estimates
        self._reserve = reserve
        self._tenants = tenants
        self._leases = leases
        """It is None unless the store is shared."""
        self._outages = outages
        self._engine = engine
        self._image_checker = ThreadPoolExecutor(1, "image-check")
        """It has one thread, because a small file can take hundreds of megabytes to check."""
        self._clip_checker = ThreadPoolExecutor(1, "clip-check")
        """A clip takes seconds, for which requests with only pictures should not wait."""
        self._admitting: dict[str, asyncio.Task[JobHandle]] = {}
        self._last_stamp = 0

    async def open(self, unfinished: Sequence[JobRecord]) -> None:
        """Takes up the unfinished jobs of earlier runs. They are scheduled once the workers are ready."""
        for record in await self._store.page(JobQuery("video", limit=1)):
            if found := re.search(ID_SUFFIX, record.id):
                self._last_stamp = int(found[1], 16)  # The clock may have been set back since.
        for record in unfinished:
            if record.failure:
                logger.error(record.failure.message, extra={"job": record.id})
                with contextlib.suppress(StorageUnavailableError):
                    await self._store.finish(record)
            else:
                self._files.upgrade(record)
                self._tracker.add(record, durable=True)
        self._tracker.drop_orphan_files()
        self._supervisor.spawn(self._enforce_retention())

    @contextlib.asynccontextmanager
    async def blocking(self, submission: Submission) -> AsyncIterator[JobHandle]:
        """A job that lasts as long as its caller waits for it. It is retried like any other, but not stored."""
        await self._check_inputs(submission)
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
        await self._check_inputs(submission)
        if key is None:
            return await asyncio.shield(self._supervisor.run_to_end(self._accept(submission, durable=True)))
        digest = stored_key(key, submission.origin.tenant)
        while (earlier := self._admitting.get(digest)) and not earlier.done():
            await asyncio.wait([earlier])
        task = self._admitting[digest] = self._supervisor.run_to_end(self._accept_once(submission, digest))
        return await asyncio.shield(task)

    async def submitted_with(self, key: bytes, tenant: str) -> JobHandle | None:
        found = await self._store.find_by_key(stored_key(key, tenant))
        return self._handle_of(found[0]) if found else None

    async def get(self, modality: Modality, job: str) -> JobHandle | None:
        """A stored job, whether or not it has ended."""
        if not re.fullmatch(modality + ID_SUFFIX, job):
            return None
        # In a shared store, another server may just have cancelled or deleted a job that runs here.
        if (active := self._durable(job)) and (self._leases is None or self._leases.trouble):
            active.is_unconfirmed = self._leases is not None
            return active
        try:
            record = await self._store.get(job)
        except StorageUnavailableError:
            if active:
                active.is_unconfirmed = True
                return active
            raise
        if active:
            active.is_unconfirmed = False
        if self._leases and active and not active.ending and (record is None or record.state.ended):
            self._leases.wake()
        return self._handle_of(record) if record else None

    def is_active(self, job: str) -> bool:
        return job in self._tracker.by_id

    def counts_of(self, tenant: str) -> tuple[int, int]:
        """The tenant's queued and running jobs on this server."""
        queued = self._tracker.waiting[tenant]
        return queued, self._tracker.active[tenant] - queued

    def eta_s(self, record: JobRecord) -> float | None:
        """A job that has ended on another server may still be in the scheduler here, for a moment."""
        return None if record.state.ended else self._estimates.eta_s(record)

    def waiting_for(self, record: JobRecord) -> str | None:
        return None if record.state.ended else self._estimates.waiting_for(record)

    def recent(self) -> list[tuple[JobHandle, Timeline]]:
        """The jobs that something has happened to lately, newest first."""
        return self._tracker.recent.newest_first()

    async def page(self, query: JobQuery) -> list[JobRecord]:
        records = await self._store.page(query)
        return [self._handle_of(record).record for record in records]

    def abandon(self, job: JobHandle) -> None:
        if job.follow and not job.record.state.ended:
            self._supervisor.run_to_end(self._abandon_elsewhere(job))
        elif isinstance(job, ActiveJob):
            self._tracker.stop(job, CANCELLED)

    def dismiss_followers(self) -> None:
        """Tells those who wait here for other servers' jobs that this one is about to exit."""
        self._tracker.follower.is_dismissed = True

    async def cancel(self, job: JobHandle) -> None:
        if job.follow and not job.record.state.ended:
            await asyncio.shield(self._supervisor.run_to_end(self._cancel_elsewhere(job)))
        else:
            self.abandon(job)
        if not await job.wait(_CANCEL_COMMIT_S):
            raise StorageUnavailableError("the job has stopped, but that cannot be recorded yet")

    async def delete(self, job: JobHandle) -> None:
        async def cancel_and_delete() -> None:
            await self.cancel(job)
            try:
                await self._store.delete(job.record)
            except StorageUnavailableError:
                if not self._reserve.is_disk_full():
                    raise
                await self._files.store.delete(job.record.file_names())  # That makes room to delete the record.
                await self._store.delete(job.record)
            self._tracker.recent.forget(job.record.id)
            with contextlib.suppress(SharedStoreError):  # The job is gone, and the next expiry removes its files.
                await self._files.empty_trash(self._store)
            self._reserve.refill()

        await asyncio.shield(self._supervisor.run_to_end(cancel_and_delete()))

    def _handle_of(self, stored: JobRecord) -> JobHandle:
        has_ended_elsewhere = self._leases and stored.state.ended and stored.failure != DAMAGED
        if not has_ended_elsewhere and (active := self._durable(stored.id)):
            return active
        follow = self._tracker.follower if self._leases else None
        return JobHandle(self._files.checked(stored), self._files.store, follow=follow)

    async def _cancel_elsewhere(self, job: JobHandle) -> None:
        """The server that holds it stops it when it next renews its leases."""
        if await self._store.finish(record := as_cancelled(job.record)):
            job.record = record
            self._tracker.note_end_elsewhere(record)

    async def _abandon_elsewhere(self, job: JobHandle) -> None:
        with contextlib.suppress(StorageUnavailableError):
            await self._cancel_elsewhere(job)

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
            self._reserve.refill()
            wait_s = None if again is None else max(again - time.time(), 0.001)
            await self._tracker.changes.wait_until(partial(self._has_stored_since, stored), wait_s)

    def _has_stored_since(self, count: int) -> bool:
        return self._tracker.commit_count != count

    async def _check_inputs(self, submission: Submission) -> None:
        if not (inputs := submission.inputs):
            return
        model, limits = self._engine.model, self._plan.config.limits
        finds_transparency = model is None or may_mask_by_transparency(model.admission.rules)
        checker = self._clip_checker if may_have_clip(inputs) else self._image_checker
        with submission.in_callers_words():
            submission.input_facts = await asyncio.get_running_loop().run_in_executor(
                checker, inspect_inputs, inputs, limits, finds_transparency
            )

    async def _accept_once(self, submission: Submission, key: str) -> JobHandle:
        try:
            asked = submission.digest()
            if (found := await self._store.find_by_key(key)) is None:
                with contextlib.suppress(KeyTakenError):
                    return await self._accept(submission, True, Idempotency(key, asked))
                if (found := await self._store.find_by_key(key)) is None:
                    raise StorageUnavailableError("the job with this Idempotency-Key is being deleted")
            record, digest = found
            is_same = digest == asked or digest == submission.digest(record.request)
            if not (is_same and submission.has_labels_of(record.origin)) and record.failure != DAMAGED:
                raise key_reused()
            return await self.get(record.request.modality, record.id) or self._handle_of(record)
        finally:
            submission.inputs.clear()
            del self._admitting[key]

    async def _accept(self, submission: Submission, durable: bool, idempotency: Idempotency | None = None) -> ActiveJob:
        model = self._engine.require_ready()
        record = self._admit(model, submission, durable)
        job = self._tracker.add(record, durable)  # Takes its place in the queue while it is being written.
        try:
            await self._files.write_inputs(record, submission.inputs)
            if durable:
                await self._store.insert(record, idempotency)
        except Exception:
            self._files.drop_staged(job.staged)
            if self._leases and durable:
                self._leases.note_failed_insert(record)
            if not job.ending:
                self._tracker.remove(job)
            raise
        finally:
            submission.inputs.clear()
        if self._leases and durable:
            self._leases.hold(job)
        if not job.ending:
            self._tracker.schedule(job, model, emit_fragments=durable or submission.wants_chunks)
        return job

    def _require_room_in_queue(self, tenant: Tenant, skipped: frozenset[str]) -> None:
        """Each tenant has a queue of its own. Jobs that wait for an empty pool take no place from one that skips it."""
        waiting = self._tracker.waiting[tenant.name]
        limit = tenant.max_queued_jobs or self._plan.config.limits.max_queued_jobs
        if waiting >= limit and (empty := self._outages.empty_pools & skipped):
            waiting -= self._tracker.count_waiting_for(empty, tenant.name)
        if waiting >= limit:
            key = "your tenant's max_queued_jobs" if tenant.max_queued_jobs else "limits.max_queued_jobs"
            message = f"the queue is full: {limit} jobs are waiting ({key}); try again later"
            self._tracker.metrics.rejections.inc()
            raise QueueFullError(message, retry_after_s=self._estimates.retry_after_s())

    def _admit(self, model: ServedModel, submission: Submission, durable: bool) -> JobRecord:
        with submission.in_callers_words():
            resolved, adjustments = model.admission.resolve(submission.request, submission.input_facts)
            tenant = self._tenants.named(submission.origin.tenant)
            resolved = within_terms(tenant, submission, resolved, model.admission.default_job)
        model.refuse_unfiltered_trajectory(resolved)
        now, skipped = time.time(), model.admission.skipped_pools(resolved)
        if durable:
            self._reserve.require_space()
            if self._leases and (trouble := self._leases.trouble):
                raise UnavailableError(str(trouble), code=trouble.code, retry_after_s=trouble.retry_after_s)
        else:
            self._outages.require_route(skipped)
        self._require_room_in_queue(tenant, skipped)
        self._last_stamp = max(int(now * 1e6), self._last_stamp + 1)
        return JobRecord(
            id=f"{resolved.modality}_{self._last_stamp:014x}{secrets.token_hex(12)}",
            model=self._plan.served_name,
            weights=model.weights,
            request=resolved,
            created_at=now,
            warnings=[*submission.warnings, *adjustments],
            inputs={name: len(data) for name, data in submission.inputs.items()},
            remixed_from=submission.remixed_from,
            origin=submission.origin,
            lease=FIRST_LEASE if self._leases and durable else 0,
        )
