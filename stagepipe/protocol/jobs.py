"""A job's states, and its record. Records are stored, so a new field needs a default."""

from enum import StrEnum

from msgspec import Struct, field

from stagepipe.protocol.request import ResolvedRequest


class JobState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    FAILED = "failed"

    @property
    def ended(self) -> bool:
        return not JOB_TRANSITIONS[self]


JOB_TRANSITIONS: dict[JobState, set[JobState]] = {
    JobState.WAITING: {JobState.RUNNING, JobState.CANCELLED, JobState.FAILED},
    JobState.RUNNING: {JobState.COMPLETED, JobState.CANCELLED, JobState.FAILED},
    JobState.COMPLETED: set(),
    JobState.CANCELLED: set(),
    JobState.FAILED: set(),
}


class Failure(Struct, frozen=True):
    code: str
    message: str
    stage: str | None = None


CANCELLED = Failure("cancelled", "the job was cancelled")


def state_after(failure: Failure) -> JobState:
    return JobState.CANCELLED if failure.code == CANCELLED.code else JobState.FAILED


class FileFacts(Struct, frozen=True, kw_only=True, tag="file"):
    """What was really written."""

    width: int
    height: int
    num_frames: int
    fps: int
    nbytes: int


class Usage(Struct, kw_only=True):
    stage_durations: dict[str, float] = {}
    peak_memory_mb: float = 0.0
    queue_wait_s: float = 0.0
    inference_time_s: float = 0.0
    attempts: int = 1


class JobRecord(Struct, kw_only=True):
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
    file: FileFacts | None = None
    usage: Usage = field(default_factory=Usage)
