"""Defines what the scheduler asks its driver to do."""

from msgspec import Struct

from stagepipe.protocol.from_worker import Fragment, Preview, Text
from stagepipe.protocol.jobs import CrashHistory, Failure, FileInfo, Usage
from stagepipe.protocol.to_worker import Assign, ChunkAck, InputChunk, SetWatched, Stop


class Send(Struct, frozen=True):
    """Send this message to a worker."""

    worker: str
    message: Assign | InputChunk | ChunkAck | SetWatched | Stop


class Kill(Struct, frozen=True):
    """End a hung worker. Answer with WorkerExited once the process is really gone."""

    worker: str
    reason: str
    is_silent: bool = False
    """It is killed for missed heartbeats, so a remote worker may join again."""


class Drained(Struct, frozen=True):
    """Nothing needs this worker's process any more."""

    worker: str


class DropOutputSpace(Struct, frozen=True):
    """The worker has exited and nothing refers to its slots."""

    worker: str


class DropOutputFile(Struct, frozen=True):
    """No job needs the files that this attempt may have written."""

    attempt: int


class DropCheckpoint(Struct, frozen=True):
    """The job has ended, so its checkpoint for this pool can go."""

    job: str
    pool: str


class DropTrajectory(Struct, frozen=True):
    """A worker may have recorded a step of this job after its end."""

    job: str


class DropCacheEntry(Struct, frozen=True):
    """The entry has been evicted."""

    key: str


class SaveHistory(Struct, frozen=True):
    """Store this before any later command is carried out, and give it back with the job after a restart."""

    job: str
    history: CrashHistory


class JobStarted(Struct, frozen=True):
    """A worker has begun to compute it. One JobLeftWorker follows, at the latest just before the end."""

    job: str
    pool: str
    worker: str
    waited_s: float
    """In this pool's queue, and behind the worker's other jobs."""


class JobLeftWorker(Struct, frozen=True):
    """The job is no longer being computed in this pool."""

    job: str
    pool: str
    was_preempted: bool


class JobProgressed(Struct, frozen=True):
    """The job has taken a step."""

    job: str
    pool: str
    step: int
    steps: int
    fraction: float
    device_s: float = 0.0
    """The step's time, on all the devices that took part."""


class JobLiveOutput(Struct, frozen=True):
    """Carries live output from an attempt that is still current."""

    job: str
    output: Preview | Text | Fragment


class JobCheckpointed(Struct, frozen=True):
    """The job has a new checkpoint on disk."""

    job: str


class JobRetried(Struct, frozen=True):
    """The job has been queued again after a failure."""

    job: str
    cause: Failure


class JobCompleted(Struct, frozen=True):
    """The job's result has been written."""

    job: str
    attempt: int
    """Names the output file."""
    file: FileInfo
    warnings: tuple[str, ...]
    usage: Usage


class JobFailed(Struct, frozen=True):
    """The job has ended without a result."""

    job: str
    failure: Failure
    usage: Usage


class Stuck(Struct, frozen=True):
    """Jobs are waiting, workers are idle, and no event can change that."""

    reason: str


JobUpdate = (
    JobStarted | JobLeftWorker | JobProgressed | JobLiveOutput | JobCheckpointed | JobRetried | JobCompleted | JobFailed
)
FileCommand = SaveHistory | DropOutputFile | DropCheckpoint | DropTrajectory | DropCacheEntry
Command = Send | Kill | Drained | DropOutputSpace | FileCommand | JobUpdate | Stuck
