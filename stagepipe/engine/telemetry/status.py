"""Snapshots of a running pipeline, as `/health` and `/admin/status` show them."""

import asyncio
import socket
from itertools import pairwise
from typing import Literal

from msgspec import Struct, field

from stagepipe.config.plan import PoolPlan
from stagepipe.engine.engine import Engine
from stagepipe.engine.replicas.manager import Replica
from stagepipe.protocol.policies import Autoscale
from stagepipe.scheduler.policy import forecast
from stagepipe.scheduler.state import Worker, WorkerState

HealthState = Literal["healthy", "degraded", "starting", "unhealthy", "stopping"]


class StageHealth(Struct, omit_defaults=True):
    name: str
    status: Literal["ready", "starting", "replacing", "crash_loop", "scaled_to_zero"]
    ready: int
    replicas: int
    last_error: str | None = None


class Health(Struct, omit_defaults=True):
    status: HealthState
    in_flight: int
    queue_depth: int
    stages: list[StageHealth]
    detail: str | None = None


class WorkerStatus(Struct):
    id: str
    state: Literal["starting", "ready", "draining"]
    pid: int
    host: str
    device: str
    jobs: list[str]
    steps_run: int


class StageStatus(Struct):
    name: str
    replicas: int
    autoscale: Autoscale | None
    queued: int
    paused: int
    busy: float
    backlog_s: float
    workers: list[WorkerStatus]


class EdgeStatus(Struct, kw_only=True):
    producer: str = field(name="from")
    to: str
    connector: str
    credits: int
    credits_in_use: int
    bytes_in_use: int


class JobCounts(Struct):
    queued: int
    running: int


class Status(Struct):
    jobs: JobCounts
    stages: list[StageStatus]
    edges: list[EdgeStatus]
    bottleneck: str | None
    cordoned: list[str]
    dropped_control_messages: int


def health_of(engine: Engine) -> Health:
    stages = [_stage_health(engine, pool) for pool in engine.plan.pools]
    ailing = ", ".join(f"{s.name} has {s.ready} of {s.replicas} workers" for s in stages if s.status != "ready")
    outage = engine.outage()
    state: HealthState
    if detail := engine.supervisor.fault or (outage.message if outage else None):
        state = "unhealthy"
    elif engine.stopping:
        state = "stopping"
    elif not engine.orchestrator.has_started:
        state = "starting"
    else:
        trouble = engine.storage_trouble()
        detail = ailing or (trouble.message if trouble else None)
        state = "degraded" if detail else "healthy"
    counts = _job_counts(engine)
    return Health(state, counts.running, counts.queued, stages, detail)


def status_of(engine: Engine) -> Status:
    orchestrator, now = engine.orchestrator, asyncio.get_running_loop().time()
    stages = [
        StageStatus(
            name=pool.name,
            replicas=orchestrator.fleet.size_of(pool.name),
            autoscale=pool.autoscale,
            queued=len(state.queue),
            paused=len(state.paused),
            busy=round(state.busy.share(now), 3),
            backlog_s=round(max(state.backlog_s, 0.0), 3),
            workers=[_worker(engine, one) for one in orchestrator.fleet.replicas.values() if one.pool is pool],
        )
        for pool, state in zip(engine.plan.pools, orchestrator.scheduler.pools, strict=True)
    ]
    edges = [_edge(engine, producer, consumer) for producer, consumer in pairwise(engine.plan.pools)]
    slowest, cordoned = forecast.bottleneck(orchestrator.scheduler.pools, now), sorted(orchestrator.fleet.cordoned)
    bottleneck = slowest.name if slowest else None
    return Status(_job_counts(engine), stages, edges, bottleneck, cordoned, orchestrator.dropped_messages)


def _job_counts(engine: Engine) -> JobCounts:
    return JobCounts(queued=engine.live.waiting, running=len(engine.live.by_id) - engine.live.waiting)


def _stage_health(engine: Engine, pool: PoolPlan) -> StageHealth:
    slots = engine.orchestrator.fleet.slots_of(pool.name)
    empty = [slot for slot in slots if not slot.is_ready]
    replicas, has_started = engine.orchestrator.fleet.size_of(pool.name), engine.orchestrator.has_started
    health = StageHealth(pool.name, "ready", replicas - len(empty), replicas)
    if not replicas:
        health.status = "scaled_to_zero" if has_started else "starting"
    if empty:
        worst = max(empty, key=lambda slot: slot.idle_deaths)
        health.status = "crash_loop" if worst.in_crash_loop else "replacing" if has_started else "starting"
        health.last_error = worst.last_error
    return health


def _worker(engine: Engine, replica: Replica) -> WorkerStatus:
    scheduled = engine.orchestrator.scheduler.workers.get(replica.id)
    is_leaving = replica.phase in ("draining", "stopping")
    return WorkerStatus(
        id=replica.id,
        state="ready" if replica.phase == "ready" else "draining" if is_leaving else "starting",
        pid=replica.joined.pid if replica.joined else replica.process.pid,
        host=replica.joined.host if replica.joined else socket.gethostname() if replica.process.pid else "",
        device=replica.shown_device,
        jobs=[task.job.id for task in scheduled.tasks.values()] if scheduled else [],
        steps_run=scheduled.steps_run if scheduled else 0,
    )


def _is_live(worker: Worker) -> bool:
    return worker.state is not WorkerState.EXITED


def _edge(engine: Engine, producer: PoolPlan, consumer: PoolPlan) -> EdgeStatus:
    workers = engine.orchestrator.scheduler.workers.values()
    producers = [worker for worker in workers if worker.pool.name == producer.name]
    consumers = [worker for worker in workers if worker.pool.name == consumer.name]
    chosen = engine.orchestrator.trials.chosen
    connectors = sorted({chosen[worker.id] for worker in producers if worker.id in chosen})
    return EdgeStatus(
        producer=producer.name,
        to=consumer.name,
        connector=",".join(connectors) or producer.settings.output_connectors[-1],
        credits=consumer.credits
        * max(len(engine.orchestrator.fleet.slots_of(consumer.name)), sum(map(_is_live, consumers))),
        credits_in_use=sum(len(worker.tasks) for worker in consumers),
        bytes_in_use=sum(
            ref.manifest.nbytes for worker in producers for output in worker.outputs for ref in output.refs
        ),
    )
