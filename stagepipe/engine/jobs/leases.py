"""Keeps this server's side of the shared store: its leases, its jobs' progress, and the jobs that it takes or gives up.

Each duty is a loop of its own, so that a slow upload delays no renewal. A loop that finds the store away tries again at
its next round, and the jobs run on meanwhile.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from stagepipe.config.plan import Plan
from stagepipe.engine.jobs.recovery import JobRecovery
from stagepipe.engine.jobs.tracker import ActiveJob, JobTracker
from stagepipe.engine.orchestrator import Orchestrator
from stagepipe.engine.served_model import ServedModel
from stagepipe.engine.storage.job_files import FileStamp, JobFiles
from stagepipe.engine.storage.job_store import StorageUnavailableError
from stagepipe.engine.supervisor import TaskSupervisor
from stagepipe.protocol.jobs import JobRecord, SavedProgress
from stagepipe.protocol.servers import ServerStatus
from stagepipe.scheduler import commands, events
from stagepipe.scheduler.state import ScheduledJob

if TYPE_CHECKING:
    from stagepipe.engine.storage.postgres_store import PostgresJobStore

logger = logging.getLogger(__name__)

_LONGEST_ROUND_S, _ROUNDS_PER_LEASE = 1.0, 6
_SHORTEST_ROUND_S = 0.02
_FILES_CHECK_S = 2.0
_BATCH = 64
_UPLOADS_AT_ONCE = 4
_UNSURE_S = 60.0
"""By then an insert that got no answer has either been committed or never will be."""
_MOST_LITTER = 10_000


class LeaseHolder(Protocol):
    """Says what the engine can do with a job."""

    @property
    def model(self) -> ServedModel | None: ...

    @property
    def fault(self) -> str | None: ...

    @property
    def can_run_jobs(self) -> bool: ...

    def own_status(self) -> ServerStatus: ...

    def queue_limit(self, tenant: str) -> int: ...


@dataclass(eq=False)
class _Lease:
    """Holds what is known of one stored job, beyond its record."""

    job: ActiveJob
    has_begun: bool = False
    """It has reached the main pool, so moving it means moving a checkpoint."""
    uploaded: dict[str, FileStamp] = field(default_factory=dict)
    is_pinned: bool = False
    """As it was last saved. No idle server takes a pinned job."""
    was_taken_waiting: bool = False
    is_leaving: bool = False

    @property
    def saved(self) -> SavedProgress:
        self.job.record.saved = self.job.record.saved or SavedProgress()
        return self.job.record.saved


class LeaseKeeper:
    """Renews this server's leases, saves its jobs' progress, adopts and takes jobs, and hands them over."""

    def __init__(
        self,
        plan: Plan,
        store: "PostgresJobStore",
        files: JobFiles,
        tracker: JobTracker,
        recovery: JobRecovery,
        orchestrator: Orchestrator,
        supervisor: TaskSupervisor,
        engine: LeaseHolder,
    ) -> None:
        self.others: list[ServerStatus] = []
        self._config = plan.config
        self._store = store
        self._files = files
        self._tracker = tracker
        self._recovery = recovery
        self._orchestrator = orchestrator
        self._supervisor = supervisor
        self._engine = engine
        self._round_s = min(plan.config.store.lease_s / _ROUNDS_PER_LEASE, _LONGEST_ROUND_S)
        self._long_gap_s = plan.config.store.lease_s / 2
        """After such a gap in its own renewals, the others may have been cut off too, and get time to renew."""
        self._leases: dict[str, _Lease] = {}
        self._unsaved: set[_Lease] = set()
        self._not_uploaded: set[_Lease] = set()
        self._litter: deque[tuple[float, JobRecord]] = deque(maxlen=_MOST_LITTER)
        """Jobs for which this server may have stored files that no record names, and when to look."""
        self._troubles: dict[str, StorageUnavailableError] = {}
        self._renewed_at = math.inf
        self._trusts_lapses_from = 0.0
        self._expects_more = False
        """It took a job in its last round, so it looks again as soon as it has room."""
        self._taking = asyncio.Lock()
        self._uploads = asyncio.Semaphore(_UPLOADS_AT_ONCE)
        self._wakers = {duty: asyncio.Event() for duty in ("renew", "save", "take", "hand over")}
        tracker.on_update.append(self._on_update)
        tracker.on_end.append(self._on_gone)
        tracker.on_eviction.append(self._on_gone)

    @property
    def trouble(self) -> StorageUnavailableError | None:
        """Why the database or the files could not be reached when they were last tried."""
        return self._troubles.get("renew") or self._troubles.get("check files")

    async def start(self) -> None:
        await self._renew()
        duties: dict[str, Callable[[], Awaitable[None]]] = {
            "renew": self._renew,
            "save": self._save,
            "upload": self._upload_all,
            "take": self._take,
            "hand over": self._hand_over,
            "tidy": self._tidy,
        }
        for name, duty in duties.items():
            self._supervisor.spawn(self._repeat(name, duty, self._round_s))
        self._supervisor.spawn(self._repeat("check files", self._files.store.check, _FILES_CHECK_S))

    def wake(self) -> None:
        """Something has changed that the other servers should hear of, or that may have cost this one a lease."""
        for waker in self._wakers.values():
            waker.set()

    def hold(self, job: ActiveJob) -> None:
        """The store has the job, under a lease of this server's."""
        if not job.ending:
            self._leases[job.record.id] = _Lease(job)

    def note_failed_insert(self, record: JobRecord) -> None:
        if record.inputs:
            self._litter.append((time.monotonic() + _UNSURE_S, record))

    async def release_all(self) -> None:
        """For jobs that the scheduler has suspended. Those that cannot be released now are adopted after the exit."""
        with contextlib.suppress(StorageUnavailableError, TimeoutError):
            async with asyncio.timeout(self._config.timeouts.shutdown_checkpoint_s + 1):
                await self._release(list(self._leases.values()))

    async def _repeat(self, name: str, duty: Callable[[], Awaitable[None]], round_s: float) -> None:
        """A broken server stops, so that its leases lapse."""
        waker = self._wakers.get(name) or asyncio.Event()
        while not self._engine.fault:
            waker.clear()
            try:
                await duty()
                if self._troubles.pop(name, None):
                    logger.info("the shared store is back (%s)", name)
            except StorageUnavailableError as error:
                if name not in self._troubles:
                    logger.warning("cannot use the shared store (%s): %s", name, error.detail)
                self._troubles[name] = error
            await asyncio.sleep(round_s if name in self._troubles else _SHORTEST_ROUND_S)
            if name not in self._troubles:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(waker.wait(), round_s - _SHORTEST_ROUND_S)

    # Leases.

    async def _renew(self) -> None:
        self.others = await self._store.renew(self._engine.own_status())
        if (now := time.monotonic()) - self._renewed_at > self._long_gap_s:
            self._trusts_lapses_from = now + self._config.store.lease_s
        self._renewed_at = now
        async with self._taking:
            before = list(self._leases.values())
            held = await self._store.held()
            # An insert or a take whose answer was lost can leave a lease that this server does not know of.
            unknown = {job: number for job, number in held.items() if job not in self._tracker.by_id}
        for job in [lease.job for lease in before if held.get(lease.job.record.id) != lease.job.record.lease]:
            if not job.ending:
                self._tracker.evict(job, "another server has taken or cancelled it")
        for job_id, number in unknown.items():
            await self._store.release(job_id, number)
        for lease in self._leases.values():
            if not lease.has_begun and lease.is_pinned != self._gains_nothing_by_moving(lease):
                self._unsaved.add(lease)
                self._wakers["save"].set()

    def _gains_nothing_by_moving(self, lease: _Lease) -> bool:
        """Two idle servers would take such a job from each other for ever, and start its work again each time."""
        parts = self._parts_of(lease.job)
        is_worked_on = any(not task.is_prefetch for part in parts for task in part.tasks)
        is_stuck = any(part.is_held or (part.parked_for and lease.was_taken_waiting) for part in parts)
        return lease.job.model is None or is_worked_on or is_stuck

    def _parts_of(self, job: ActiveJob) -> list[ScheduledJob]:
        scheduled = self._orchestrator.scheduler.jobs
        return [scheduled[part] for part in job.record.parts if part in scheduled]

    def _on_gone(self, job: ActiveJob) -> None:
        if (lease := self._leases.get(job.record.id)) and lease.job is job:
            del self._leases[job.record.id]
            if job.follow and lease.has_begun:
                self._litter.append((time.monotonic() + self._config.store.lease_s, job.record))
        if self._expects_more:
            self._wakers["take"].set()

    async def _tidy(self) -> None:
        """Whoever ends or deletes a job removes its files, but a server that had lost it may have added some since."""
        for _ in range(len(self._litter)):
            due_at, record = self._litter[0]
            if due_at > time.monotonic():
                self._litter.rotate(-1)
                continue
            if (stored := await self._store.get(record.id)) is None:
                await self._files.store.delete([f"{record.id}/"])
            elif stored.state.ended and (stored.lease != record.lease or stored.failure):
                await self._files.store.delete([record.results_folder, record.progress_folder])
            self._litter.popleft()

    # Progress.

    def _on_update(self, job: ActiveJob, update: commands.JobUpdate | commands.SaveHistory) -> None:
        if (lease := self._leases.get(job.record.id)) is None or job.model is None:
            return
        saved, is_urgent = lease.saved, False
        match update:
            case commands.JobStarted() if not lease.has_begun and job.model.is_from_main_pool_on(update.pool):
                lease.has_begun = is_urgent = True
            case commands.JobProgressed():
                saved.step = update.pool, update.step, update.steps
            case commands.SaveHistory(part, history):
                # A job that kills its server must be counted in the store before it does.
                earlier = saved.histories.get(part)
                is_urgent = history.server_deaths > (earlier.server_deaths if earlier else 0)
                saved.histories[part] = history
            case commands.JobCheckpointed():
                self._not_uploaded.add(lease)
        self._unsaved.add(lease)
        if is_urgent:
            self._wakers["save"].set()
        if lease.is_leaving:
            self._wakers["hand over"].set()

    async def _save(self) -> None:
        """The pin goes with the crash history, or a job that was taken from a worker would count it as a death."""
        leases, self._unsaved = _unended(self._unsaved), set()
        for lease in leases:
            lease.is_pinned = self._gains_nothing_by_moving(lease)
        pinned = [lease.job.record.id for lease in leases if lease.is_pinned]
        try:
            if leases:
                await self._store.save([(lease.job.record, lease.has_begun) for lease in leases], pinned=pinned)
        except StorageUnavailableError:
            self._unsaved.update(leases)
            raise

    async def _upload_all(self) -> None:
        await self._upload_each(_unended(self._not_uploaded))
        self._not_uploaded = set(_unended(self._not_uploaded))

    async def _upload_each(self, leases: list[_Lease]) -> None:
        for outcome in await asyncio.gather(*map(self._upload, leases), return_exceptions=True):
            if outcome:
                raise outcome

    async def _upload(self, lease: _Lease) -> None:
        async with self._uploads, lease.job.uploading:
            if lease.job.ending or lease not in self._not_uploaded:
                return
            self._not_uploaded.discard(lease)
            try:
                lease.saved.files |= await self._files.upload_progress(lease.job.record, lease.uploaded)
            except BaseException:
                self._not_uploaded.add(lease)
                raise
        self._unsaved.add(lease)
        self._wakers["save"].set()

    # Taking jobs.

    async def _take(self) -> None:
        """A draining server adopts if no other can, since it may have given jobs up to one that was draining too."""
        model, own = self._engine.model, self._engine.own_status()
        if model is None or not self._engine.can_run_jobs or self.trouble or (own.draining and self._heirs()):
            return
        takes_other_weights = self._config.recovery.run_on_new_weights
        # Twice the limit, so that a full queue does not keep a lost server's jobs out for good.
        full = [name for name, count in self._tracker.waiting.items() if count >= 2 * self._engine.queue_limit(name)]
        were_waiting = False
        async with self._taking:
            lapsed = self._trusts_lapses_from <= time.monotonic() < self._renewed_at + self._long_gap_s
            records = await self._store.adopt(_BATCH, model.weights, takes_other_weights, lapsed, full)
            if records:
                self._wakers["take"].set()
            elif own.ready and (idle := self._idle_room(model)) and any(other.jobs for other in self.others):
                after_s = 2 * self._round_s  # By then its server has had time to pin it, or to say that it has begun.
                records = await self._store.take_waiting(idle, model.weights, takes_other_weights, after_s)
                self._expects_more = were_waiting = bool(records)
            for record in records:
                await self._take_up(record, were_waiting)

    def _idle_room(self, model: ServedModel) -> int:
        """How many jobs the main pool could hold, if one of its workers has nothing ahead of it."""
        pool = next(pool for pool in self._orchestrator.scheduler.pools if pool.name == model.main_pool)
        ahead = pool.jobs_ahead + sum(lease.job.model is None for lease in self._leases.values())
        return len(pool.workers) * pool.spec.credits - ahead if ahead < len(pool.workers) * pool.spec.max_batch else 0

    async def _take_up(self, record: JobRecord, was_waiting: bool) -> None:
        if record.failure:
            logger.error(record.failure.message, extra=record.log_tags)
            await self._store.finish(record)
            return
        if earlier := self._tracker.by_id.get(record.id):
            if earlier.ending or record.id not in self._leases:  # Its commit or its insert is still under way.
                await self._store.release(record.id, record.lease)
                return
            self._tracker.evict(earlier, "its lease had lapsed")
        job = self._tracker.add(record, durable=True)
        lease = self._leases[record.id] = _Lease(job, is_pinned=True, was_taken_waiting=was_waiting)
        lease.has_begun = bool(lease.saved.files)
        self._supervisor.spawn(self._download_and_resume(lease))

    async def _download_and_resume(self, lease: _Lease) -> None:
        job = lease.job
        while not job.ending:
            try:
                async with self._uploads:
                    lease.uploaded = await self._files.download_unfinished(job.record)
                break
            except StorageUnavailableError:
                await asyncio.sleep(self._round_s)
        if job.ending:
            self._tracker.drop_orphan_files()
            return
        self._tracker.metrics.adoptions.inc()
        assert self._engine.model
        self._recovery.resume(job, self._engine.model)

    # Giving jobs up.

    async def _hand_over(self) -> None:
        """While draining, it pauses each job that another server could run, and releases it once it is saved."""
        if not self._engine.own_status().draining or (model := self._engine.model) is None:
            return
        # While the store is away, a job that was paused could not be released, and would just wait.
        heirs, paused = set() if self.trouble else self._heirs(), []
        for lease in _unended(self._leases.values()):
            job = lease.job
            may_change = self._config.recovery.run_on_new_weights and not lease.has_begun
            if job.model and not lease.is_leaving and (job.record.weights in heirs or (heirs and may_change)):
                lease.is_leaving = True
                for part in job.record.parts:
                    self._orchestrator.handle(events.HandOver(part, model.main_pool))
            if lease.is_leaving and all(part.parked_for and not part.tasks for part in self._parts_of(job)):
                paused.append(lease)
        await self._release(paused)

    def _heirs(self) -> set[str | None]:
        """The weights of the other servers that take jobs of this model."""
        name = self._engine.own_status().model
        return {one.weights for one in self.others if one.alive and one.ready and one.model == name}

    async def _release(self, leases: list[_Lease]) -> None:
        await self._upload_each(leases)
        if leases := _unended(leases):
            await self._store.save([(lease.job.record, lease.has_begun) for lease in leases], release=True)
            for lease in _unended(leases):
                self._tracker.evict(lease.job, "it is handed over")


def _unended(leases: Iterable[_Lease]) -> list[_Lease]:
    return [lease for lease in leases if not lease.job.ending]
