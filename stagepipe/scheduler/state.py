"""Defines what the scheduler keeps track of."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

from stagepipe.protocol.caching import CacheUse
from stagepipe.protocol.jobs import JOB_TRANSITIONS, CrashHistory, JobState, Usage
from stagepipe.protocol.manifest import PayloadRef
from stagepipe.protocol.policies import Order, Routing
from stagepipe.protocol.tenants import Tenant
from stagepipe.protocol.to_worker import StopMode
from stagepipe.scheduler.costs import CostModel, Shape
from stagepipe.scheduler.events import Submit
from stagepipe.scheduler.heap import KeyedHeap

PriorityKey = tuple[float, ...]
"""The lower goes first."""

_BUSY_MEMORY_S = 10.0


@dataclass(frozen=True)
class PoolSpec:
    """Holds the settings of one pool."""

    name: str
    credits: int
    """Jobs that one worker may hold, the running one included."""
    max_waiting_outputs: int
    """Outputs of one worker that may be reserved or written before a consumer takes them."""
    routing: Routing = "least_loaded"
    max_batch: int = 1
    devices: int = 1
    """Those that one worker computes on."""


@dataclass(frozen=True)
class Policy:
    """Holds the settings that apply to all pools."""

    heartbeat_limit_s: float
    max_queue_s: float
    max_run_s: float | None
    max_crashes: int
    order: Order = "shortest_first"
    ageing: float = 0.25
    max_preempted: int = 16
    cache_bytes: int = 0
    stream_window: int = 2
    """Chunks of one stream that may lie unread."""


class WorkerState(StrEnum):
    """Says whether the scheduler still trusts a worker."""

    READY = "ready"
    FENCED = "fenced"
    """No longer trusted, but it may still be touching its slots."""
    EXITED = "exited"


WORKER_TRANSITIONS: dict[WorkerState, set[WorkerState]] = {
    WorkerState.READY: {WorkerState.FENCED},
    WorkerState.FENCED: {WorkerState.EXITED},
    WorkerState.EXITED: set(),
}


@dataclass
class BusyMeter:
    """Measures how much of the time a pool's workers have a job running. Events update it, never a timer."""

    workers: int = 0
    """Those with a job running."""
    _out_of: int = 0
    _since: float = 0.0
    _seconds: float = 0.0
    _share: float = 0.0

    def seconds(self, now: float) -> float:
        return self._seconds + self.workers * (now - self._since)

    def share(self, now: float) -> float:
        """From 0 to 1, with the last ten seconds weighing most."""
        level = self.workers / max(self._out_of, self.workers, 1)
        return level + (self._share - level) * math.exp(min(self._since - now, 0) / _BUSY_MEMORY_S)

    def update(self, change: int, out_of: int, now: float) -> None:
        self._seconds, self._share, self._since = self.seconds(now), self.share(now), now
        self.workers += change
        self._out_of = out_of


@dataclass(eq=False)
class PoolState:
    """Holds one pool's queue, workers and load."""

    index: int
    spec: PoolSpec
    queue: KeyedHeap[ScheduledJob, PriorityKey] = field(default_factory=KeyedHeap)
    workers: dict[Worker, None] = field(default_factory=dict)
    """Those that take new work. Here and below, a dict is a set that keeps its order."""
    dirty_workers: dict[Worker, None] = field(default_factory=dict)
    needs_dispatch: bool = False
    """Its queue or a worker has changed since it last gave out work."""
    preempted: set[ScheduledJob] = field(default_factory=set)
    parked: dict[ScheduledJob, None] = field(default_factory=dict)
    """The jobs that cannot move because of this pool."""
    is_optional: bool = False
    """Some job has had no use for it."""
    follows_stream: bool = False
    costs: CostModel = field(default_factory=CostModel)
    jobs_ahead: int = 0
    backlog_s: float = 0.0
    """The jobs that are in it or upstream of it, and the predicted time that it will spend on them."""
    arrived_jobs: int = 0
    arrived_s: float = 0.0
    """The same, for all jobs ever submitted."""
    cache_hits: int = 0
    """Jobs that have skipped it."""
    busy: BusyMeter = field(default_factory=BusyMeter)
    unwritten: dict[ScheduledJob, None] = field(default_factory=dict)
    """The jobs whose last try here could not write to the disk."""
    storage_failures: int = 0
    backing_off: bool = False

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def parks_its_jobs(self) -> bool:
        """It has no worker, and jobs on their way to it would block a stream's producer, or the jobs that skip it."""
        return not self.workers and (self.is_optional or self.follows_stream)


