"""Shows a job as clients see it. Only what is named here ever leaves the server."""

import json
from typing import Any, Literal
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from stagepipe.gateway.responses.replies import without_paths
from stagepipe.protocol.jobs import Action, FileInfo, JobRecord, JobState
from stagepipe.protocol.request import ResolvedRequest, Sampling

MEDIA_TYPES = {
    "mp4": "video/mp4",
    "npy": "application/x-npy",
    "png": "image/png",
    "jpeg": "image/jpeg",
    "webp": "image/webp",
    "wav": "audio/wav",
    "flac": "audio/flac",
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "pcm": "audio/pcm",
    "txt": "text/plain; charset=utf-8",
    "trajectory": "application/octet-stream",
}
_LONGEST_HEADER = 3000
"""Proxies commonly refuse a reply with more than 4 kB of headers."""

Status = Literal["queued", "in_progress", "completed", "failed"]
# The SDK stops polling at any other status.
STATUS: dict[JobState, Status] = {
    JobState.WAITING: "queued",
    JobState.RUNNING: "in_progress",
    JobState.COMPLETED: "completed",
    JobState.CANCELLED: "failed",
    JobState.FAILED: "failed",
}


class VideoError(Struct, omit_defaults=True):
    """Says why a job failed."""

    code: str
    message: str
    param: str | None = None


class LoraUsed(Struct):
    """Names an adapter that a job uses."""

    name: str
    scale: float
    expert: str | None


class Metrics(Struct, kw_only=True):
    """Gives a job's shape, its wait and its number of attempts."""

    width: int
    height: int
    num_inference_steps: int
    image_num: int
    queue_wait_s: float
    attempts: int


class Video(Sampling, frozen=True, kw_only=True):
    """Describes a stored video job."""

    id: str
    object: Literal["video"] = "video"
    model: str
    status: Status
    progress: int
    eta_s: float | None
    created_at: int
    completed_at: int | None
    expires_at: int | None
    seconds: str
    size: str
    prompt: str
    revised_prompt: str | None
    error: VideoError | None
    remixed_from_video_id: str | None
    seed: int
    fps: int
    num_frames: int
    num_inference_steps: int
    extra_params: dict[str, Any]
    lora: list[LoraUsed]
    n: int
    num_outputs: int
    """It is `n`, under SGLang's name."""
    output_format: str
    sample_rate: int | None
    action: Action | None
    warnings: list[str]
    inference_time_s: float | None
    stage_durations: dict[str, float]
    peak_memory_mb: float
    metrics: Metrics
    user: str | None
    metadata: dict[str, Any] | None
    request_id: str | None


class VideoList(Struct, kw_only=True):
    """Holds one page of video jobs."""

    object: Literal["list"] = "list"
    data: list[Video]
    first_id: str | None
    last_id: str | None
    has_more: bool


class VideoDeleted(Struct):
    """Confirms that a job was removed."""

    id: str
    object: Literal["video.deleted"] = "video.deleted"
    deleted: bool = True


def video_of(record: JobRecord, max_age_s: float, eta_s: float | None) -> Video:
    request, usage, ended_at = record.request, record.usage, record.ended_at
    shape, failure = _shape_of(record), record.failure
    return Video(
        id=record.id,
        model=record.model,
        status=STATUS[record.state],
        progress=record.progress,
        eta_s=eta_s,
        created_at=int(record.created_at),
        completed_at=int(ended_at) if ended_at else None,
        expires_at=int(ended_at + max_age_s) if ended_at else None,
        seconds=f"{shape.num_frames / (shape.fps or 1):g}",
        size=size_of(record),
        prompt=request.prompt,
        revised_prompt=record.revised_prompt,
        error=VideoError(failure.code, without_paths(failure.message), failure.param) if failure else None,
        seed=request.seed,
        fps=shape.fps,
        num_frames=shape.num_frames,
        num_inference_steps=request.num_inference_steps,
        **{name: getattr(request, name) for name in Sampling.__struct_fields__},
        extra_params=request.arguments,
        sample_rate=record.files[0].sample_rate if record.files else None,
        action=record.files[0].action if record.files else None,
        lora=[LoraUsed(lora.name, lora.scale, lora.expert) for lora in request.loras],
        n=request.n,
        num_outputs=request.n,
        remixed_from_video_id=record.remixed_from,
        output_format=request.output_format,
        warnings=record.warnings,
        inference_time_s=round(usage.inference_time_s, 4) if ended_at else None,
        stage_durations=stage_durations(record),
        peak_memory_mb=round(usage.peak_memory_mb, 1),
        metrics=metrics_of(record),
        user=record.origin.user,
        metadata=record.origin.metadata,
        request_id=record.origin.request_id,
    )


