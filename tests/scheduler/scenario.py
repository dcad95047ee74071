"""What a simulation is made of: a pipeline, jobs and fault rates, written by hand or drawn from a seed."""

from dataclasses import dataclass, field, replace

from stagepipe.protocol.tenants import Tenant
from stagepipe.scheduler.state import Policy

HEARTBEAT_S = 1.5
ENTRY_BYTES = 100_000
POLICY = Policy(heartbeat_limit_s=5.0, max_queue_s=1e6, max_run_s=None, max_crashes=3)


@dataclass(frozen=True)
class Stage:
    name: str
    step_s: float = 1.0
    steps: int = 1
    """For each input chunk."""
    replicas: int = 1
    credits: int = 2
    streams_from: int | None = None
    """It emits a chunk at every step from this one on. Otherwise it emits once for each input chunk."""
    gathers: bool = False
    """It emits only after its last input chunk."""
    connector: str = "shm"
    checkpoints: float = 0.0
    """The chance that a checkpoint is due after a step."""
    max_batch: int = 1
    """Only the scheduler is told. The model of a worker runs one task at a time."""
    routing: str = "least_loaded"
    is_optional: bool = False
    outside: int = 0
    """Workers that join besides its replicas. They send by TCP, come and go, and are dropped rather than killed."""

    @property
    def can_checkpoint(self):
        return self.checkpoints > 0 and self.streams_from is None

    def for_order(self, order):
        return replace(self, steps=order.steps) if order.steps and self.can_checkpoint else self

    @property
    def max_waiting_outputs(self):
        return 2 * self.credits

    def emits(self, step, is_last_input):
        if self.streams_from is not None:
            return step >= self.streams_from
        return step == self.steps - 1 and (is_last_input or not self.gathers)


@dataclass(frozen=True)
class Flaw:
    """What a job does every time that it reaches this step."""

    kind: str  # crash, kills_server, hang, stage_error, out_of_memory, or needs_low_memory
    stage: str
    step: int = 0


@dataclass(frozen=True)
class Order:
    id: str
    priority: int = 0
    deadline: float | None = None
    step_limit_s: float = 10.0
    flaw: Flaw | None = None
    steps: int | None = None
    """In the stages that can pause, in place of their own."""
    affinity_key: str | None = None
    prompt: str | None = None
    """Names the cache entry that holds the first stage's output."""
    skips: frozenset[str] = frozenset()
    group: str | None = None
    """The outputs of one request share a group, and if one of them fails the others are cancelled."""
    tenant: Tenant | None = None


@dataclass(frozen=True)
class Scenario:
    stages: tuple[Stage, ...]
    policy: Policy = POLICY
    jitter: bool = False
    """Without it, steps take exactly `step_s` and everything else has a fixed, small cost."""
    rates: dict[str, float] = field(default_factory=dict)
    calm_at: float = 0.0
    """When the rates drop to zero."""
    script: tuple[tuple, ...] = ()
    """(time, a method of World, its arguments...)"""


class _Names(frozenset):
    def __repr__(self):
        return repr(sorted(self))  # A set's own order differs from process to process.


def mix(*numbers):
    return hash(numbers)  # Unlike that of a string, the hash of integers is the same in every process.


def first_digest(job):
    return int.from_bytes(job.encode(), "little")


def undisturbed_outputs(stages, order):
    """For each stage, the digests of the chunks that it emits. Each covers every step that led to it."""
    outputs, chunks = [], [first_digest(order.id)]
    for pool, stage in enumerate(stage.for_order(order) for stage in stages):
        if stage.name in order.skips:
            outputs.append(chunks)
            continue
        inputs, chunks, digest = chunks, [], 0
        for index, chunk in enumerate(inputs):
            digest = mix(digest, chunk)
            for step in range(stage.steps):
                digest = mix(digest, pool, step)
                if stage.emits(step, index == len(inputs) - 1):
                    chunks.append(digest)
        outputs.append(chunks)
    return outputs


_RATES = {
    "lost": 0.015,
    "repeated": 0.05,
    "late": 0.05,
    "very late": 0.004,
    "slow step": 0.03,
    "out_of_memory": 0.03,
    "storage": 0.25,
    "corrupt checkpoint": 0.3,
    "lost cache entry": 0.3,
}
_INCIDENTS = {"crash_any": 4, "freeze_any": 3, "cancel_any": 3, "drain_any": 3, "restart": 1, "shut_down": 1}
_INCIDENTS |= {"scale_to_zero": 2, "crash_loop": 2, "change_state": 1, "hand_over_any": 1}
_FLAWS = ("crash", "crash", "kills_server", "hang", "stage_error", "out_of_memory", "needs_low_memory")


