"""A running pipeline, from start-up through recovery of stored jobs to shutdown."""

import asyncio
import contextlib
import logging
import time
from pathlib import Path

from stagepipe.config.plan import Plan
from stagepipe.engine.jobs.estimates import Estimates
from stagepipe.engine.jobs.service import JobService
from stagepipe.engine.jobs.tracker import WARM_UP, JobTracker
from stagepipe.engine.orchestrator import Orchestrator
from stagepipe.engine.replicas.autoscaling import AutoscalingLoop
from stagepipe.engine.replicas.launcher import LogSettings
from stagepipe.engine.replicas.scaling import ScalingController
from stagepipe.engine.served_model import ServedModel
from stagepipe.engine.storage.database import StorageUnavailableError
from stagepipe.engine.storage.folders import Folders
from stagepipe.engine.storage.job_store import JobStore
from stagepipe.engine.supervisor import TaskSupervisor
from stagepipe.engine.telemetry.metrics import EngineMetrics
from stagepipe.errors import StartupError, UnavailableError
from stagepipe.protocol.jobs import Failure, JobRecord
from stagepipe.scheduler import events

logger = logging.getLogger(__name__)

_SWEEP_RETRY_S = 5.0
_LAST_COMMITS_S = 5.0


class Engine:
    """Call `open`, then `start`, and `close` whatever happens. Stored jobs can be read between the first two."""

    def __init__(self, plan: Plan, state_folder: Path | None, logs: LogSettings) -> None:
        self.plan = plan
        self.created_at = time.time()
        self.stopping = False
        self.supervisor = TaskSupervisor(self._on_fault)
        self.metrics = EngineMetrics([pool.name for pool in plan.pools])
        with contextlib.ExitStack() as undo:
            self.folders = Folders(state_folder)
            undo.callback(self.folders.close)
            self.store = JobStore(self.folders.database, self.folders.results)
            undo.callback(self.store.close)
            self.live = JobTracker(
                self.folders, self.store, self.supervisor, self.metrics, lambda event: self.orchestrator.handle(event)
            )
            self.orchestrator: Orchestrator = Orchestrator(
                plan, self.folders, logs, self.supervisor, self.metrics, self.live.on_update, self._on_worker_exit
            )
            undo.pop_all()
        self.estimates = Estimates(self.orchestrator.scheduler)
        self.jobs = JobService(
            plan, self.folders, self.store, self.live, self.supervisor, self.estimates, self.require_ready
        )
        self.scaling = ScalingController(plan, self.store, self.orchestrator)
        self._autoscaling: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self.jobs.open()
        await self.scaling.restore()
        for record in await self.store.unfinished():
            self.live.add(record, durable=True)
        self.live.sweep_checkpoints()
        self.supervisor.spawn(self._enforce_retention())

    async def start(self) -> None:
        """Returns when every replica is warm and one job has crossed every edge."""
        orchestrator, fleet = self.orchestrator, self.orchestrator.fleet
        for notice in self.plan.notices:
            logger.warning(notice)
        if not all(map(fleet.device_for, fleet.slots)):
            logger.warning("every GPU is cordoned, which would make a start impossible; the cordons are not applied")
            fleet.cordoned = set()
        await orchestrator.open()
        for pool in self.plan.pools:
            if not fleet.slots_of(pool.name):
                logger.info("waiting for an outside worker", extra={"stage": pool.name})
        await orchestrator.changes.wait_until(lambda: self._cannot_start or self._is_manned)
        self._check_startup()
        model = orchestrator.model
        assert model
        for notice in model.admission.notices:
            logger.warning(notice)
        await self._send_warm_up_job(model)
        orchestrator.has_started = True
        self.scaling.settle()
        self._carry_on_stored_jobs(model)
        if any(pool.autoscale for pool in self.plan.pools):
            self._autoscaling = self.supervisor.spawn(AutoscalingLoop(self.plan, orchestrator, self.scaling).run())

    def require_ready(self, can_wait: bool = True) -> ServedModel:
        """A caller that cannot wait is also turned away during an outage."""
        if not can_wait and (outage := self.outage() or self.storage_trouble()):
            raise UnavailableError(outage.message, code=outage.code)
        if self.supervisor.fault:
            raise UnavailableError(f"the server is broken: {self.supervisor.fault}", code="internal_error")
        if self.stopping:
            raise UnavailableError("the server is shutting down", code="shutting_down")
        if not self.orchestrator.has_started or self.orchestrator.model is None:
            raise UnavailableError("the model is still loading; try again shortly")
        return self.orchestrator.model

    def outage(self) -> Failure | None:
        """Set while a pool has no worker and its replacements keep dying."""
        for pool in self.plan.pools:
            slots = self.orchestrator.fleet.slots_of(pool.name)
            if (
                slots
                and all(slot.in_crash_loop for slot in slots)
                and not self.orchestrator.fleet.unmanaged_of(pool.name)
            ):
                message = f"stage '{pool.name}' is in a crash loop: {slots[0].last_error}"
                return Failure("stage_unavailable", message, pool.name)
        return None

    def storage_trouble(self) -> Failure | None:
        for pool in self.orchestrator.scheduler.pools:
            if pool.backing_off:
                message = f"stage '{pool.name}' cannot write to the state folder; is its disk full or read-only?"
                return Failure(StorageUnavailableError.code, message, pool.name)
        return None

    async def drain(self) -> None:
        """Stop admission, give jobs their grace period, then have the rest saved."""
        if self.stopping:
            return
        self.stopping = True
        timeouts, orchestrator = self.plan.config.timeouts, self.orchestrator
        if orchestrator.has_started and self.live.by_id and not self.supervisor.fault:
            logger.info("giving %d jobs %g s to finish", len(self.live.by_id), timeouts.shutdown_grace_s)
            await self.live.changes.wait_until(lambda: not self.live.by_id, timeouts.shutdown_grace_s)
            if self._autoscaling:
                self._autoscaling.cancel()
            orchestrator.handle(events.Suspend())
            self._stop_blocking_jobs()
            scheduler = orchestrator.scheduler
            await orchestrator.changes.wait_until(lambda: not scheduler.is_working, timeouts.shutdown_checkpoint_s)
        if unfinished := sum(not job.ending for job in self.live.by_id.values()):
            logger.info("%d unfinished jobs will carry on at the next start", unfinished)

    async def close(self) -> None:
        self.stopping = True
        self._stop_blocking_jobs()
        await self.orchestrator.close()
        jobs = self.live.by_id.values()
        await self.live.changes.wait_until(lambda: not any(job.ending for job in jobs), _LAST_COMMITS_S)
        await self.supervisor.cancel_all()
        await asyncio.to_thread(self.store.close)
        self.folders.close()

    @property
    def _cannot_start(self) -> bool:
        return bool(self.orchestrator.agreement.startup_error or self.supervisor.fault)

    @property
    def _is_manned(self) -> bool:
        orchestrator = self.orchestrator
        has_workers = all(pool.workers for pool in orchestrator.scheduler.pools)
        return (
            has_workers and all(slot.is_ready for slot in orchestrator.fleet.slots) and not orchestrator.trials.pending
        )

    def _check_startup(self) -> None:
        if self._cannot_start:
            raise self.orchestrator.agreement.startup_error or StartupError(f"internal error: {self.supervisor.fault}")

    async def _send_warm_up_job(self, model: ServedModel) -> None:
        record = JobRecord(id=WARM_UP, model="", weights="", request=model.warm_up, created_at=time.time())
        job = self.live.add(record, durable=False)
        self.live.schedule(job, model, live=False, warm_up=True)
        await self.orchestrator.changes.wait_until(lambda: self._cannot_start or job.record.state.ended)
        self._check_startup()
        if job.record.failure:
            raise StartupError(f"the warm-up job failed: {job.record.failure.message}")
        job.delete_files()

    def _carry_on_stored_jobs(self, model: ServedModel) -> None:
        for job in [job for job in self.live.by_id.values() if not job.ending]:
            if model.has_weights(job.record.weights):
                logger.info("carrying on from the last run", extra={"job": job.record.id})
                self.live.schedule(job, model)
            else:
                message = f"the server was restarted with another model or revision than '{job.record.model}' had"
                self.live.stop(job, Failure("model_changed", message))

    async def _enforce_retention(self) -> None:
        with contextlib.suppress(StorageUnavailableError):
            await self.store.empty_trash()
        while True:
            await self._sweep_and_wait()

    async def _sweep_and_wait(self) -> None:
        stored = self.live.stored
        try:
            again = await self.store.sweep(self.plan.config.retention, time.time())
        except StorageUnavailableError:
            again = time.time() + _SWEEP_RETRY_S
        wait_s = None if again is None else max(again - time.time(), 0.001)
        await self.live.changes.wait_until(lambda: self.live.stored != stored, wait_s)

    def _stop_blocking_jobs(self) -> None:
        self.live.stop_blocking(Failure("shutting_down", "the server shut down before the job was done"))

    def _on_worker_exit(self) -> None:
        self.live.sweep_checkpoints()
        if outage := self.outage():
            self.live.stop_blocking(outage)

    def _on_fault(self, reason: str) -> None:
        self.live.stop_blocking(Failure("internal_error", f"the server is broken: {reason}"))
        self.orchestrator.changes.notify()