class Summary(Struct, kw_only=True):
    """Holds what every reply that carries a result says about it, or about its first output."""

    created: int
    model: str
    size: str | None
    sample_rate: int | None
    output_format: str
    seed: int
    revised_prompt: str | None
    action: Action | None
    warnings: list[str]
    stage_durations: dict[str, float]
    peak_memory_mb: float
    metrics: Metrics


def summary_of(record: JobRecord) -> dict[str, Any]:
    """The fields of a Summary."""
    return {
        "created": int(record.created_at),
        "model": record.model,
        "size": size_of(record) if record.files[0].width else None,
        "sample_rate": record.files[0].sample_rate,
        "output_format": record.request.output_format,
        **own_to_output(record, 0),
        "warnings": record.warnings,
        "stage_durations": stage_durations(record),
        "peak_memory_mb": round(record.usage.peak_memory_mb, 1),
        "metrics": metrics_of(record),
    }


def own_to_output(record: JobRecord, index: int) -> dict[str, Any]:
    file = record.files[index]
    return {"seed": record.request.seed + index, "revised_prompt": file.revised_prompt, "action": file.action}


def metrics_of(record: JobRecord) -> Metrics:
    shape = _shape_of(record)
    return Metrics(
        width=shape.width,
        height=shape.height,
        num_inference_steps=record.request.num_inference_steps,
        image_num=record.request.n,
        queue_wait_s=round(record.usage.queue_wait_s, 4),
        attempts=record.usage.attempts,
    )


def size_of(record: JobRecord) -> str:
    shape = _shape_of(record)
    return f"{shape.width}x{shape.height}"


def _shape_of(record: JobRecord) -> FileInfo | ResolvedRequest:
    """What was written, or until then what is expected."""
    if record.files:
        return record.files[0]
    request = record.request
    if request.source_frames:
        return replace(request, num_frames=request.source_frames + request.num_frames - 1)
    factor = 2**request.frame_interpolation_exp if request.enable_frame_interpolation else 1
    return replace(request, num_frames=(request.num_frames - 1) * factor + 1, fps=request.fps * factor)


def stage_durations(record: JobRecord) -> dict[str, float]:
    return {stage: round(seconds, 6) for stage, seconds in record.usage.stage_durations.items()}


def result_headers(record: JobRecord, index: int = 0) -> dict[str, str]:
    """Whatever a user wrote is JSON- or percent-encoded to plain ASCII."""
    headers = {
        "X-Model": quote(record.model, safe="/:@"),
        "X-Seed": str(record.request.seed + index),
        "X-Inference-Time-S": f"{record.usage.inference_time_s:.4f}",
        "X-Stage-Durations": json.dumps(stage_durations(record)),
        "X-Peak-Memory-MB": f"{record.usage.peak_memory_mb:.1f}",
    }
    if (file := record.files[index]).sample_rate:
        headers |= {"X-Sample-Rate": str(file.sample_rate), "X-Channels": str(file.channels)}
    if file.revised_prompt and len(revised := json.dumps(file.revised_prompt)) <= _LONGEST_HEADER:
        headers["X-Revised-Prompt"] = revised
    return headers | ({"X-Warnings": json.dumps(record.warnings)} if record.warnings else {})
