"""Shows the engine's snapshot as `/health` and `/admin/status` do."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Literal

from msgspec import Struct, field

from stagepipe.engine.telemetry.snapshot import PoolSnapshot, Snapshot, WorkerStatus
from stagepipe.protocol.policies import Autoscale
from stagepipe.protocol.servers import VERSION, ServerStatus
from stagepipe.protocol.tenants import Tenant, UsageTotals

HealthState = Literal["healthy", "degraded", "starting", "unhealthy", "stopping"]


class StageHealth(Struct, omit_defaults=True):
    """Says how many of a pool's replicas are ready."""

    name: str
    status: Literal["ready", "starting", "replacing", "crash_loop", "scaled_to_zero"]
    ready: int
    replicas: int
    last_error: str | None = None


class Health(Struct, omit_defaults=True):
    """Says whether a pipeline can serve."""

    status: HealthState
    in_flight: int
    queue_depth: int
    stages: list[StageHealth]
    detail: str | None = None
    version: str | None = None
    weights: str | None = None
    """Identifies the model's weights, once the workers have described them."""


class StageStatus(Struct):
    """Describes one pool and its workers."""

    name: str
    replicas: int
    autoscale: Autoscale | None
    queued: int
    paused: int
    busy: float
    backlog_s: float
    workers: list[WorkerStatus]


class EdgeStatus(Struct, kw_only=True):
    """Describes the hand-offs from one pool to the next."""

    producer: str = field(name="from")
    to: str
    connector: str
    credits: int
    credits_in_use: int
    bytes_in_use: int


class JobCounts(Struct):
    """Counts the jobs that have not ended."""

    queued: int
    running: int


class TenantStatus(Tenant, frozen=True, kw_only=True):
    """Describes a tenant: its terms, its unfinished jobs on this server, and all its usage so far."""

    queued: int
    running: int
    usage: UsageTotals


class Status(Struct):
    """Describes a pipeline's workers, queues and credits."""

    jobs: JobCounts
    stages: list[StageStatus]
    edges: list[EdgeStatus]
    bottleneck: str | None
    cordoned: list[str]
    dropped_control_messages: int
    tenants: list[TenantStatus]
    tenants_error: str | None
    """Says why the tenants file, as it is now, is not in use."""
    servers: list[ServerStatus]


def health_of(snapshot: Snapshot) -> Health:
    stages = [_stage_health(pool, snapshot.has_started) for pool in snapshot.pools]
    ailing = ", ".join(f"{s.name} has {s.ready} of {s.replicas} workers" for s in stages if s.status != "ready")
    state: HealthState
    weights = snapshot.model.weights if snapshot.model else None
    if detail := snapshot.fault or (snapshot.outage.message if snapshot.outage else None):
        state = "unhealthy"
    elif snapshot.is_stopping:
        state = "stopping"
    elif not snapshot.has_started:
        state = "starting"
    else:
        detail = ailing or (snapshot.storage_trouble.message if snapshot.storage_trouble else None)
        state = "degraded" if detail else "healthy"
    return Health(state, snapshot.running_jobs, snapshot.queued_jobs, stages, detail, VERSION, weights)


def status_of(
    snapshot: Snapshot, tenants: Iterable[TenantStatus], tenants_error: str | None, servers: Iterable[ServerStatus]
) -> Status:
    stages = [
        StageStatus(
            name=pool.plan.name,
            replicas=pool.replicas,
            autoscale=pool.plan.autoscale,
            queued=pool.queued,
            paused=pool.paused,
            busy=pool.busy_ratio,
            backlog_s=pool.backlog_s,
            workers=pool.workers,
        )
        for pool in snapshot.pools
    ]
    edges = [
        EdgeStatus(
            producer=producer.plan.name,
            to=consumer.plan.name,
            connector=",".join(producer.output_connectors) or producer.plan.settings.output_connectors[-1],
            credits=consumer.credits,
            credits_in_use=consumer.credits_in_use,
            bytes_in_use=producer.output_bytes,
        )
        for producer, consumer in pairwise(snapshot.pools)
    ]
    jobs = JobCounts(snapshot.queued_jobs, snapshot.running_jobs)
    return Status(
        jobs,
        stages,
        edges,
        snapshot.bottleneck,
        snapshot.cordoned,
        snapshot.dropped_messages,
        list(tenants),
        tenants_error,
        list(servers),
    )


def _stage_health(pool: PoolSnapshot, has_started: bool) -> StageHealth:
    health = StageHealth(pool.plan.name, "ready", pool.ready, pool.replicas, pool.last_error)
    if not pool.replicas:
        health.status = "scaled_to_zero" if has_started else "starting"
    elif pool.ready < pool.replicas:
        health.status = "crash_loop" if pool.in_crash_loop else "replacing" if has_started else "starting"
    return health
