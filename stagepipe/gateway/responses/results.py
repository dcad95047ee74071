"""Runs a job for a client that waits, and hands over its files."""

import contextlib
from collections.abc import AsyncIterator

from aiohttp import web
from msgspec import Struct

from stagepipe.engine import Engine, JobHandle, Submission
from stagepipe.errors import RequestError
from stagepipe.gateway.responses import views
from stagepipe.gateway.responses.base64_json import Base64Json
from stagepipe.gateway.responses.replies import RELEASE_BODY, HttpError, failure_error, without_paths
from stagepipe.protocol.files import FileKind
from stagepipe.protocol.jobs import Action, JobRecord
from stagepipe.protocol.request import GenerationRequest

_READ_ON_LOOP_BYTES = 256 * 1024
_TRAJECTORY_FIELDS = ("return_trajectory_latents", "return_trajectory_decoded", "return_trajectory_log_probs")


class DataItem(Struct, kw_only=True):
    """Carries one output."""

    b64_json: str | None = None
    url: str | None = None
    revised_prompt: str | None = None
    seed: int
    action: Action | None = None


class DataReply(views.Summary, kw_only=True):
    """Carries a job's outputs."""

    data: list[DataItem]


def idempotency_key(request: web.Request) -> bytes | None:
    return request.headers.get("Idempotency-Key", "").encode(errors="surrogateescape") or None


@contextlib.asynccontextmanager
async def client_job(
    engine: Engine, request: web.Request, submission: Submission, stored: bool = False
) -> AsyncIterator[JobHandle]:
    """A job that is cancelled if its client leaves, unless an Idempotency-Key says that the client will be back.

    Once it is accepted its uploads are on disk, so the request's body makes way for others.
    """
    key = idempotency_key(request)
    if not (stored or key):
        async with engine.jobs.blocking(submission) as job:
            request[RELEASE_BODY]()
            yield job
        return
    job = await engine.jobs.submit(submission, key)
    request[RELEASE_BODY]()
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


def refuse_several_files(request: GenerationRequest, advice: str = "set response_format to b64_json") -> None:
    if (request.n or 1) > 1:
        raise RequestError(f"n: one file cannot hold {request.n} outputs; {advice}", param="n")


async def succeeded(job: JobHandle, fetch: bool = True) -> JobHandle:
    await job.wait()
    if job.record.failure:
        raise failure_error(job.record.failure)
    if fetch:
        await job.fetch_outputs()
    return job


def inlined_output(inliner: Base64Json, job: JobHandle, index: int) -> str:
    try:
        return inliner.add(job.path_of(job.record.file_name("output", index)))
    except FileNotFoundError:
        raise gone() from None


def inlined_reply(inliner: Base64Json, body: object, job: JobHandle) -> web.Response:
    headers = views.result_headers(job.record)
    return web.Response(body=inliner.encode(body), headers=headers, content_type="application/json")


def base64_reply(job: JobHandle) -> web.Response:
    inliner, record = Base64Json(), job.record
    items = [data_item(record, i, b64_json=inlined_output(inliner, job, i)) for i in range(record.request.n)]
    return inlined_reply(inliner, data_reply(record, items), job)


def data_item(record: JobRecord, index: int, b64_json: str | None = None, url: str | None = None) -> DataItem:
    return DataItem(b64_json=b64_json, url=url, **views.own_to_output(record, index))


def data_reply(record: JobRecord, items: list[DataItem]) -> DataReply:
    return DataReply(**views.summary_of(record), data=items)


def file_reply(job: JobHandle) -> web.Response:
    """For a file that may be deleted as soon as this returns: one that is open can still be sent."""
    record, name = job.record, job.record.file_name("output")
    path = job.path_of(name)
    try:
        content = path.read_bytes() if record.files[0].nbytes <= _READ_ON_LOOP_BYTES else path.open("rb")
    except FileNotFoundError:
        raise gone() from None
    return web.Response(body=content, headers=_file_headers(job, name, views.MEDIA_TYPES[record.request.output_format]))


async def stored_file_reply(
    request: web.Request, job: JobHandle, kind: FileKind, index: int, may_redirect: bool = True
) -> web.StreamResponse:
    """Ranges work."""
    record, name = job.record, job.record.file_name(kind, index)
    media_type = views.MEDIA_TYPES[record.request.output_format if kind == "output" else kind]
    headers, size = _file_headers(job, name, media_type, index), record.stored_files()[name]
    if may_redirect and (url := await job.store.signed_url(record.stored_name(name), headers)):
        facts = views.result_headers(record, index)  # The bucket does not know them.
        return web.Response(status=302, headers=facts | {"Location": url, "Cache-Control": "no-store"})
    await job.fetch(name)
    try:
        if (found := job.path_of(name).stat().st_size) != size:
            raise HttpError(422, "result_lost", f"the stored file {name} has {found} bytes, and not {size}")
    except FileNotFoundError:
        raise gone() from None
    try:
        is_satisfiable = (request.http_range.start or 0) < size
    except ValueError:
        is_satisfiable = False
    if not is_satisfiable:
        message = f"the range cannot be served; ask for one range within {size} bytes"
        raise HttpError(416, "invalid_range", message, "Range", {"Content-Range": f"bytes */{size}"})
    return web.FileResponse(job.path_of(name), headers=headers)


def require_content(job: JobHandle, index: int) -> None:
    if failure := job.record.failure:
        message = f"the job failed, so it has no content: {without_paths(failure.message)}"
        raise HttpError(422, failure.code, message, failure.param)
    if not job.record.files:
        job.require_confirmed()
        raise HttpError(404, "video_not_ready", "the job is not finished yet; poll it until it is completed")
    if index >= job.record.request.n:
        raise RequestError(f"variant: this job has {job.record.request.n} outputs, counted from 0", param="variant")


def gone() -> HttpError:
    return HttpError(404, "file_not_found", "the job's file is no longer stored")


def _file_headers(job: JobHandle, name: str, media_type: str, index: int = 0) -> dict[str, str]:
    headers = {"Content-Type": media_type, "Content-Disposition": f'inline; filename="{name}"'}
    return headers | views.result_headers(job.record, index)
