"""A job as clients see it. Only what is named here ever leaves the server."""

import json
from typing import Literal
from urllib.parse import quote

from msgspec import Struct

from stagepipe.protocol.jobs import JobRecord, JobState

MEDIA_TYPES = {"mp4": "video/mp4", "npy": "application/x-npy"}

Status = Literal["queued", "in_progress", "completed", "failed"]
# The SDK stops polling at any other status.
_STATUS: dict[JobState, Status] = {
    JobState.WAITING: "queued",
    JobState.RUNNING: "in_progress",
    JobState.COMPLETED: "completed",
    JobState.CANCELLED: "failed",
    JobState.FAILED: "failed",
}


class VideoError(Struct):
    code: str
    message: str


class VideoMetrics(Struct, kw_only=True):
    width: int
    height: int
    num_inference_steps: int
    image_num: int
    queue_wait_s: float
    attempts: int


class Video(Struct, kw_only=True):
    id: str
    object: Literal["video"] = "video"
    model: str
    status: Status
    progress: int
    created_at: int
    completed_at: int | None
    expires_at: int | None
    seconds: str
    size: str
    prompt: str
    error: VideoError | None
    remixed_from_video_id: str | None = None
    seed: int
    fps: int
    num_frames: int
    num_inference_steps: int
    negative_prompt: str
    guidance_scale: float | None
    flow_shift: float | None
    output_format: str
    warnings: list[str]
    inference_time_s: float | None
    stage_durations: dict[str, float]
    peak_memory_mb: float
    metrics: VideoMetrics


def video_of(record: JobRecord, max_age_s: float) -> Video:
    request, usage, ended_at = record.request, record.usage, record.ended_at
    shape = record.file or request
    return Video(
        id=record.id,
        model=record.model,
        status=_STATUS[record.state],
        progress=record.progress,
        created_at=int(record.created_at),
        completed_at=int(ended_at) if ended_at else None,
        expires_at=int(ended_at + max_age_s) if ended_at else None,
        seconds=f"{shape.num_frames / shape.fps:g}",
        size=f"{shape.width}x{shape.height}",
        prompt=request.prompt,
        error=VideoError(record.failure.code, record.failure.message) if record.failure else None,
        seed=request.seed,
        fps=shape.fps,
        num_frames=shape.num_frames,
        num_inference_steps=request.num_inference_steps,
        negative_prompt=request.negative_prompt,
        guidance_scale=request.guidance_scale,
        flow_shift=request.flow_shift,
        output_format=request.output_format,
        warnings=record.warnings,
        inference_time_s=round(usage.inference_time_s, 4) if ended_at else None,
        stage_durations=stage_durations(record),
        peak_memory_mb=round(usage.peak_memory_mb, 1),
        metrics=VideoMetrics(
            width=shape.width,
            height=shape.height,
            num_inference_steps=request.num_inference_steps,
            image_num=1,
            queue_wait_s=round(usage.queue_wait_s, 4),
            attempts=usage.attempts,
        ),
    )


def stage_durations(record: JobRecord) -> dict[str, float]:
    return {stage: round(seconds, 6) for stage, seconds in record.usage.stage_durations.items()}


def result_headers(record: JobRecord) -> dict[str, str]:
    """Whatever a user wrote is JSON- or percent-encoded to plain ASCII."""
    headers = {
        "X-Model": quote(record.model, safe="/:@"),
        "X-Seed": str(record.request.seed),
        "X-Inference-Time-S": f"{record.usage.inference_time_s:.4f}",
        "X-Stage-Durations": json.dumps(stage_durations(record)),
        "X-Peak-Memory-MB": f"{record.usage.peak_memory_mb:.1f}",
    }
    return headers | ({"X-Warnings": json.dumps(record.warnings)} if record.warnings else {})
