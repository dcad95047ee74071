"""Defines the Engine, through which the gateway, the CLI, the Python API and Dynamo all use a pipeline."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry

from stagepipe.config.plan import Plan
from stagepipe.config.secrets import webhook_secret
from stagepipe.config.tenants import TenantDirectory
from stagepipe.engine.jobs.end_log import log_end
from stagepipe.engine.jobs.estimates import Estimates
from stagepipe.engine.jobs.leases import LeaseKeeper
from stagepipe.engine.jobs.outages import OutageDetector
from stagepipe.engine.jobs.recovery import JobRecovery
from stagepipe.engine.jobs.service import JobService
from stagepipe.engine.jobs.tracing import configured_tracer
from stagepipe.engine.jobs.tracker import WARM_UP, JobTracker
from stagepipe.engine.jobs.usage import UsageLedger
from stagepipe.engine.memory_fit import fitted
from stagepipe.engine.orchestrator import Orchestrator
from stagepipe.engine.replicas.autoscaling import AutoscalingLoop
from stagepipe.engine.replicas.launcher import Launcher
from stagepipe.engine.replicas.local_launcher import LocalLauncher
from stagepipe.engine.replicas.ray_launcher import RayLauncher
from stagepipe.engine.replicas.scaling import ScalingController
from stagepipe.engine.served_model import ServedModel
from stagepipe.engine.storage.file_store import FolderFileStore
from stagepipe.engine.storage.folders import Folders
from stagepipe.engine.storage.job_files import JobFiles
from stagepipe.engine.storage.job_store import JobStore, SharedStoreError, StorageUnavailableError
from stagepipe.engine.storage.sqlite_store import SqliteJobStore
from stagepipe.engine.storage.stores import file_store_of, shared_store_of
from stagepipe.engine.supervisor import TaskSupervisor
from stagepipe.engine.telemetry.card import ModelCard, card_of
from stagepipe.engine.telemetry.gauges import Gauges
from stagepipe.engine.telemetry.metrics import EngineMetrics
from stagepipe.engine.telemetry.profile import profile_of
from stagepipe.engine.telemetry.snapshot import Snapshot, bottleneck_of, pool_snapshots
from stagepipe.engine.telemetry.status import Health, Status, TenantStatus, health_of, status_of
from stagepipe.errors import StagepipeError, StartupError, UnavailableError
from stagepipe.logs import LogSettings
from stagepipe.planner.profile import Profile
from stagepipe.protocol.jobs import Failure, JobRecord
from stagepipe.protocol.servers import VERSION, ServerStatus
from stagepipe.protocol.tenants import DEFAULT_TENANT, UsageTotals
from stagepipe.scheduler import events

if TYPE_CHECKING:
    from stagepipe.engine.storage.postgres_store import PostgresJobStore

logger = logging.getLogger(__name__)

_LAST_COMMITS_S = 5.0
_USAGE_WAIT_S = 0.25
_SERVER_SETTING = "server"


class Engine:
    """Runs one pipeline, from start-up through the recovery of stored jobs to shutdown.

    Call `open`, then `start`, and `close` whatever happens. Stored jobs can be read between the first two. With no
    `state_folder` nothing is kept or shared, and with no `launcher` the config chooses one.
    """

    def __init__(
        self,
        plan: Plan,
        state_folder: Path | None,
        logs: LogSettings,
        launcher: Launcher | None = None,
        tenants: TenantDirectory | None = None,
    ) -> None:
        self.plan = plan
        self.created_at = time.time()
        self.stopping = self.draining = False
        self.tenants = tenants or TenantDirectory()
        launcher = launcher or (RayLauncher if plan.config.launcher == "ray" else LocalLauncher)(plan, logs)
        pools = [pool.name for pool in plan.pools]
        supervisor = self._supervisor = TaskSupervisor(self._on_fault)
        metrics = self._metrics = EngineMetrics(pools)
        with contextlib.ExitStack() as undo:
            folders = self._folders = Folders(state_folder)
            undo.callback(folders.close)
            self._local = SqliteJobStore(folders.database, folders.reserve.release)
            undo.callback(self._local.close)
            self._shared = shared_store_of(plan) if state_folder else None
            self._store: JobStore = self._shared or self._local
            file_store = file_store_of(plan, folders) if state_folder else FolderFileStore(folders.results)
            self._files = JobFiles(folders.layout, file_store, pools)
            self._tracker = JobTracker(
                self._files, self._store, supervisor, metrics, self.tenants, self._tell_scheduler
            )
            self._orchestrator = Orchestrator(
                plan, folders, launcher, supervisor, metrics, self._tracker.on_command, self._on_worker_exit
            )
            undo.pop_all()
        self._manager, self._scheduler = self._orchestrator.manager, self._orchestrator.scheduler
        estimates = Estimates(self._scheduler)
        self._recovery = JobRecovery(plan, self._files, self._tracker, self.is_shared)
        self._leases: LeaseKeeper | None = None
        if self._shared:
            self._leases = LeaseKeeper(
                plan, self._shared, self._files, self._tracker, self._recovery, self._orchestrator, supervisor, self
            )
        self._outages = OutageDetector(plan, self._orchestrator, folders.reserve, self._leases)
        self.jobs = JobService(
            plan,
            self._files,
            self._store,
            self._tracker,
            supervisor,
            estimates,
            folders.reserve,
            self.tenants,
            self._leases,
            self._outages,
            self,
        )
        self.usage = UsageLedger(self._store)
        self._tracker.on_end += [lambda job: metrics.on_end(job.record), log_end, self.usage.on_end]
        self._tracer = configured_tracer()
        if self._tracer:
            self._tracker.on_end.append(self._tracer.export)
            self._tracker.on_eviction.append(self._tracer.export)
        self._scaling = ScalingController(plan, self._local, self._manager, metrics.on_autoscaling)
        self._autoscaling: asyncio.Task[None] | None = None
        self._has_joined = False
        self._usage_refresh: asyncio.Task[None] | None = None
        metrics.registry.register(Gauges(self.snapshot))

    # Starting and stopping.

    async def open(self) -> None:
        try:
            await self._files.store.check()
            if self._shared:
                await self._join(self._shared)
            elif self.plan.config.store.files:
                self._require_no_results_left_behind()
            await self.jobs.open([] if self._shared else await self._local.unfinished())
            if self._leases:
                await self._leases.start()
        except SharedStoreError as error:
            raise StartupError(error.detail) from None
        await self._scaling.restore()
        self._supervisor.spawn(self.usage.run())

    async def _join(self, shared: "PostgresJobStore") -> None:
        """The last run in this folder is dead, since this one has the lock. So its leases need not be waited out."""
        await shared.open()
        self._has_joined = True
        # Starting would hide its jobs, and delete their checkpoints as if no job owned them.
        if not await self._local.is_copied():
            message = f"{self.state_folder} has jobs that are not in store.database"
            raise StartupError(f"{message}; run `stagepipe copy-state`, or use another --state-dir")
        if earlier := await self._local.setting(_SERVER_SETTING):
            await shared.remove_server(earlier)
        await self._local.save_setting(_SERVER_SETTING, shared.server)

    def _require_no_results_left_behind(self) -> None:
        """Their jobs would be listed as completed, with no content."""
        results = self._folders.results
        if any(results.glob("[!.]*")) and self._files.store.path_of("").resolve() != results.resolve():
            raise StartupError(f"{results} has results from before store.files was set; move them to store.files")

    def send_webhooks(self, view_of: Callable[[JobRecord], object]) -> None:
        """Starts to deliver them, if the config lists any host. `view_of` gives a job as its client sees it."""
        if secret := webhook_secret(self.plan):
            from stagepipe.engine.jobs.webhooks import WebhookSender  # The Python API has no use for aiohttp.

            sender = WebhookSender(self._store, self.plan.config.webhooks.hosts, secret, self._metrics, view_of)
            self._tracker.on_end.append(sender.on_end)
            self._supervisor.spawn(sender.run())

    async def start(self) -> None:
        """Returns when every replica is warm and one job has crossed every edge."""
        manager = self._manager
        for notice in self.plan.notices:
            logger.warning(notice)
        if not all(map(manager.device_for, manager.slots)):
            logger.warning("every GPU is cordoned, which would make a start impossible; the cordons are not applied")
            manager.cordoned = set()
        await self._orchestrator.open()
        for pool in self.plan.pools:
            if not manager.slots_of(pool.name):
                logger.info("waiting for an outside worker", extra={"stage": pool.name})
        await self._wait_during_start(self._has_all_workers)
        model = self.model
        assert model
        for notice in model.admission.notices:
            logger.warning(notice)
        await self._run_warm_up_job(model)
        self._orchestrator.has_started = True
        self._scaling.apply_saved_counts()
        for job in [job for job in self._tracker.by_id.values() if not job.ending]:
            self._recovery.resume(job, model)
        self._tell_other_servers()
        if any(pool.autoscale for pool in self.plan.pools):
            autoscaling = AutoscalingLoop(self.plan, manager, self._scheduler, self._scaling)
            self._autoscaling = self._supervisor.spawn(autoscaling.run(self._orchestrator.changes))

    async def give_up(self, error: StagepipeError) -> None:
        """Ends the workers of a pipeline that did not start. Its store stays open, so its results can be fetched."""
        self._supervisor.fail(f"'{self.plan.served_name}' did not start: {error}")
        await self._orchestrator.stop_workers()

    def drain(self) -> None:
        """Stops admission for good. Other servers get the stored jobs that they can run, and the rest finish here."""
        if not (self.draining or self.stopping):
            logger.info("draining, with %d jobs", len(self._tracker.by_id))
        self.draining = True
        self._tell_other_servers()

    async def begin_shutdown(self) -> None:
        """Drains, gives jobs their grace period, and then has the rest saved."""
        if self.stopping:
            return
        self.stopping = True
        self.drain()
        timeouts, active = self.plan.config.timeouts, self._tracker.by_id
        if self._orchestrator.has_started and active and not self.fault:
            logger.info("giving %d jobs %g s to finish", len(active), timeouts.shutdown_grace_s)
            await self._tracker.changes.wait_until(lambda: not active, timeouts.shutdown_grace_s)
            if self._autoscaling:
                self._autoscaling.cancel()
            self._tell_scheduler(events.Suspend())
            self._stop_blocking_jobs()
            await self.wait_until(lambda: not self._scheduler.is_working, timeouts.shutdown_checkpoint_s)
        if self._leases:
            await self._leases.release_all()
        if unfinished := sum(not job.ending for job in active.values()):
            logger.info("%d unfinished jobs will carry on at the next start", unfinished)
        self._tracker.suspend()

    async def close(self) -> None:
        self.stopping = True
        self._stop_blocking_jobs()
        await self._orchestrator.close()
        jobs = self._tracker.by_id.values()
        await self._tracker.changes.wait_until(lambda: not any(job.ending for job in jobs), _LAST_COMMITS_S)
        with contextlib.suppress(StorageUnavailableError):
            await self.usage.flush()
        await self._supervisor.cancel_all()
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)
        if self._shared:
            with contextlib.suppress(StorageUnavailableError):
                if self._has_joined:
                    await self._shared.remove_server(self._shared.server)
            await self._shared.close()
        await asyncio.to_thread(self._local.close)
        self._folders.close()

    # Its state.

    @property
    def model(self) -> ServedModel | None:
        """It is None until every pool has described itself."""
        return self._orchestrator.handshake.model

    @property
    def fault(self) -> str | None:
        """Says why the front process must be restarted, if it must."""
        return self._supervisor.fault

    @property
    def is_shared(self) -> bool:
        """Its store may hold the jobs of other servers, and of other models."""
        return self._shared is not None

    @property
    def state_folder(self) -> Path:
        return self._folders.state

    @property
    def scratch_folder(self) -> Path:
        """Anything in it is deleted when this run ends, or when the next one starts."""
        return self._folders.layout.work

    @property
    def is_down(self) -> bool:
        """It would refuse every blocking request, or nothing will fill an empty pool that every job needs."""
        return bool(self.fault) or self._outages.stops_every_job

    @property
    def can_run_jobs(self) -> bool:
        """It still can while it drains, until it is told to stop."""
        return self._orchestrator.has_started and not (self.stopping or self.is_down)

    def require_ready(self) -> ServedModel:
        """Raises UnavailableError unless jobs are accepted."""
        if self.draining and not (self.stopping or self.fault):
            raise UnavailableError("the server is draining, and takes no new jobs", code="draining", retry_after_s=1)
        return self._require_running()

    def _require_running(self) -> ServedModel:
        if self.fault:
            raise UnavailableError(f"the server is broken: {self.fault}", code="internal_error")
        if self.stopping:
            raise UnavailableError("the server is shutting down", code="shutting_down")
        if not self._orchestrator.has_started or self.model is None:
            raise UnavailableError("the model is still loading; try again shortly")
        return self.model

    async def wait_until(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        """The condition is tried again whenever a worker or the scheduler has changed."""
        return await self._orchestrator.changes.wait_until(condition, timeout_s)

    def snapshot(self) -> Snapshot:
        now = asyncio.get_running_loop().time()
        return Snapshot(
            plan=self.plan,
            model=self.model,
            has_started=self._orchestrator.has_started,
            is_stopping=self.stopping or self.draining,
            fault=self.fault,
            outage=self._outages.crash_loop_on_every_route(),
            storage_trouble=self._outages.storage_failure(),
            queued_jobs=self._tracker.waiting.total(),
            running_jobs=len(self._tracker.by_id) - self._tracker.waiting.total(),
            pools=pool_snapshots(self.plan, self._scheduler, self._manager, self._orchestrator.probe.chosen, now),
            peak_memory_bytes=dict(self._metrics.peak_memory_bytes),
            bottleneck=bottleneck_of(self._scheduler, now),
            cordoned=sorted(self._manager.cordoned),
            cache_bytes=self._scheduler.cache.nbytes,
            dropped_messages=self._orchestrator.dropped_messages,
        )

    def health(self) -> Health:
        return health_of(self.snapshot())

    def status(self) -> Status:
        """Usage is as `refresh_usage` last found it."""
        names = sorted({*self.tenants.names, *+self._tracker.active, *self.usage.totals} or {DEFAULT_TENANT})
        servers = [self.own_status(), *(self._leases.others if self._leases else ())]
        return status_of(self.snapshot(), map(self._tenant_status, names), self.tenants.error, servers)

    async def refresh_usage(self) -> None:
        """It waits only briefly, because the status is needed most while the store is in trouble."""
        if self._usage_refresh is None or self._usage_refresh.done():
            self._usage_refresh = self._supervisor.spawn(self.usage.refresh())
        await asyncio.wait([self._usage_refresh], timeout=_USAGE_WAIT_S)

    def card(self) -> ModelCard:
        return card_of(self.snapshot())

    def profile(self) -> Profile:
        return profile_of(self.snapshot(), self._require_running())

    @property
    def metrics(self) -> CollectorRegistry:
        return self._metrics.registry

    # What an operator can change. Each returns once the change is stored, while workers start or drain.

    async def scale(self, pool: str, replicas: int) -> None:
        await self._change(lambda: self._scaling.scale(pool, replicas))

    async def drain_worker(self, worker: str, cordon: bool = False) -> None:
        await self._change(lambda: self._scaling.drain(worker, cordon))

    async def cordon(self, device: str, is_cordoned: bool = True) -> None:
        await self._change(lambda: self._scaling.cordon(device, is_cordoned))

    async def _change(self, change: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._require_running()
        await asyncio.shield(self._supervisor.run_to_end(change()))

    def _tenant_status(self, name: str) -> TenantStatus:
        terms, (queued, running) = asdict(self.tenants.named(name)), self.jobs.counts_of(name)
        terms["max_queued_jobs"] = self.queue_limit(name)
        return TenantStatus(**terms, queued=queued, running=running, usage=self.usage.totals.get(name, UsageTotals()))

    def queue_limit(self, tenant: str) -> int:
        return self.tenants.named(tenant).max_queued_jobs or self.plan.config.limits.max_queued_jobs

    def own_status(self) -> ServerStatus:
        return ServerStatus(
            name=self._shared.server if self._shared else socket.gethostname(),
            version=VERSION,
            model=self.plan.served_name,
            weights=self.model.weights if self.model else None,
            last_seen=time.time(),
            ready=self.can_run_jobs and not self.draining,
            draining=self.draining,
            jobs=len(self._tracker.by_id),
            is_this_one=True,
        )

    def _tell_other_servers(self) -> None:
        if self._leases:
            self._leases.wake()

    def _has_all_workers(self) -> bool:
        every_pool = all(pool.workers for pool in self._scheduler.pools)
        return (
            every_pool and all(slot.is_ready for slot in self._manager.slots) and not self._orchestrator.probe.pending
        )

    async def _wait_during_start(self, condition: Callable[[], bool]) -> None:
        handshake = self._orchestrator.handshake
        await self.wait_until(lambda: handshake.startup_error or self.fault or condition())
        if handshake.startup_error or self.fault:
            raise handshake.startup_error or StartupError(f"internal error: {self.fault}")

    async def _run_warm_up_job(self, model: ServedModel) -> None:
        record = JobRecord(id=WARM_UP, model="", weights="", request=model.warm_up, created_at=time.time())
        job = self._tracker.add(record, durable=False)
        self._tracker.schedule(job, model, emit_fragments=False)
        await self._wait_during_start(lambda: job.record.state.ended)
        if job.record.failure and job.record.failure.code != "storage":  # A full disk is freed through the server.
            raise StartupError(f"the warm-up job failed: {job.record.failure.message}")
        self._files.drop_staged(job.staged)

    def _tell_scheduler(self, event: events.Event) -> None:
        self._orchestrator.handle(event)

    def _stop_blocking_jobs(self) -> None:
        self._tracker.stop_blocking(Failure("shutting_down", "the server shut down before the job was done"))

    def _on_worker_exit(self, worker: str) -> None:
        self._files.drop_partial_checkpoint(worker)
        self._tracker.drop_orphan_files()
        for outage in self._outages.crash_loops():
            self._tracker.stop_blocking(outage)

    def _on_fault(self, reason: str) -> None:
        self._tracker.stop_blocking(Failure("internal_error", f"the server is broken: {reason}"))
        self._orchestrator.changes.notify()


@contextlib.asynccontextmanager
async def running_engine(plan: Plan, logs: LogSettings) -> AsyncIterator[Engine]:
    """Fits the plan to the cards, and runs it with nothing stored for the length of the block."""
    (plan,) = await fitted([plan])
    engine = Engine(plan, None, logs)
    try:
        await engine.open()
        await engine.start()
        yield engine
    finally:
        await engine.close()
