"""Builds the deployment card, which tells a router what a pipeline makes, how large it is and what a job costs."""

from msgspec import Struct

from stagepipe.engine.telemetry.profile import profile_of
from stagepipe.engine.telemetry.snapshot import Snapshot
from stagepipe.engine.telemetry.status import HealthState, health_of
from stagepipe.planner.profile import DefaultJob, Profile, StageProfile
from stagepipe.planner.workload import JobShape
from stagepipe.protocol.request import Limits
from stagepipe.scheduler.costs import Shape


class PoolCard(Struct, kw_only=True):
    """Describes one pool."""

    name: str
    uses: tuple[str, ...]
    replicas: int
    ready: int
    devices: list[str]
    credits: int
    """For each replica."""


class Capacity(Struct, kw_only=True):
    """Says how much work a model can take, and how much it has."""

    jobs_per_s: float | None
    """Of default jobs, through the slowest pool's ready replicas. Null until every pool has been measured."""
    work_ahead_s: float
    queued: int
    running: int
    limits: Limits


class Costs(Struct):
    """Gives each stage's measured times, as a profile does."""

    defaults: DefaultJob
    stages: list[StageProfile]


class ModelCard(Struct, kw_only=True):
    """Describes one served model."""

    name: str
    aliases: list[str]
    tasks: tuple[str, ...]
    loras: list[str]
    health: HealthState
    pools: list[PoolCard]
    capacity: Capacity
    cost_model: Costs | None
    """Null while the pipeline takes no jobs."""


class Card(Struct):
    """Describes every model of a server."""

    models: list[ModelCard]
    version: int = 1


def card_of(snapshot: Snapshot) -> ModelCard:
    plan, served = snapshot.plan, snapshot.model
    pools = [
        PoolCard(
            name=pool.plan.name,
            uses=pool.plan.settings.uses,
            replicas=pool.replicas,
            ready=pool.ready,
            devices=[worker.device for worker in pool.workers],
            credits=pool.plan.credits,
        )
        for pool in snapshot.pools
    ]
    profile = profile_of(snapshot, served) if served and snapshot.takes_jobs else None
    ahead_s = max(pool.backlog_s / max(pool.ready, 1) for pool in snapshot.pools)
    return ModelCard(
        name=plan.served_name,
        aliases=plan.config.aliases,
        tasks=served.admission.rules.tasks if served else (),
        loras=plan.loras.names,
        health=health_of(snapshot).status,
        pools=pools,
        capacity=Capacity(
            jobs_per_s=_jobs_per_s(profile, pools) if profile else None,
            work_ahead_s=round(ahead_s, 3),
            queued=snapshot.queued_jobs,
            running=snapshot.running_jobs,
            limits=plan.config.limits,
        ),
        cost_model=Costs(profile.defaults, profile.stages) if profile else None,
    )


def _jobs_per_s(profile: Profile, pools: list[PoolCard]) -> float | None:
    if not all(stage.times for stage in profile.stages):
        return None
    shape = Shape.of(profile.request_for(JobShape()))
    seconds = [profile.costs_of(stage).seconds(shape) for stage in profile.stages]
    return min((pool.ready / each for pool, each in zip(pools, seconds, strict=True) if each), default=None)
