"""Writes the one log line that sums up each ended job."""

import logging

from stagepipe.engine.jobs.tracker import ActiveJob
from stagepipe.protocol.jobs import JobRecord

logger = logging.getLogger(__name__)


def log_end(job: ActiveJob) -> None:
    record, usage, failure = job.record, job.record.usage, job.record.failure
    fields = {
        "outcome": record.outcome,
        "code": failure and failure.code,
        "user": record.origin.user,
        **shape_of(record),
        "total_s": round((record.ended_at or record.created_at) - record.created_at, 3),
        "queue_wait_s": round(usage.queue_wait_s, 3),
        "stage_wait_s": {pool: round(seconds, 3) for pool, seconds in job.timeline.waits.items()},
        "stage_s": {pool: round(seconds, 3) for pool, seconds in usage.stage_durations.items()},
        "device_s": round(usage.device_seconds, 3),
        "attempts": usage.attempts,
    }
    extra = record.log_tags | {"stage": failure and failure.stage, "fields": fields}
    if failure:
        level = logging.WARNING if record.outcome == "failed" else logging.INFO
        logger.log(level, "%s: %s", record.outcome, failure.message, extra=extra)
    else:
        logger.info("completed in %.2f s", usage.inference_time_s, extra=extra)


def shape_of(record: JobRecord) -> dict[str, str | int | float]:
    request = record.request
    common: dict[str, str | int | float] = {
        "modality": request.modality,
        "steps": request.num_inference_steps,
        "n": request.n,
    }
    if request.modality == "audio":
        return {"audio_s": request.duration_s, **common}
    return {"size": f"{request.width}x{request.height}", "frames": request.num_frames, **common}