@dataclass(eq=False)
class Worker:
    """Records the tasks and outputs that one worker holds."""

    id: str
    pool: PoolState
    streams: bool
    can_checkpoint: bool
    state: WorkerState = WorkerState.READY
    tasks: dict[int, Task] = field(default_factory=dict)
    """By attempt, in the order in which the worker runs them. Each holds one credit."""
    outputs: dict[OutputBuffer, None] = field(default_factory=dict)
    waiting_outputs: dict[OutputBuffer, None] = field(default_factory=dict)
    """Those that no consumer's credit pays for."""
    free_slots: list[int] = field(default_factory=list)
    slot_count: int = 0
    peak_handed_off: int = 0
    """The most of its outputs that consumers have held at once. That many may return on a drain or a preemption."""
    costs: CostModel = field(default_factory=CostModel)
    """Of its own steps alone. It is kept only under routing by cost."""
    is_busy: bool = False
    progress_at: float = 0.0
    last_attempt: int = 0
    steps_run: int = 0

    @property
    def is_needed(self) -> bool:
        return bool(self.tasks) or any(output.needs_producer for output in self.outputs)

    def mark_changed(self) -> None:
        """Call it when anything has changed that decides which jobs the worker can take."""
        self.pool.dirty_workers[self] = None
        self.pool.needs_dispatch = True

    def move_to(self, state: WorkerState) -> None:
        assert state in WORKER_TRANSITIONS[self.state], f"{self.id}: {self.state} -> {state}"
        self.state = state


@dataclass(eq=False)
class OutputBuffer:
    """Reserves slots in a producer's output space. They are free again when the last holder lets go."""

    producer: Worker
    job: ScheduledJob
    slots: tuple[int, ...]
    holders: set[ScheduledJob | Task]
    refs: list[PayloadRef] = field(default_factory=list)
    """Those not yet consumed."""
    produced: int = 0
    complete: bool = False
    warnings: tuple[str, ...] = ()
    writer: Task | None = None
    reader: Task | None = None

    @property
    def consumed(self) -> int:
        return self.produced - len(self.refs)

    @property
    def needs_producer(self) -> bool:
        """It would die with its producer, and is neither copied out, nor saved, nor cheap to make again."""
        if all(ref.outlives_producer for ref in self.refs):
            return False
        job, pool = self.job, self.producer.pool
        is_saved = any(index > pool.index for index in job.checkpointed_pools)
        is_copied = self.reader is not None and self.reader.has_stepped
        return self in job.streams or not (
            is_saved or is_copied or (pool.index == 0 and not self.producer.can_checkpoint)
        )

    @property
    def lost(self) -> bool:
        gone = self.producer.state is not WorkerState.READY
        return gone and not all(ref.outlives_producer for ref in self.refs)


@dataclass(eq=False)
class Task:
    """Records one attempt at one pool's part of a job."""

    attempt: int
    job: ScheduledJob
    worker: Worker
    heard_at: float
    input: OutputBuffer | None = None
    output: OutputBuffer | None = None
    started: bool = False
    started_at: float = 0.0
    reported_s: float | None = None
    """How long it ran by its worker's own clock, once the worker has said."""
    has_stepped: bool = False
    reclaim_mode: StopMode | None = None
    """It has been asked for back, to make way or to go to an idle worker."""
    is_pinned: bool = False
    """The routing policy wants it here, even while another worker is idle."""
    fixed_cost_s: float = 0.0
    """The seconds spent so far in steps that are not denoising steps."""
    may_resume: bool = False
    had_checkpoint: bool = False
    """A checkpoint existed when it was assigned. Only then does `input_lost` discard that checkpoint."""
    to_cache: list[str] = field(default_factory=list)
    """Keys that have room set aside until the task is over."""
    expected_in_cache: list[str] = field(default_factory=list)

    @property
    def current(self) -> bool:
        """False once the job has ended or moved on without it. It still holds its credit until the worker lets go."""
        return self in self.job.tasks

    @property
    def is_staying(self) -> bool:
        """It is current, and is being neither recalled nor preempted."""
        return self.reclaim_mode is None and self.current

    @property
    def can_move(self) -> bool:
        return self.is_staying and self.is_prefetch and not self.is_pinned

    @property
    def is_prefetch(self) -> bool:
        """It waits behind another of its worker's tasks."""
        return not self.started and self.attempt != next(iter(self.worker.tasks))

    @property
    def blocked(self) -> bool:
        """It waits for the other end of a stream."""
        starved = self.input is not None and not self.input.refs and not self.input.complete
        full = self.output is not None and len(self.output.refs) >= len(self.output.slots)
        return self.current and self.started and (starved or full)


