"""Keeps the wanted replicas running. Start-up, replacement and scaling are the same reconcile loop."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from stagepipe.config.devices import least_used
from stagepipe.config.plan import Plan, PoolPlan
from stagepipe.engine.replicas.launcher import Launch, Process, UnmanagedProcess
from stagepipe.engine.supervisor import TaskSupervisor
from stagepipe.protocol.from_worker import Fatal, Join, StartupPhase
from stagepipe.protocol.rules import PoolFacts

logger = logging.getLogger(__name__)

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.5, 30.0
_CRASH_LOOP_FAILURES = 3
_STABLE_AFTER_S = 60.0


@dataclass(eq=False)
class ReplicaSlot:
    """A place for one replica, with the history of those that have held it."""

    pool: PoolPlan
    device: str | None
    """Its usual one. With none, or while that is cordoned, it takes the least used card."""
    replica: "Replica | None" = None
    deaths: int = 0
    """Since a replica last proved itself."""
    idle_deaths: int = 0
    """Those that no job can be blamed for."""
    last_error: str | None = None
    backoff: asyncio.TimerHandle | None = None

    @property
    def is_ready(self) -> bool:
        return self.replica is not None and self.replica.phase == "ready"

    @property
    def in_crash_loop(self) -> bool:
        return self.idle_deaths >= _CRASH_LOOP_FAILURES and not self.is_ready

    def reset_backoff(self) -> None:
        self.deaths = self.idle_deaths = 0


@dataclass(eq=False)
class Replica:
    id: str
    slot: ReplicaSlot
    device: str
    process: Process
    phase: StartupPhase | Literal["waiting", "ready", "draining", "stopping"] = "importing"
    facts: PoolFacts | None = None
    fatal: Fatal | None = None
    entered_at: float | None = None
    load_s: float = 0.0
    ready_at: float | None = None
    is_retiring: bool = False
    had_work: bool = False
    """When it was told to stop, or died."""
    time_limit: asyncio.TimerHandle | None = None
    joined: Join | None = None
    """Set if it came in over the network. Its `device` is then one that takes no card here."""
    is_unmanaged: bool = False
    """Someone else started it, and will replace it."""
    return_after_s: float | None = None
    """Set if it was given up through what may be no fault of its own."""

    @property
    def pool(self) -> PoolPlan:
        return self.slot.pool

    @property
    def shown_device(self) -> str:
        return self.joined.device if self.joined else self.device

    @property
    def is_awaited(self) -> bool:
        """A launcher has started it elsewhere."""
        return not (self.process.pid or self.joined) and self.phase == "importing"

    @property
    def cards(self) -> list[str]:
        return self.pool.span(self.device)

    @property
    def tags(self) -> dict[str, str]:
        return {"stage": self.pool.name, "worker": self.id}


class ReplicaManager:
    def __init__(
        self, plan: Plan, launch: Launch, supervisor: TaskSupervisor, on_exit: Callable[[Replica, str], None]
    ) -> None:
        self.slots = [ReplicaSlot(pool, device) for pool in plan.pools for device in pool.devices]
        self.replicas: dict[str, Replica] = {}
        self.cordoned: set[str] = set()
        self.load_s: dict[str, float] = {}
        """By pool: how long its last replica took to start, downloading aside."""
        self._gpus = [f"cuda:{index}" for index in range(len(plan.cards))]
        self._timeouts = plan.config.timeouts
        self._launch = launch
        self._supervisor = supervisor
        self._on_exit = on_exit
        self._numbers = {pool.name: itertools.count() for pool in plan.pools}
        self._loop = asyncio.get_running_loop()
        self._closing = False

    @property
    def usable_gpus(self) -> list[str]:
        return [gpu for gpu in self._gpus if gpu not in self.cordoned]

    def slots_of(self, pool: str) -> list[ReplicaSlot]:
        return [slot for slot in self.slots if slot.pool.name == pool]

    def unmanaged_of(self, pool: str) -> list[Replica]:
        """Those that are ready."""
        return [
            one for one in self.replicas.values() if one.is_unmanaged and (one.pool.name, one.phase) == (pool, "ready")
        ]

    def size_of(self, pool: str) -> int:
        return len(self.slots_of(pool)) + len(self.unmanaged_of(pool))

    def admit(self, worker: str, pool: PoolPlan, join: Join) -> Replica | None:
        if self._closing:
            return None
        if (replica := self.replicas.get(worker)) is None:
            process = UnmanagedProcess(self._supervisor.guard(partial(self._exited, worker)))
            replica = self.replicas[worker] = Replica(
                worker, ReplicaSlot(pool, "cpu"), "cpu", process, is_unmanaged=True
            )
            self.enter(replica, "importing")
        replica.joined = join
        return replica

    def add_slot(self, pool: PoolPlan) -> None:
        unused = Counter(pool.devices) - Counter(slot.device for slot in self.slots_of(pool.name) if slot.device)
        lent = {card for other in self.replicas.values() if other.device != other.slot.device for card in other.cards}
        usual = next((device for device in unused if lent.isdisjoint(pool.span(device))), None)
        self.slots.append(ReplicaSlot(pool, "cpu" if pool.settings.device == "cpu" else usual))

    def remove_slot(self, slot: ReplicaSlot) -> None:
        _cancel(slot.backoff)
        self.slots.remove(slot)

    def reconcile(self) -> None:
        # Seats with a device of their own go first, so that the others see those cards as taken.
        for slot in sorted(self.slots, key=self._is_displaced):
            if slot.replica is None and slot.backoff is None and not self._closing:
                if device := self.device_for(slot):
                    self._spawn(slot, device)
                else:
                    is_wide = slot.pool.settings.ranks > 1
                    slot.last_error = "too many GPUs are cordoned" if is_wide else "every GPU is cordoned"

    def device_for(self, slot: ReplicaSlot) -> str | None:
        if not self._is_displaced(slot):
            return slot.device
        used = Counter(card for replica in self.replicas.values() for card in replica.cards)
        return least_used(self.usable_gpus, slot.pool.settings.ranks, used)

    def _is_displaced(self, slot: ReplicaSlot) -> bool:
        return slot.device is None or not self.cordoned.isdisjoint(slot.pool.span(slot.device))

    def enter(self, replica: Replica, phase: StartupPhase | Literal["waiting", "ready"]) -> None:
        """Downloading has a time limit of its own; loading and warming up share one."""
        now = self._loop.time()
        if replica.entered_at is not None and replica.phase not in ("waiting", "downloading"):
            replica.load_s += now - replica.entered_at
        replica.phase, replica.entered_at = phase, now
        if phase != "waiting":
            place = f" on {replica.shown_device}" if phase in ("loading", "ready") else ""
            logger.info("%s%s", phase, place, extra=replica.tags)
        if phase == "warming up":
            return
        _cancel(replica.time_limit)
        if phase == "ready":
            replica.ready_at, self.load_s[replica.pool.name] = now, replica.load_s
        elif phase != "waiting":
            key = "download_s" if phase == "downloading" else "load_s"
            limit_s = getattr(self._timeouts, key)
            late = Fatal(f"was not done {phase} after {limit_s:g} s (timeouts.{key})")
            replica.time_limit = self._loop.call_later(limit_s, self.kill, replica, late)

    def kill(self, replica: Replica, why: Fatal | None = None, return_after_s: float | None = None) -> None:
        if replica.phase != "stopping":
            replica.return_after_s = return_after_s
        replica.fatal = replica.fatal or why
        replica.phase = "stopping"
        replica.process.kill()

    def close(self) -> None:
        self._closing = True
        for slot in self.slots:
            _cancel(slot.backoff)
        for replica in self.replicas.values():
            self.kill(replica, return_after_s=0)

    def _spawn(self, slot: ReplicaSlot, device: str) -> None:
        worker = f"{slot.pool.name}-{next(self._numbers[slot.pool.name])}"
        on_exit = self._supervisor.guard(partial(self._exited, worker))
        try:
            process = self._launch(worker, slot.pool, on_exit)
        except OSError as error:
            self._vacate(slot, f"worker {worker} could not be started: {error}", had_work=False)
            return
        slot.replica = self.replicas[worker] = Replica(worker, slot, device, process)
        self.enter(slot.replica, "importing")

    def _exited(self, worker: str, reason: str) -> None:
        replica = self.replicas.pop(worker)
        _cancel(replica.time_limit)
        replica.slot.replica = None
        if replica.ready_at is not None and self._loop.time() - replica.ready_at > _STABLE_AFTER_S:
            replica.slot.reset_backoff()
        if replica.fatal:
            reason = f"stopped: {replica.fatal.message}"
        self._on_exit(replica, reason)
        if replica.is_unmanaged and replica.fatal:
            logger.warning("worker %s on %r %s", worker, replica.joined and replica.joined.host, reason)
        elif replica.is_retiring:
            logger.info("has retired", extra=replica.tags)
            self.reconcile()
        elif not (self._closing or replica.is_unmanaged):
            self._vacate(replica.slot, f"worker {worker} {reason}", replica.had_work)

    def _vacate(self, slot: ReplicaSlot, error: str, had_work: bool) -> None:
        wait_s = min(_FIRST_BACKOFF_S * 2 ** min(slot.deaths - 1, 10), _LONGEST_BACKOFF_S) if slot.deaths else 0
        slot.deaths += 1
        slot.idle_deaths += not had_work
        slot.last_error = error
        logger.error("%s; starting another in %g s", error, wait_s, extra={"stage": slot.pool.name})
        slot.backoff = self._loop.call_later(wait_s, self._supervisor.guard(self._end_backoff), slot)

    def _end_backoff(self, slot: ReplicaSlot) -> None:
        slot.backoff = None
        self.reconcile()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
