"""Defines a replica's life as a state machine with no I/O. Local, Ray and outside workers all follow it."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from stagepipe.config.plan import PoolPlan
from stagepipe.protocol.from_worker import Fatal, Join, StartupPhase
from stagepipe.protocol.rules import PoolFacts

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.5, 30.0
_CRASH_LOOP_FAILURES = 3
_STABLE_AFTER_S = 60.0


class ReplicaState(StrEnum):
    """Says how far a replica has come. The values are the words that logs and errors use."""

    IMPORTING = "importing"
    """It has been launched or has joined, and has not described its pool yet."""
    DESCRIBED = "waiting"
    """It waits until every pool has been described."""
    APPROVED = "approved"
    """It has been told to load."""
    DOWNLOADING = "downloading"
    LOADING = "loading"
    WARMING_UP = "warming up"
    READY = "ready"
    DRAINING = "draining"
    """It gets no new work, and hands back what it holds."""
    STOPPING = "stopping"
    """It has been killed, but may still be running. Nothing that it says counts."""
    EXITED = "exited"


class ReplicaEvent(Enum):
    """Names what can happen to a replica."""

    DESCRIBE = auto()
    APPROVE = auto()
    DOWNLOAD = auto()
    LOAD = auto()
    WARM_UP = auto()
    BECOME_READY = auto()
    DRAIN = auto()
    KILL = auto()
    EXIT = auto()


_S, _E = ReplicaState, ReplicaEvent
_ENDINGS = {_E.DRAIN: _S.STOPPING, _E.KILL: _S.STOPPING, _E.EXIT: _S.EXITED}

TRANSITIONS: dict[ReplicaState, dict[ReplicaEvent, ReplicaState]] = {
    _S.IMPORTING: _ENDINGS | {_E.DESCRIBE: _S.DESCRIBED},
    _S.DESCRIBED: _ENDINGS | {_E.APPROVE: _S.APPROVED},
    # An outside worker that joins again has its weights already, and so goes straight to the warm-up.
    _S.APPROVED: _ENDINGS | {_E.DOWNLOAD: _S.DOWNLOADING, _E.WARM_UP: _S.WARMING_UP},
    _S.DOWNLOADING: _ENDINGS | {_E.LOAD: _S.LOADING},
    _S.LOADING: _ENDINGS | {_E.WARM_UP: _S.WARMING_UP},
    _S.WARMING_UP: _ENDINGS | {_E.BECOME_READY: _S.READY},
    _S.READY: _ENDINGS | {_E.DRAIN: _S.DRAINING},
    _S.DRAINING: _ENDINGS | {_E.DRAIN: _S.DRAINING},
    _S.STOPPING: _ENDINGS,
    _S.EXITED: {},
}

PHASE_EVENTS: dict[StartupPhase, ReplicaEvent] = {
    "downloading": _E.DOWNLOAD,
    "loading": _E.LOAD,
    "warming up": _E.WARM_UP,
}
"""Maps each start-up phase that a worker reports to its event."""

_COUNTED_AS_LOADING = (_S.IMPORTING, _S.LOADING, _S.WARMING_UP)


@dataclass(eq=False)
class Replica:
    """Records one worker process of a pool, from its launch or its joining until its exit."""

    id: str
    pool: PoolPlan
    device: str
    """The device that this host gave it. For a remote worker that is "cpu", which takes no card here."""
    entered_at: float
    is_remote: bool = False
    """It comes in through the control port."""
    is_unmanaged: bool = False
    """Someone else started it, and will replace it."""
    state: ReplicaState = _S.IMPORTING
    previous_state: ReplicaState = _S.IMPORTING
    join: Join | None = None
    facts: PoolFacts | None = None
    load_s: float = 0.0
    """The time that its start took, less downloading and waiting for other pools."""
    ready_at: float | None = None
    is_retiring: bool = False
    """It was drained, so its exit is no failure unless it still held work."""
    fatal: Fatal | None = None
    rejoin_after_s: float | None = None
    """It is set if the worker was dropped through what may be no fault of its own."""

    def can(self, event: ReplicaEvent) -> bool:
        return event in TRANSITIONS[self.state]

    def apply(self, event: ReplicaEvent, now: float) -> None:
        """This is the only place that changes `state`. It raises KeyError for an event that the state rules out."""
        state = TRANSITIONS[self.state][event]
        self.is_retiring |= event is _E.DRAIN
        if state is self.state:
            return
        if self.state in _COUNTED_AS_LOADING:
            self.load_s += now - self.entered_at
        if state is _S.READY:
            self.ready_at = now
        self.previous_state, self.state, self.entered_at = self.state, state, now

    @property
    def is_ready(self) -> bool:
        return self.state is _S.READY

    @property
    def awaits_join(self) -> bool:
        """It has been launched, and its Join has not come yet."""
        return self.join is None and self.state is _S.IMPORTING

    @property
    def compute_device(self) -> str:
        """The device that it computes on, as its own host numbers them."""
        return self.join.device if self.join else self.device

    @property
    def cards(self) -> list[str]:
        return self.pool.span(self.device)

    @property
    def tags(self) -> dict[str, str]:
        return {"stage": self.pool.name, "worker": self.id}


@dataclass(eq=False)
class ReplicaSlot:
    """Stands for one replica that a pool should have, and remembers how those that filled it have failed."""

    pool: PoolPlan
    device: str | None
    """Its usual one. With none, or while that is cordoned, it takes the least used card."""
    replica: Replica | None = None
    failures: int = 0
    """Counts the deaths since a replica last finished a task or stayed up for a minute."""
    idle_failures: int = 0
    """Counts those that no job can be blamed for."""
    last_error: str | None = None

    @property
    def is_ready(self) -> bool:
        return self.replica is not None and self.replica.is_ready

    @property
    def in_crash_loop(self) -> bool:
        return self.idle_failures >= _CRASH_LOOP_FAILURES and not self.is_ready

    def vacate(self, now: float) -> None:
        replica, self.replica = self.replica, None
        if replica and replica.ready_at is not None and now - replica.ready_at > _STABLE_AFTER_S:
            self.reset_backoff()

    def record_failure(self, error: str, had_work: bool) -> float:
        """Returns how long to wait before the next launch."""
        wait_s = min(_FIRST_BACKOFF_S * 2.0 ** min(self.failures - 1, 10), _LONGEST_BACKOFF_S) if self.failures else 0
        self.failures += 1
        self.idle_failures += not had_work
        self.last_error = error
        return wait_s

    def reset_backoff(self) -> None:
        self.failures = self.idle_failures = 0
