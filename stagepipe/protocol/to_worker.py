"""Defines the control messages from the front process to a worker."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stagepipe.protocol.caching import CacheUse
from stagepipe.protocol.connectors import ConnectorName
from stagepipe.protocol.manifest import PayloadRef
from stagepipe.protocol.request import Limits, LoraFile, ResolvedRequest

HEARTBEATS_PER_LIMIT = 5

Numerics = Literal["fast", "reference"]
StopMode = Literal["abort", "suspend", "preempt", "recall"]
DtypeName = Literal["auto", "float32", "bfloat16", "float16"]


class Parallel(Struct, frozen=True, kw_only=True):
    """Says how a replica shares one job among several devices."""

    guidance: Annotated[int, Meta(ge=1, le=2)] = 1
    ulysses: Annotated[int, Meta(ge=1, le=64)] = 1

    @property
    def ranks(self) -> int:
        return self.guidance * self.ulysses


class PoolSettings(Struct, frozen=True, kw_only=True):
    """Holds all that one replica needs to build its stages."""

    name: str
    uses: tuple[str, ...]
    options: dict[str, Any]
    device: str
    dtype: DtypeName
    threads: int
    max_batch: int
    model: str | None
    revision: str | None
    numerics: Numerics
    limits: Limits
    import_paths: tuple[str, ...]
    previous: str | None
    next: str | None
    output_connectors: tuple[ConnectorName, ...]
    """The candidates for the edge to `next`, best first."""
    max_output_bytes: int | None
    output_slots: int
    parallel: Parallel = Parallel()
    rank: int | None = None
    """0 in a worker, and above in the processes that it starts. With none, as in an inline run, it computes alone."""
    weights: dict[str, str] = {}
    """By component: a file that takes the place of the checkpoint's weights."""
    pipeline: str | None = None
    adapters: tuple[LoraFile, ...] = ()
    """Every file that the config lists, so that each can be checked at start-up."""
    merged_adapters: tuple[LoraFile, ...] = ()
    """Those that are added to the weights at load."""
    fitted_options: dict[str, dict[str, Any]] = {}
    """By entry of `uses`: the options that `memory: auto` has set. They leave the result alone."""

    @property
    def ranks(self) -> int:
        """The processes of one replica. On GPUs they take that many cards in a row, from `device` on."""
        return self.parallel.ranks


class Network(Struct, frozen=True, kw_only=True):
    """Holds what the tcp connector needs. Every run of the front process draws a new `key`."""

    key: bytes
    bind: tuple[str, int]
    advertised_host: str = ""
    """Empty on the front process's host, which each worker knows by its own `front_host`."""
    front_host: str
    timeout_s: float


class FrontMessage(Struct, frozen=True, tag=True):
    """Tags each message with its class's name."""


class Setup(FrontMessage, frozen=True, kw_only=True):
    """Answers Join with the pool's settings and the front process's folders."""

    pool: PoolSettings
    descriptor_socket: str
    state_folder: str
    work_folder: str
    checkpoint_interval_s: float | None
    heartbeat_s: float
    commit: str | None
    """What `pool.revision` named at the launch. A branch may have moved since."""
    network: Network | None


class Load(FrontMessage, frozen=True):
    """Every pool has described itself, and the pipeline can work: fetch the weights, load them and warm up."""

    warm_up: ResolvedRequest
    fingerprint: str
    """The identity of the whole pipeline's weights and settings, which checkpoints are tied to."""
    max_input_bytes: int


class Trial(FrontMessage, frozen=True):
    """Read these test payloads and say which of them arrived intact."""

    producer: str
    refs: tuple[PayloadRef, ...]


class UseConnector(FrontMessage, frozen=True):
    """Tells a producer which connector to write to."""

    connector: ConnectorName


class Published(FrontMessage, frozen=True):
    """Passes on what the stages of all pools have published."""

    values: dict[str, Any]


class ForgetProducer(FrontMessage, frozen=True):
    """This producer is gone and none of its slots is in use: unmap them."""

    producer: str


class ReleaseMemory(FrontMessage, frozen=True):
    """A worker that may be on the same card needs memory: give back the blocks that are only cached."""

    asker: str


class NeighboursReleased(FrontMessage, frozen=True):
    """Answers OutOfMemory."""


class Assign(FrontMessage, frozen=True, kw_only=True):
    """Gives the worker a task, which is one attempt at its pool's part of a job."""

    attempt: int
    job: str
    request: ResolvedRequest
    inputs: tuple[PayloadRef, ...]
    slots: tuple[int, ...]
    """Reserved for the output. Chunk `i` goes to `slots[i % len(slots)]`."""
    is_first: bool
    next: str | None
    """The pool that the output goes to. With none, this worker writes the file."""
    step_limit_s: float
    cache: tuple[CacheUse, ...] = ()
    cached_inputs: tuple[CacheUse, ...] = ()
    """The job has skipped the first pool, whose output these entries make up."""
    input_files: dict[str, str] = {}
    """The file name of each of the request's inputs."""
    emit_fragments: bool = False
    """Someone may listen, so report the clip's fragments."""
    watched: bool = False
    warnings: tuple[str, ...] = ()
    resume: bool = False
    """A checkpoint may exist."""
    low_memory: bool = False
    warm_up: bool = False


class InputChunk(FrontMessage, frozen=True):
    """The next chunk of a streamed input is ready."""

    attempt: int
    ref: PayloadRef
    warnings: tuple[str, ...] = ()


class ChunkAck(FrontMessage, frozen=True):
    """The consumer has let go of this many chunks in all."""

    attempt: int
    consumed: int


class SetWatched(FrontMessage, frozen=True):
    """Says whether anyone is listening for previews."""

    attempt: int
    watched: bool


class Stop(FrontMessage, frozen=True):
    """Asks for a task back.

    Work that has not begun is always given back. For work that has:

    `abort` drops it, and `suspend` saves what it can first. `preempt` waits for a step at which nothing is lost, which
    may be the end. `recall` does nothing.
    """

    attempt: int
    mode: StopMode


class Pong(FrontMessage, frozen=True):
    """Answers Ping."""


class Dismissed(FrontMessage, frozen=True):
    """The worker, which is on another host, is no longer a member. This keeps its form in every protocol version."""

    reason: str
    then: Literal["rejoin", "exit", "fail"]
    after_s: float = 0.0


TaskCommand = Assign | InputChunk | ChunkAck | SetWatched | Stop
MemoryCommand = ReleaseMemory | NeighboursReleased
ToWorker = (
    Setup | Load | Trial | UseConnector | Published | ForgetProducer | TaskCommand | MemoryCommand | Pong | Dismissed
)
