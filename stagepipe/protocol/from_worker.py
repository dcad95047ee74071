"""Defines the control messages from a worker to the front process."""

from typing import Any, Literal

from msgspec import Struct

from stagepipe.protocol.connectors import ConnectorName
from stagepipe.protocol.jobs import FileInfo
from stagepipe.protocol.manifest import PayloadRef
from stagepipe.protocol.rules import PoolFacts

PROTOCOL_VERSION = 3
"""Raise it when a worker of the last release could no longer serve this front process, or the other way round."""

FailureKind = Literal["stage_error", "invalid_request", "out_of_memory", "input_lost", "storage"]
StartupPhase = Literal["downloading", "loading", "warming up"]


class WorkerMessage(Struct, frozen=True, tag=True):
    """Tags each message with its class's name."""


class Join(WorkerMessage, frozen=True, kw_only=True):
    """Every worker begins with this. It keeps its form in every protocol version, so that it can be refused."""

    protocol: int
    stage: str
    host: str
    pid: int
    device: str
    replaces: str | None = None
    """The id under which this process was last a member."""


class Ping(WorkerMessage, frozen=True):
    """Asks for a Pong. Between hosts, silence cannot mean that all is well."""


class Leaving(WorkerMessage, frozen=True):
    """The worker asks to be drained."""


class Phase(WorkerMessage, frozen=True):
    """Says which phase of its start the worker has entered."""

    name: StartupPhase


class Described(WorkerMessage, frozen=True):
    """Describes the pool before any weights are fetched, so that a config that cannot work fails early."""

    facts: PoolFacts


class Loaded(WorkerMessage, frozen=True):
    """Says that the worker is warm, and can take tasks."""

    trials: tuple[PayloadRef, ...]
    """A test payload in each connector that this worker can write to."""
    published: dict[str, Any]


class TrialResult(WorkerMessage, frozen=True):
    """Answers Trial with the connectors that did not work."""

    producer: str
    failures: dict[ConnectorName, str]


class OutOfMemory(WorkerMessage, frozen=True):
    """The worker's card is full. It holds back the job's failure until its neighbours have released what they can."""


class MemoryReleased(WorkerMessage, frozen=True):
    """Answers ReleaseMemory."""

    asker: str


class Fatal(WorkerMessage, frozen=True):
    """The worker is about to exit. `key` is the part of its stage's config that is to blame, if any."""

    message: str
    key: tuple[str | int, ...] | None = None


class Heartbeat(WorkerMessage, frozen=True):
    """Lists the tasks that the worker holds. With none it is not sent, so that an idle pipeline is silent."""

    attempts: tuple[int, ...]


class Checkpointed(WorkerMessage, frozen=True):
    """Says that a checkpoint is on disk, from which `pool` can go on with the job."""

    job: str
    pool: str


class Progress(WorkerMessage, frozen=True, kw_only=True):
    """Reports a finished step. Step 0 says that the work has begun."""

    attempt: int
    step: int
    steps: int
    fraction: float
    """Of this pool's work on the job."""
    steps_run: int
    """By this worker, in all."""
    seconds: float = 0.0
    """Spent on this step, less any wait for another worker."""
    is_inference_step: bool = False
    """It is one of the request's `num_inference_steps`."""
    resumed: bool = False
    """It is the first after a checkpoint was read."""


class OutputChunk(WorkerMessage, frozen=True):
    """A chunk other than the last is ready."""

    attempt: int
    ref: PayloadRef


class Consumed(WorkerMessage, frozen=True):
    """Says how many chunks of a streamed input the task has taken."""

    attempt: int
    count: int


class Preview(WorkerMessage, frozen=True):
    """Carries a small picture of the result so far."""

    attempt: int
    png: bytes
    width: int
    height: int


class Text(WorkerMessage, frozen=True):
    """Carries the revised prompt so far. All of it each time, so that a listener may come at any point."""

    attempt: int
    text: str
    is_whole: bool = False


class Fragment(WorkerMessage, frozen=True):
    """The attempt's stream file now holds whole fragments up to this offset."""

    attempt: int
    end: int


class Finished(WorkerMessage, frozen=True, kw_only=True):
    """Ends a task with its output, which is a payload for the next pool or the result's file."""

    attempt: int
    output: PayloadRef | FileInfo
    seconds: float = 0.0
    send_s: float = 0.0
    receive_s: float = 0.0
    peak_memory_mb: float = 0.0
    warnings: tuple[str, ...] = ()
    cached: dict[str, int] = {}
    """The bytes of each cache entry that it found or saved."""


class Failed(WorkerMessage, frozen=True):
    """Ends a task with an error."""

    attempt: int
    kind: FailureKind
    message: str
    code: str | None = None
    param: str | None = None
    """Of a job that a stage has refused: the stage's own code, and the field to blame."""


class Released(WorkerMessage, frozen=True):
    """Answers Stop: the worker no longer touches this attempt's slots."""

    attempt: int
    seconds: float = 0.0


TaskReport = Progress | OutputChunk | Consumed | Preview | Text | Fragment | Finished | Failed | Released
WorkReport = TaskReport | Heartbeat | Checkpointed


class Reports(WorkerMessage, frozen=True):
    """Carries several reports in one message."""

    items: list[WorkReport]


StartupMessage = Join | Described | Phase | Loaded
OtherMessage = Ping | Leaving | TrialResult | OutOfMemory | MemoryReleased | Fatal
FromWorker = StartupMessage | WorkReport | Reports | OtherMessage
