"""Keeps the wanted replicas running. Start-up, replacement and scaling are the same reconcile loop."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from stagepipe.config.devices import least_used
from stagepipe.config.plan import Plan, PoolPlan
from stagepipe.engine.replicas.launcher import Launcher, WorkerProcess
from stagepipe.engine.replicas.state import Replica, ReplicaEvent, ReplicaSlot, ReplicaState
from stagepipe.engine.supervisor import TaskSupervisor
from stagepipe.protocol.from_worker import Fatal
from stagepipe.scheduler.state import Worker

logger = logging.getLogger(__name__)

_TIME_LIMITS = {
    ReplicaState.IMPORTING: "load_s",
    ReplicaState.DOWNLOADING: "download_s",
    ReplicaState.LOADING: "load_s",
}
"""Names the key of `timeouts` whose time starts in each state. The warm-up goes on under the limit of loading."""
_LOGGED_STATES = (*_TIME_LIMITS, ReplicaState.WARMING_UP, ReplicaState.READY)


class ReplicaManager:
    """Owns every replica: it launches them, applies each event to their state, and acts on the state that follows.

    `scheduled` is the scheduler's record of the workers. `on_state` hears of every change, with the reason for an exit.
    """

    def __init__(
        self,
        plan: Plan,
        launcher: Launcher,
        supervisor: TaskSupervisor,
        scheduled: Mapping[str, Worker],
        on_state: Callable[[Replica, str], None],
    ) -> None:
        self.slots = [ReplicaSlot(pool, device) for pool in plan.pools for device in pool.devices]
        self.replicas: dict[str, Replica] = {}
        self.cordoned: set[str] = set()
        self.load_s: dict[str, float] = {}
        """By pool: how long its last replica took to start."""
        self.is_closed = False
        self._gpus = [f"cuda:{index}" for index in range(len(plan.cards))]
        self._timeouts = plan.config.timeouts
        self._launcher = launcher
        self._supervisor = supervisor
        self._scheduled = scheduled
        self._on_state = on_state
        self._processes: dict[str, WorkerProcess] = {}
        self._slot_of: dict[str, ReplicaSlot] = {}
        self._timers: dict[Replica | ReplicaSlot, asyncio.TimerHandle] = {}
        """Holds each starting replica's time limit, and each empty slot's back-off."""
        self._numbers = {pool.name: itertools.count() for pool in plan.pools}
        self._loop = asyncio.get_running_loop()

    @property
    def usable_gpus(self) -> list[str]:
        return [gpu for gpu in self._gpus if gpu not in self.cordoned]

    def slots_of(self, pool: str) -> list[ReplicaSlot]:
        return [slot for slot in self.slots if slot.pool.name == pool]

    def unmanaged_of(self, pool: str) -> list[Replica]:
        """The pool's outside workers that are ready."""
        return [one for one in self.replicas.values() if one.is_unmanaged and one.is_ready and one.pool.name == pool]

    def size_of(self, pool: str) -> int:
        return len(self.slots_of(pool)) + len(self.unmanaged_of(pool))

    def local_pid(self, replica: Replica) -> int:
        """It is 0 for a remote worker, and for a local one whose process does not exist yet."""
        return self._processes[replica.id].pid

    def count_tasks(self, replica: Replica) -> int:
        return len(worker.tasks) if (worker := self._scheduled.get(replica.id)) else 0

    def add_slot(self, pool: PoolPlan) -> None:
        unused = Counter(pool.devices) - Counter(slot.device for slot in self.slots_of(pool.name) if slot.device)
        displaced = [s.replica for s in self._slot_of.values() if s.replica and s.replica.device != s.device]
        lent = {card for replica in displaced for card in replica.cards}
        usual = next((device for device in unused if lent.isdisjoint(pool.span(device))), None)
        self.slots.append(ReplicaSlot(pool, "cpu" if pool.settings.device == "cpu" else usual))

    def remove_slot(self, slot: ReplicaSlot) -> None:
        self._cancel_timer(slot)
        self.slots.remove(slot)
        if slot.replica:
            self.drain(slot.replica)

    def reconcile(self) -> None:
        """Launches a replica for every empty slot that is not backing off."""
        # Slots with a device of their own go first, so that the others see those cards as taken.
        for slot in sorted(self.slots, key=self._needs_other_device):
            if slot.replica is None and slot not in self._timers and not self.is_closed:
                if device := self.device_for(slot):
                    self._launch(slot, device)
                else:
                    is_wide = slot.pool.settings.ranks > 1
                    slot.last_error = "too many GPUs are cordoned" if is_wide else "every GPU is cordoned"

    def device_for(self, slot: ReplicaSlot) -> str | None:
        if not self._needs_other_device(slot):
            return slot.device
        used = Counter(card for replica in self.replicas.values() for card in replica.cards)
        return least_used(self.usable_gpus, slot.pool.settings.ranks, used)

    def add_unmanaged(self, worker: str, pool: PoolPlan) -> Replica:
        """Adds an outside worker, which fills no slot."""
        replica = Replica(worker, pool, "cpu", self._loop.time(), is_remote=True, is_unmanaged=True)
        self._add(replica, WorkerProcess(self._exit_callback(worker)))
        return replica

    def apply(self, replica: Replica, event: ReplicaEvent) -> None:
        before = replica.state
        replica.apply(event, self._loop.time())
        if replica.state is not before:
            self._enter_state(replica)

    def drain(self, replica: Replica) -> None:
        """A ready replica hands back its work first. Any other is simply stopped."""
        if replica.can(ReplicaEvent.DRAIN):
            self.apply(replica, ReplicaEvent.DRAIN)

    def kill(self, replica: Replica, why: Fatal | None = None, rejoin_after_s: float | None = None) -> None:
        replica.fatal = replica.fatal or why
        if replica.state is not ReplicaState.STOPPING:
            replica.rejoin_after_s = rejoin_after_s
            self.apply(replica, ReplicaEvent.KILL)

    def on_task_finished(self, replica: Replica) -> None:
        if slot := self._slot_of.get(replica.id):
            slot.reset_backoff()

    def close(self) -> None:
        """Kills every replica, and launches no more."""
        self.is_closed = True
        for slot in self.slots:
            self._cancel_timer(slot)
        for replica in list(self.replicas.values()):
            self.kill(replica, rejoin_after_s=0)

    def _needs_other_device(self, slot: ReplicaSlot) -> bool:
        return slot.device is None or not self.cordoned.isdisjoint(slot.pool.span(slot.device))

    def _launch(self, slot: ReplicaSlot, device: str) -> None:
        worker = f"{slot.pool.name}-{next(self._numbers[slot.pool.name])}"
        try:
            process = self._launcher.launch(worker, slot.pool, device, self._exit_callback(worker))
        except OSError as error:
            self._back_off(slot, f"worker {worker} could not be started: {error}", had_work=False)
            return
        slot.replica = Replica(worker, slot.pool, device, self._loop.time(), is_remote=self._launcher.is_remote)
        self._slot_of[worker] = slot
        self._add(slot.replica, process)

    def _add(self, replica: Replica, process: WorkerProcess) -> None:
        self.replicas[replica.id], self._processes[replica.id] = replica, process
        self._enter_state(replica)

    def _enter_state(self, replica: Replica, reason: str = "") -> None:
        state = replica.state
        if state in _LOGGED_STATES:
            place = f" on {replica.compute_device}" if state in (ReplicaState.LOADING, ReplicaState.READY) else ""
            logger.info("%s%s", state, place, extra=replica.tags)
        if state is not ReplicaState.WARMING_UP:
            self._cancel_timer(replica)
        if key := _TIME_LIMITS.get(state):
            limit_s = getattr(self._timeouts, key)
            late = Fatal(f"was not done {state} after {limit_s:g} s (timeouts.{key})")
            self._timers[replica] = self._loop.call_later(limit_s, self._supervisor.guard(self.kill), replica, late)
        elif state is ReplicaState.READY:
            self.load_s[replica.pool.name] = replica.load_s
        elif state is ReplicaState.STOPPING:
            self._processes[replica.id].kill()
        self._on_state(replica, reason)

    def _exit_callback(self, worker: str) -> Callable[[str], object]:
        return self._supervisor.guard(partial(self._on_exit, worker))

    def _on_exit(self, worker: str, reason: str) -> None:
        replica, slot, now = self.replicas.pop(worker), self._slot_of.pop(worker, None), self._loop.time()
        del self._processes[worker]
        had_work = self.count_tasks(replica) > 0
        reason = f"stopped: {replica.fatal.message}" if replica.fatal else reason
        if replica.is_retiring and had_work and not self.is_closed:  # It is let go only once it holds nothing.
            replica.fatal = replica.fatal or Fatal(reason)
        if slot:
            slot.vacate(now)
        replica.apply(ReplicaEvent.EXIT, now)
        self._enter_state(replica, reason)
        if replica.is_unmanaged and replica.fatal:
            logger.warning("worker %s on %r %s", worker, replica.join and replica.join.host, reason)
        elif replica.is_retiring:
            if replica.fatal:
                logger.error("worker %s %s while it was draining", worker, reason, extra={"stage": replica.pool.name})
            else:
                logger.info("has retired", extra=replica.tags)
            self.reconcile()
        elif slot and not self.is_closed:
            self._back_off(slot, f"worker {worker} {reason}", had_work)

    def _back_off(self, slot: ReplicaSlot, error: str, had_work: bool) -> None:
        wait_s = slot.record_failure(error, had_work)
        logger.error("%s; starting another in %g s", error, wait_s, extra={"stage": slot.pool.name})
        self._timers[slot] = self._loop.call_later(wait_s, self._supervisor.guard(self._end_backoff), slot)

    def _end_backoff(self, slot: ReplicaSlot) -> None:
        del self._timers[slot]
        self.reconcile()

    def _cancel_timer(self, owner: Replica | ReplicaSlot) -> None:
        if timer := self._timers.pop(owner, None):
            timer.cancel()
