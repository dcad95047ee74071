"""Defines what `Pipeline.generate` returns and `Pipeline.stream` yields."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace

from stagepipe.errors import RequestError
from stagepipe.protocol.jobs import Action, JobRecord
from stagepipe.protocol.request import Modality, ResolvedRequest

_EXTENSIONS = {"jpg": "jpeg"}


def format_of(path: Path) -> str:
    extension = path.suffix.lower().removeprefix(".")
    return _EXTENSIONS.get(extension, extension)


class Output(Struct, frozen=True, kw_only=True):
    """Holds encoded media of any kind: a result, a preview, or a chunk of a stream. What does not apply is None."""

    modality: Modality
    format: str
    data: bytes
    width: int | None = None
    height: int | None = None
    num_frames: int | None = None
    fps: int | None = None
    sample_rate: int | None = None
    channels: int | None = None
    chunk_index: int | None = None

    def save(self, path: str | os.PathLike[str]) -> Path:
        target = Path(path)
        if format_of(target) not in ("", self.format):
            message = f"this result is {self.format}, so it cannot be saved as {target.name}; set output_format"
            raise RequestError(message, param="output_format")
        target.write_bytes(self.data)
        return target

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.modality} as {self.format}, {len(self.data)} bytes>"


class Result(Output, frozen=True, kw_only=True):
    """Holds a job's first output. With `n` above 1, `outputs` has them all."""

    job_id: str
    seed: int
    request: ResolvedRequest
    warnings: tuple[str, ...]
    stage_durations: dict[str, float]
    peak_memory_mb: float
    trajectory: bytes | None = None
    """A safetensors file."""
    action: Action | None = None
    revised_prompt: str | None = None
    _others: tuple["Result", ...] = ()

    @property
    def outputs(self) -> tuple["Result", ...]:
        return (self, *self._others)


def result_of(record: JobRecord, read: Callable[[str], bytes]) -> Result:
    request = record.request
    first, *others = (
        Result(
            modality=request.modality,
            format=request.output_format,
            data=read(record.file_name("output", index)),
            width=file.width or None,
            height=file.height or None,
            num_frames=file.num_frames or None,
            sample_rate=file.sample_rate,
            channels=file.channels,
            action=file.action,
            revised_prompt=file.revised_prompt,
            fps=file.fps if request.modality == "video" else None,
            job_id=record.id,
            seed=request.seed + index,
            request=request,
            warnings=tuple(record.warnings),
            stage_durations=record.usage.stage_durations,
            peak_memory_mb=record.usage.peak_memory_mb,
            trajectory=read(record.file_name("trajectory", index)) if file.trajectory_bytes else None,
        )
        for index, file in enumerate(record.files)
    )
    return replace(first, _others=tuple(others))


class QueuedEvent(Struct, frozen=True):
    """Says that the job has been accepted."""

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


class PreviewEvent(Struct, frozen=True):
    """Carries a small PNG of what the result looks like so far."""

    type: ClassVar[str] = "preview"
    job_id: str
    progress: int
    output: Output


class TextEvent(Struct, frozen=True):
    """Carries more of the revised prompt. `text` is all of it so far."""

    type: ClassVar[str] = "text"
    job_id: str
    delta: str
    text: str


class ChunkEvent(Struct, frozen=True):
    """Carries the next piece of the clip.

    Joined in order, from `output.chunk_index` 0, the pieces are a playable MP4.
    """

    type: ClassVar[str] = "chunk"
    job_id: str
    output: Output


class ResetEvent(Struct, frozen=True):
    """Throw away the chunks so far: they start again from 0."""

    type: ClassVar[str] = "reset"
    job_id: str


class CompletedEvent(Struct, frozen=True):
    """Carries the result, and ends the stream."""

    type: ClassVar[str] = "completed"
    job_id: str
    result: Result


LiveEvent = ProgressEvent | PreviewEvent | TextEvent | ChunkEvent | ResetEvent
Event = QueuedEvent | LiveEvent | CompletedEvent
