"""Defines a job's states, and its record. Records are stored, so a new field needs a default."""

from enum import StrEnum
from typing import Any

from msgspec import Struct, field

from stagepipe.protocol.files import FILE_KINDS, FileKind
from stagepipe.protocol.inputs import INPUT_NAMES
from stagepipe.protocol.request import FORMATS, MOST_OUTPUTS, ResolvedRequest
from stagepipe.protocol.tenants import DEFAULT_TENANT, UsageTotals

ID_SUFFIX = "_([0-9a-f]{14})[0-9a-f]{24}"
"""After the modality come microseconds since 1970, so that ids sort by age, and then random digits."""


FIRST_LEASE = 1
"""A job in a shared store is submitted under this lease. One in SQLite has none, which is 0."""


class JobState(StrEnum):
    """Says how far a job has come."""

    WAITING = "waiting"
    RUNNING = "running"
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    FAILED = "failed"

    @property
    def ended(self) -> bool:
        return self is not JobState.WAITING and self is not JobState.RUNNING


JOB_TRANSITIONS: dict[JobState, set[JobState]] = {
    JobState.WAITING: {JobState.RUNNING, JobState.CANCELLED, JobState.FAILED},
    JobState.RUNNING: {JobState.COMPLETED, JobState.CANCELLED, JobState.FAILED},
    JobState.COMPLETED: set(),
    JobState.CANCELLED: set(),
    JobState.FAILED: set(),
}


class Failure(Struct, frozen=True, omit_defaults=True):
    """Says why a job or an attempt failed, and in which pool."""

    code: str
    message: str
    stage: str | None = None
    param: str | None = None
    is_refusal: bool = False
    """A stage turned the job down, with a code of its own. Nothing went wrong."""


CANCELLED = Failure("cancelled", "the job was cancelled")
DAMAGED = Failure("record_damaged", "the job's record in the job store is damaged, so the job is lost")


def state_after(failure: Failure) -> JobState:
    return JobState.CANCELLED if failure.code == CANCELLED.code and not failure.is_refusal else JobState.FAILED


class CrashHistory(Struct, frozen=True):
    """Counts the deaths that a job may have caused since it last got further than ever before. It is stored."""

    version: int = 1
    worker_deaths: int = 0
    server_deaths: int = 0
    """While the job runs, this is stored one too high, since a server that is killed cannot count any more."""
    was_on_worker: bool = False
    """A worker holds it, or did when the server last died, and may have begun it before the server heard."""
    max_progress: tuple[int, float] = (0, 0.0)
    """A pool's index, and the fraction of its work."""


class Action(Struct, frozen=True):
    """Holds a tensor as plain data: `data` is nested lists."""

    data: list[Any]
    shape: tuple[int, ...]
    dtype: str


class TokenCounts(Struct, frozen=True):
    """Counts what the rewriter read and wrote."""

    prompt: int = 0
    cached: int = 0
    written: int = 0
    is_cut: bool = False


class FileInfo(Struct, frozen=True, kw_only=True, tag="file"):
    """Describes what was really written. What the file does not have is 0 or None."""

    width: int = 0
    height: int = 0
    num_frames: int = 0
    fps: int = 0
    nbytes: int
    trajectory_bytes: int = 0
    sample_rate: int | None = None
    channels: int | None = None
    action: Action | None = None
    revised_prompt: str | None = None
    tokens: TokenCounts | None = None
    """Of an output that is text."""


class Stream(Struct):
    """Describes the first output as fragmented MP4. `token` changes whenever the fragments start again."""

    token: str
    ends: list[int]


class Usage(Struct, kw_only=True):
    """Adds up the time and memory that a job has taken."""

    stage_durations: dict[str, float] = {}
    peak_memory_mb: float = 0.0
    queue_wait_s: float = 0.0
    inference_time_s: float = 0.0
    attempts: int = 1
    """One more than the job's retries. It does not count the job's tasks."""
    device_seconds: float = 0.0
    """Of every step that was finished, times the devices that shared it."""