def draw(rng):
    """Each kind of fault is off in about half of the seeds, so that the harsh ones do not hide the others."""
    stages = _draw_stages(rng)
    busy_s = rng.uniform(2, 12)
    script = []
    flaw_rate, deadline_rate = rng.choice((0, 0.25)), rng.choice((0, 0.25))
    tenants = [_draw_tenant(rng, name) for name in "abc"[: rng.choice((0, 0, 1, 2, 3))]]
    if tenants and rng.random() < 0.3:
        script.append((rng.uniform(0, busy_s), "change_terms", _draw_tenant(rng, "a")))
    for number in range(rng.choice((2, 3, 4, 5, 6, 12))):
        at, stage = rng.choice((0.0, rng.uniform(0, busy_s))), rng.choice(stages)
        flaw = Flaw(rng.choice(_FLAWS), stage.name, rng.randrange(stage.steps))
        order = Order(
            id=f"job{number}",
            priority=rng.choice((0, 0, -1, 1)),
            deadline=at + rng.uniform(0, 10) if rng.random() < deadline_rate else None,
            step_limit_s=rng.choice((10.0, 10.0, 14.0)),
            flaw=flaw if rng.random() < flaw_rate else None,
            steps=rng.choice((None, 1, 8)),
            affinity_key=rng.choice((None, "a", "b")),
            prompt=rng.choice((None, "x", "x", "x", "y", "z")) if stages[0].streams_from is None else None,
            tenant=rng.choice(tenants or [None]),
        )
        order = replace(order, skips=_Names(s.name for s in stages if s.is_optional and rng.random() < 0.5))
        if stages[0].name in order.skips:
            order = replace(order, prompt=None)
        if rng.random() < 0.1:
            order = replace(order, group=order.id)
            script.append((at, "submit", replace(order, id=f"{order.id}_1", flaw=None)))
        script.append((at, "submit", order))
    for incident, most in _INCIDENTS.items():
        if rng.random() < (0.5 if most > 1 else 0.2):
            script += [(rng.uniform(0, busy_s), incident) for _ in range(rng.randint(1, most))]
    policy = Policy(
        heartbeat_limit_s=POLICY.heartbeat_limit_s,
        max_queue_s=rng.uniform(2, 15) if rng.random() < 0.1 else POLICY.max_queue_s,
        max_run_s=rng.uniform(1, 8) if rng.random() < 0.1 else None,
        max_crashes=rng.randint(1, 3),
        order=rng.choice(("shortest_first", "shortest_first", "fifo")),
        max_preempted=rng.choice((0, 1, 16)),
        cache_bytes=rng.choice((0, ENTRY_BYTES, 2 * ENTRY_BYTES)),
        stream_window=rng.choice((1, 2, 2, 3)),
    )
    rates = {fault: rate for fault, rate in _RATES.items() if rng.random() < 0.4}
    return Scenario(stages, policy, jitter=True, rates=rates, calm_at=2 * busy_s, script=tuple(script))


def _draw_tenant(rng, name):
    return Tenant(name=name, weight=rng.choice((0.1, 1, 1, 3)), max_running_jobs=rng.choice((None, None, 1, 2)))


def _draw_stages(rng):
    stages, stream_rate, chunks = [], rng.choice((0, 0.6)), 1
    count, optional_rate = rng.randint(1, 4), rng.choice((0, 0.5))
    needed = rng.randrange(count)
    for index in range(count):
        steps = rng.randint(1, 4 if chunks == 1 else 2 if chunks < 4 else 1)
        stage = Stage(
            name=f"pool{index}",
            step_s=rng.choice((0.05, 0.2, 0.6)),
            steps=steps,
            replicas=rng.randint(1, 3),
            credits=rng.randint(1, 3),
            streams_from=rng.choice((0, rng.randrange(steps))) if rng.random() < stream_rate else None,
            gathers=rng.random() < 0.5,
            connector=rng.choice(("shm", "shm", "cuda_ipc")),
            checkpoints=rng.choice((0, 0.3, 1)),
            routing=rng.choice(("least_loaded", "cost", "affinity")),
            is_optional=index != needed and rng.random() < optional_rate,
            outside=rng.choice((0, 0, 0, 1)),
        )
        stages.append(stage)
        chunks = max(len(undisturbed_outputs(stages, Order("any"))[-1]), chunks if stage.is_optional else 0)
    return tuple(stages)
