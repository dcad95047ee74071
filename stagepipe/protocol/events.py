"""What `Pipeline.generate` returns and `Pipeline.stream` yields."""

import os
from pathlib import Path
from typing import ClassVar

from msgspec import Struct

from stagepipe.errors import RequestError
from stagepipe.protocol.jobs import JobRecord
from stagepipe.protocol.request import ResolvedRequest


class Result(Struct, frozen=True, kw_only=True):
    """A finished file, with the figures of what is in it."""

    job_id: str
    data: bytes
    format: str
    width: int
    height: int
    num_frames: int
    fps: int
    seed: int
    request: ResolvedRequest
    warnings: tuple[str, ...]
    stage_durations: dict[str, float]
    peak_memory_mb: float

    def save(self, path: str | os.PathLike[str]) -> Path:
        target = Path(path)
        if target.suffix.lower() not in ("", f".{self.format}"):
            message = f"this result is {self.format}, so it cannot be saved as {target.name}; set output_format"
            raise RequestError(message, param="output_format")
        target.write_bytes(self.data)
        return target

    def __repr__(self) -> str:
        return f"<Result {self.width}x{self.height}, {self.num_frames} frames, {self.format}, seed {self.seed}>"


def result_of(record: JobRecord, data: bytes) -> Result:
    assert record.file is not None
    return Result(
        job_id=record.id,
        data=data,
        format=record.request.output_format,
        width=record.file.width,
        height=record.file.height,
        num_frames=record.file.num_frames,
        fps=record.file.fps,
        seed=record.request.seed,
        request=record.request,
        warnings=tuple(record.warnings),
        stage_durations=record.usage.stage_durations,
        peak_memory_mb=record.usage.peak_memory_mb,
    )


class QueuedEvent(Struct, frozen=True):
    type: ClassVar[str] = "queued"
    job_id: str


class ProgressEvent(Struct, frozen=True):
    """`step` of `steps` is done in `stage`, and the whole job stands at `progress` out of 100."""

    type: ClassVar[str] = "progress"
    job_id: str
    stage: str
    step: int
    steps: int
    progress: int


class CompletedEvent(Struct, frozen=True):
    type: ClassVar[str] = "completed"
    job_id: str
    result: Result


Event = QueuedEvent | ProgressEvent | CompletedEvent
