"""Running a job for a client that waits, and handing over its files."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncIterator

from aiohttp import web
from msgspec import Struct

from stagepipe.engine.engine import Engine
from stagepipe.engine.job_handle import JobHandle
from stagepipe.engine.jobs import Submission
from stagepipe.errors import RequestError
from stagepipe.gateway import views
from stagepipe.gateway.replies import HttpError, failure_error, json_reply
from stagepipe.protocol.request import GenerationRequest

_READ_ON_LOOP_BYTES = 256 * 1024
_TRAJECTORY_FIELDS = ("return_trajectory_latents", "return_trajectory_decoded", "return_trajectory_log_probs")


class DataItem(Struct, kw_only=True):
    b64_json: str | None = None
    url: str | None = None
    revised_prompt: str | None = None
    seed: int


class DataReply(views.Summary, kw_only=True):
    data: list[DataItem]


def idempotency_key(request: web.Request) -> bytes | None:
    return request.headers.get("Idempotency-Key", "").encode(errors="surrogateescape") or None


@contextlib.asynccontextmanager
async def attended(
    engine: Engine, request: web.Request, submission: Submission, stored: bool = False
) -> AsyncIterator[JobHandle]:
    """A job that is cancelled if its client leaves, unless an Idempotency-Key says that the client will be back."""
    key = idempotency_key(request)
    if not (stored or key):
        async with engine.jobs.blocking(submission) as job:
            yield job
        return
    job = await engine.jobs.submit(submission, key)
    try:
        yield job
    finally:
        if not key and not engine.stopping:
            engine.jobs.abandon(job)


def refuse_trajectory(request: GenerationRequest) -> None:
    for name in _TRAJECTORY_FIELDS:
        if getattr(request, name):
            message = f"{name}: a trajectory is fetched from a stored job; use POST /v1/videos, then variant=trajectory"
            raise RequestError(message, param=name, code="unsupported_parameter")


def refuse_several_files(request: GenerationRequest) -> None:
    if (request.n or 1) > 1:
        raise RequestError(f"n: one file cannot hold {request.n} outputs; set response_format to b64_json", param="n")


async def succeeded(job: JobHandle) -> JobHandle:
    await job.wait()
    if job.record.failure:
        raise failure_error(job.record.failure)
    return job


async def as_base64(job: JobHandle, index: int) -> str:
    path = job.path_of(job.record.file_name("output", index))
    try:
        return await asyncio.to_thread(lambda: base64.b64encode(path.read_bytes()).decode())
    except FileNotFoundError:
        raise gone() from None


async def base64_reply(job: JobHandle) -> web.Response:
    record = job.record
    items = [
        DataItem(b64_json=await as_base64(job, index), seed=record.request.seed + index)
        for index in range(record.request.n)
    ]
    return json_reply(DataReply(**views.summary_of(record), data=items), headers=views.result_headers(record))


def file_reply(job: JobHandle) -> web.Response:
    """For a file that may be deleted as soon as this returns: one that is open can still be sent."""
    record, name = job.record, job.record.file_name("output")
    path = job.path_of(name)
    try:
        content = path.read_bytes() if record.files[0].nbytes <= _READ_ON_LOOP_BYTES else path.open("rb")
    except FileNotFoundError:
        raise gone() from None
    return web.Response(body=content, headers=_file_headers(job, name, views.MEDIA_TYPES[record.request.output_format]))


def stored_file_reply(job: JobHandle, name: str, media_type: str) -> web.FileResponse:
    """Ranges work."""
    if not job.path_of(name).exists():
        raise gone()
    return web.FileResponse(job.path_of(name), headers=_file_headers(job, name, media_type))


def stored_output_reply(job: JobHandle, index: int) -> web.FileResponse:
    record = job.record
    if index >= record.request.n:
        raise RequestError(f"variant: this job has {record.request.n} outputs, counted from 0", param="variant")
    return stored_file_reply(job, record.file_name("output", index), views.MEDIA_TYPES[record.request.output_format])


def require_content(job: JobHandle) -> None:
    if failure := job.record.failure:
        raise HttpError(422, failure.code, f"the job failed, so it has no content: {failure.message}")
    if not job.record.files:
        raise HttpError(404, "video_not_ready", "the job is not finished yet; poll it until it is completed")


def gone() -> HttpError:
    return HttpError(404, "file_not_found", "the job's file is no longer in the state folder")


def _file_headers(job: JobHandle, name: str, media_type: str) -> dict[str, str]:
    headers = {"Content-Type": media_type, "Content-Disposition": f'inline; filename="{name}"'}
    return headers | views.result_headers(job.record)