@dataclass(eq=False)
class TenantState:
    """Holds one tenant's jobs, and how much of the devices it has had."""

    terms: Tenant
    clock: float = 0.0
    """Device seconds over its weight."""
    parts: dict[str, dict[ScheduledJob, None]] = field(default_factory=dict)
    """All its jobs, by group."""
    running: set[str] = field(default_factory=set)
    """The groups that count against `max_running_jobs`. The jobs of the others are held."""
    held: KeyedHeap[ScheduledJob, PriorityKey] = field(default_factory=KeyedHeap)
    waiting: dict[PoolState, KeyedHeap[ScheduledJob, PriorityKey]] = field(default_factory=dict)
    """The jobs in a pool's queue that have never had a worker."""
    next_up: list[ScheduledJob] = field(default_factory=list)
    """The best of those in each pool."""
    begun: dict[ScheduledJob, None] = field(default_factory=dict)


@dataclass(eq=False)
class ScheduledJob:
    """Records where a job is, and what it can go on from."""

    spec: Submit
    order: int
    submitted_at: float
    route: list[PoolState]
    checkpointed_pools: set[int]
    """The indices of the pools that have a checkpoint of it."""
    shape: Shape
    predicted_s: tuple[float, ...] = ()
    fraction_done: list[float] = field(default_factory=list)
    """For each pool: the predicted seconds, and the fraction of them that lies behind the job."""
    remaining_s: float = 0.0
    ageing_offset: float = 0.0
    is_urgent: bool = False
    """Its deadline is near."""
    priority_key: PriorityKey = ()
    preempt_threshold: PriorityKey = ()
    """The priority key that another job must beat to preempt this one."""
    state: JobState = JobState.WAITING
    input: OutputBuffer | None = None
    """The last whole output. It is kept until the next whole output or the file exists."""
    cached_input: tuple[CacheUse, ...] = ()
    """The entries that stand for the first pool's output. While there are any, that pool is not on the route."""
    streams: list[OutputBuffer] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    """More than one only while pools are joined by a stream."""
    open_tasks: list[Task] = field(default_factory=list)
    """Those too that have been stopped, until their workers let go of them."""
    queued_in: PoolState | None = None
    """The pool where it goes on. While it is parked, it is not in that pool's queue."""
    parked_for: PoolState | None = None
    retry_at: float = 0.0
    """It stays parked until then."""
    waiting_since: float = 0.0
    failure_counts: Counter[str] = field(default_factory=Counter)
    watched: bool = False
    crashed_in: int = -1
    """The index of the pool where a worker died with it, until it has got past that pool."""
    max_progress: tuple[int, float] = (0, 0.0)
    saved_history: CrashHistory | None = None
    ran_s: float = 0.0
    running_since: float | None = None
    usage: Usage = field(default_factory=Usage)
    tenant: TenantState | None = None
    turn: float = 0.0
    """Its place among the jobs of other tenants."""
    is_held: bool = False
    """Its tenant has as many running jobs as it may."""
    leaves_through: int = -1
    """It is being handed over, so it waits for no worker of the pools up to this index."""
    device_s: float = 0.0
    charged_s: float = 0.0
    """What its steps have taken, and what its tenant's clock has been moved by."""

    @property
    def id(self) -> str:
        return self.spec.job

    @property
    def group(self) -> str:
        return self.spec.group or self.spec.job

    @property
    def suspect(self) -> bool:
        """It runs alone, so that a second death can be blamed on it."""
        return self.crashed_in >= 0

    @property
    def was_retried(self) -> bool:
        return self.usage.attempts > 1

    def left_s(self, pool: PoolState) -> float:
        return self.predicted_s[pool.index] * (1 - self.fraction_done[pool.index])

    def pool_after(self, pool: PoolState) -> PoolState | None:
        for later in self.route:
            if later.index > pool.index:
                return later
        return None

    @property
    def next_input(self) -> OutputBuffer | None:
        return self.streams[-1] if self.streams else self.input

    def move_to(self, state: JobState) -> None:
        assert state in JOB_TRANSITIONS[self.state], f"{self.id}: {self.state} -> {state}"
        self.state = state
