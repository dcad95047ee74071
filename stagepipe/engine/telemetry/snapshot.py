"""Reads the engine's state at one moment. Status, health, the card, the gauges and the profile are views of that."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from stagepipe.config.plan import Plan, PoolPlan
from stagepipe.engine.replicas.manager import ReplicaManager
from stagepipe.engine.replicas.state import Replica, ReplicaState
from stagepipe.engine.served_model import ServedModel
from stagepipe.protocol.jobs import Failure
from stagepipe.scheduler.costs import CostModel
from stagepipe.scheduler.policy import forecast
from stagepipe.scheduler.scheduler import Scheduler
from stagepipe.scheduler.state import Worker, WorkerState


class WorkerStatus(Struct):
    """Describes one worker."""

    id: str
    state: Literal["starting", "ready", "draining"]
    pid: int
    host: str
    device: str
    jobs: list[str]
    steps_run: int


@dataclass(frozen=True, kw_only=True)
class PoolSnapshot:
    """Holds one pool's figures."""

    plan: PoolPlan
    replicas: int
    """Counts those that are wanted, and the outside workers that are ready."""
    ready: int
    in_crash_loop: bool
    last_error: str | None
    workers: list[WorkerStatus]
    local_pids: list[int]
    queued: int
    paused: int
    busy_ratio: float
    busy_s: float
    backlog_s: float
    cache_hits: int
    credits: int
    credits_in_use: int
    output_connectors: list[str]
    output_bytes: int
    costs: CostModel


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """Holds all that is ever shown of a running pipeline."""

    plan: Plan
    model: ServedModel | None
    has_started: bool
    is_stopping: bool
    fault: str | None
    outage: Failure | None
    storage_trouble: Failure | None
    queued_jobs: int
    running_jobs: int
    pools: list[PoolSnapshot]
    peak_memory_bytes: dict[str, float]
    bottleneck: str | None
    cordoned: list[str]
    cache_bytes: int
    dropped_messages: int

    @property
    def takes_jobs(self) -> bool:
        return self.has_started and not (self.is_stopping or self.fault)


def pool_snapshots(
    plan: Plan, scheduler: Scheduler, manager: ReplicaManager, connectors: Mapping[str, str], now: float
) -> list[PoolSnapshot]:
    """`connectors` has the one that each producer writes to."""
    snapshots = []
    for pool, state in zip(plan.pools, scheduler.pools, strict=True):
        slots, size = manager.slots_of(pool.name), manager.size_of(pool.name)
        empty = [slot for slot in slots if not slot.is_ready]
        worst = max(empty, key=lambda slot: slot.idle_failures, default=None)
        # A local worker is listed once it has a process, so that its pid can always be signalled.
        pids = {one: manager.local_pid(one) for one in manager.replicas.values() if one.pool is pool}
        listed = [(one, pid) for one, pid in pids.items() if pid or one.is_remote]
        scheduled = [worker for worker in scheduler.workers.values() if worker.pool is state]
        alive = sum(worker.state is not WorkerState.EXITED for worker in scheduled)
        outputs = [output for worker in scheduled for output in worker.outputs]
        snapshot = PoolSnapshot(
            plan=pool,
            replicas=size,
            ready=size - len(empty),
            in_crash_loop=worst is not None and worst.in_crash_loop,
            last_error=worst.last_error if worst else None,
            workers=[_status_of(one, pid, scheduler.workers.get(one.id)) for one, pid in listed],
            local_pids=[pid for pid in pids.values() if pid],
            queued=len(state.queue) + len(state.parked),
            paused=len(state.preempted),
            busy_ratio=round(state.busy.share(now), 3),
            busy_s=state.busy.seconds(now),
            backlog_s=round(max(state.backlog_s, 0.0), 3),
            cache_hits=state.cache_hits,
            credits=pool.credits * max(len(slots), alive),
            credits_in_use=sum(len(worker.tasks) for worker in scheduled),
            output_connectors=sorted({connectors[worker.id] for worker in scheduled if worker.id in connectors}),
            output_bytes=sum(ref.manifest.nbytes for output in outputs for ref in output.refs),
            costs=state.costs,
        )
        snapshots.append(snapshot)
    return snapshots


def bottleneck_of(scheduler: Scheduler, now: float) -> str | None:
    slowest = forecast.bottleneck(scheduler.pools, now)
    return slowest.name if slowest else None


def _status_of(replica: Replica, local_pid: int, scheduled: Worker | None) -> WorkerStatus:
    is_leaving, join = replica.state in (ReplicaState.DRAINING, ReplicaState.STOPPING), replica.join
    return WorkerStatus(
        id=replica.id,
        state="ready" if replica.is_ready else "draining" if is_leaving else "starting",
        pid=join.pid if join else local_pid,
        host=join.host if join else socket.gethostname() if local_pid else "",
        device=replica.compute_device,
        jobs=[task.job.id for task in scheduled.tasks.values()] if scheduled else [],
        steps_run=scheduled.steps_run if scheduled else 0,
    )
