"""Defines what can happen to the scheduler."""

from msgspec import Struct

from stagepipe.protocol.caching import CacheUse
from stagepipe.protocol.from_worker import WorkReport
from stagepipe.protocol.jobs import CrashHistory, Failure
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.protocol.tenants import Tenant


class Submit(Struct, frozen=True, kw_only=True):
    """A job has been admitted."""

    job: str
    request: ResolvedRequest
    step_limit_s: float
    deadline: float | None = None
    """On the scheduler's clock."""
    inherited_checkpoints: frozenset[str] = frozenset()
    """The pools for which an earlier run left a checkpoint."""
    skipped: frozenset[str] = frozenset()
    """Pools that have nothing to do for this job."""
    cache: dict[str, tuple[CacheUse, ...]] = {}
    """By pool."""
    may_skip_first: bool = False
    """The first pool's entries are all that it would make."""
    input_files: dict[str, str] = {}
    emit_fragments: bool = False
    warm_up: bool = False
    history: CrashHistory | None = None
    """It is None for a job that would not outlive the server."""
    tenant: Tenant | None = None
    """It is None on a server that has no tenants."""
    group: str | None = None
    """The outputs of one request share it, and count as one against `max_running_jobs`."""


class TenantChanged(Struct, frozen=True):
    """A tenant has new terms."""

    tenant: Tenant


class WatchersChanged(Struct, frozen=True):
    """Someone has begun or ceased to watch the job's previews."""

    job: str
    any: bool


class Cancel(Struct, frozen=True):
    """The job must end now, for this reason."""

    job: str
    reason: Failure


class WorkerReady(Struct, frozen=True):
    """A worker can take tasks."""

    worker: str
    pool: str
    streams: bool
    """Its output is a stream of chunks."""
    can_checkpoint: bool = False
    """It can save a job between two steps."""


class Report(Struct, frozen=True):
    """A worker has said something about its tasks."""

    worker: str
    message: WorkReport


class WorkerExited(Struct, frozen=True):
    """The process is gone, so it can no longer read or write a slot."""

    worker: str
    reason: str


class Drain(Struct, frozen=True):
    """Give the worker nothing more, and move what it holds elsewhere with no step repeated."""

    worker: str


class HandOver(Struct, frozen=True):
    """Another server is to go on with the job. Save it and park it, unless it gets past the pool `through` first."""

    job: str
    through: str


class Suspend(Struct, frozen=True):
    """Start nothing more, and have the work in hand saved."""


class Tick(Struct, frozen=True):
    """`Scheduler.next_deadline` has passed."""


Event = (
    Submit
    | TenantChanged
    | WatchersChanged
    | Cancel
    | WorkerReady
    | Report
    | WorkerExited
    | Drain
    | HandOver
    | Suspend
    | Tick
)
