"""Finds what keeps jobs from running: pools with no worker, a full disk, and a shared store that is away."""

from stagepipe.config.plan import Plan
from stagepipe.engine.jobs.leases import LeaseKeeper
from stagepipe.engine.orchestrator import Orchestrator
from stagepipe.engine.storage.job_store import StorageUnavailableError
from stagepipe.engine.storage.reserve import DiskReserve
from stagepipe.errors import UnavailableError
from stagepipe.protocol.jobs import Failure


class OutageDetector:
    """Answers by a job's route, since an optional pool that is down stops only the jobs that ask for it."""

    def __init__(
        self, plan: Plan, orchestrator: Orchestrator, reserve: DiskReserve, leases: LeaseKeeper | None
    ) -> None:
        self._pools = plan.pools
        self._handshake = orchestrator.handshake
        self._manager = orchestrator.manager
        self._scheduler = orchestrator.scheduler
        self._reserve = reserve
        self._leases = leases

    @property
    def empty_pools(self) -> frozenset[str]:
        return frozenset(pool.name for pool in self._scheduler.pools if not pool.workers)

    @property
    def stops_every_job(self) -> bool:
        """Every blocking request would be refused, or nothing will fill an empty pool that every job needs."""
        optional = self._optional_pools
        needed = [pool for pool in self._pools if pool.name not in optional]
        is_empty = any(not (pool.autoscale or self._manager.size_of(pool.name)) for pool in needed)
        return bool(is_empty or self.crash_loops(optional) or self._is_disk_full)

    def require_route(self, skipped: frozenset[str]) -> None:
        """Raises UnavailableError if a job that skips these pools would have to wait for a repair."""
        trouble = self.storage_failure() if self._is_disk_full else None
        if failure := next(iter(self.crash_loops(skipped)), trouble):
            raise UnavailableError(failure.message, code=failure.code)

    def crash_loops(self, skipped: frozenset[str] = frozenset()) -> list[Failure]:
        """One for each pool, other than the skipped, that has no worker and whose replacements keep dying."""
        failures = []
        for name in self.empty_pools - skipped:
            slots = self._manager.slots_of(name)
            if slots and all(slot.in_crash_loop for slot in slots):
                message = f"stage '{name}' is in a crash loop: {slots[0].last_error}"
                failures.append(Failure("stage_unavailable", message, name))
        return sorted(failures, key=lambda failure: failure.message)

    def crash_loop_on_every_route(self) -> Failure | None:
        return next(iter(self.crash_loops(self._optional_pools)), None)

    def storage_failure(self) -> Failure | None:
        for pool in self._scheduler.pools:
            if pool.unwritten:
                message = f"stage '{pool.name}' cannot write to the state folder; is its disk full or read-only?"
                return Failure(StorageUnavailableError.code, message, pool.name)
        trouble = self._leases.trouble if self._leases else None
        return Failure(trouble.code, str(trouble)) if trouble else None

    @property
    def _optional_pools(self) -> frozenset[str]:
        model = self._handshake.model
        return frozenset(name for name, facts in model.facts.items() if facts.only_if) if model else frozenset()

    @property
    def _is_disk_full(self) -> bool:
        """One result that does not fit is no reason to refuse the others, so the disk itself is asked."""
        return any(pool.unwritten for pool in self._scheduler.pools) and self._reserve.is_disk_full()