class JobOrigin(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Says who sent a job, and what they want kept with it. None of it affects the result."""

    tenant: str = DEFAULT_TENANT
    request_id: str | None = None
    traceparent: str | None = None
    user: str | None = None
    metadata: dict[str, Any] | None = None
    webhook_url: str | None = None


class SavedProgress(Struct):
    """Holds what another server needs to show an unfinished job, and to go on with it."""

    files: dict[str, str] = {}
    """The stored name of each checkpoint and recorded step, by its path in a state folder."""
    histories: dict[str, CrashHistory] = {}
    step: tuple[str, int, int] | None = None
    """The latest one's pool, its number, and how many there are."""


class JobRecord(Struct, kw_only=True):
    """Holds all that is stored about a job."""

    id: str
    model: str
    weights: str
    """Identifies the weights that the job was accepted for."""
    request: ResolvedRequest
    created_at: float
    state: JobState = JobState.WAITING
    progress: int = 0
    warnings: list[str] = []
    ended_at: float | None = None
    failure: Failure | None = None
    files: tuple[FileInfo, ...] = ()
    """One for each output, once the job is completed."""
    stream: Stream | None = None
    """Kept only if someone listened."""
    inputs: dict[str, int] = {}
    """The size of each input file that came with the request, by one of `INPUT_NAMES`."""
    remixed_from: str | None = None
    usage: Usage = field(default_factory=Usage)
    revised_prompt: str | None = None
    """The first output's, from when it is known."""
    origin: JobOrigin = JobOrigin()
    lease: int = 0
    """The number of the lease under which it runs, or ended."""
    saved: SavedProgress | None = None

    @property
    def totals(self) -> UsageTotals:
        return UsageTotals(1, sum(file.num_frames for file in self.files), round(self.usage.device_seconds, 6))

    @property
    def outcome(self) -> str:
        return "refused" if self.failure and self.failure.is_refusal else self.state.value

    @property
    def log_tags(self) -> dict[str, str | None]:
        return {"job": self.id, "tenant": self.origin.tenant, "request_id": self.origin.request_id}

    def part(self, index: int) -> str:
        """Each output is a job of its own to the scheduler, under this id."""
        return f"{self.id}_{index}" if index else self.id

    @property
    def parts(self) -> list[str]:
        return [self.part(index) for index in range(self.request.n)]

    def input_name(self, name: str) -> str:
        return f"{self.id}.{name}"

    def file_name(self, kind: FileKind, index: int = 0) -> str:
        return f"{self.part(index)}.{self.request.output_format if kind == 'output' else kind}"

    def stored_name(self, name: str) -> str:
        """In a shared store each lease has a folder, so a server that has lost the job overwrites no other's result."""
        if not self.lease:
            return name
        return f"{self.id}/{name}" if name in map(self.input_name, self.inputs) else self.results_folder + name

    @property
    def results_folder(self) -> str:
        return f"{self.id}/{self.lease}/"

    @property
    def progress_folder(self) -> str:
        return f"{self.id}/progress/"

    def file_names(self) -> list[str]:
        """The names to delete with a job in SQLite. A damaged record no longer knows its own, so all are tried."""
        if self.failure != DAMAGED:
            return list(self.stored_files())
        endings = [*FORMATS[self.request.modality], *FILE_KINDS]
        results = [f"{self.part(index)}.{ending}" for index in range(MOST_OUTPUTS) for ending in endings]
        return [*results, *map(self.input_name, INPUT_NAMES)]

    def stored_files(self) -> dict[str, int]:
        """The sizes of the files that are kept with an ended job, by name."""
        sizes = {self.input_name(name): size for name, size in self.inputs.items()}
        sizes[self.file_name("stream")] = self.stream.ends[-1] if self.stream else 0
        for index, file in enumerate(self.files):
            sizes[self.file_name("output", index)] = file.nbytes
            sizes[self.file_name("trajectory", index)] = file.trajectory_bytes
        return {name: size for name, size in sizes.items() if size}
