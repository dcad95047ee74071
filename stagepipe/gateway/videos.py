"""The /v1/videos routes."""

import asyncio
import base64
import time
from pathlib import Path
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

from stagepipe import schema
from stagepipe.engine.engine import Engine
from stagepipe.engine.jobs import JOB_ID
from stagepipe.gateway import views
from stagepipe.gateway.bodies import read_fields
from stagepipe.gateway.fields import ParsedRequest, parse_request
from stagepipe.gateway.replies import HttpError, failure_error, json_reply
from stagepipe.protocol.admission import parse_fields
from stagepipe.protocol.jobs import JobRecord

_READ_ON_LOOP_BYTES = 256 * 1024
_POLL_MS = (100, 5000)


class _ListQuery(Struct):
    after: Annotated[str, Meta(pattern=f"^{JOB_ID.pattern}$", extra={"expected": "a video's id"})] | None = None
    limit: Annotated[int, Meta(ge=0, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class _ContentQuery(Struct):
    variant: Literal["video", "0"] = "video"


class Videos:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._jobs = engine.jobs

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/videos", self.create),
            web.post("/v1/videos/sync", self.create_and_wait),
            web.get("/v1/videos", self.page),
            web.get("/v1/videos/{id}", self.retrieve),
            web.delete("/v1/videos/{id}", self.delete),
            web.post("/v1/videos/{id}/cancel", self.cancel),
            web.get("/v1/videos/{id}/content", self.content),
        ]

    async def create(self, request: web.Request) -> web.Response:
        parsed = await self._parse(request)
        return self._reply(await self._jobs.submit(parsed.request, parsed.warnings, _idempotency_key(request)))

    async def create_and_wait(self, request: web.Request) -> web.Response:
        parsed = await self._parse(request)
        if key := _idempotency_key(request):
            # A client that sends a key means to come back, so this job is stored and outlives the connection.
            submitted = await self._jobs.submit(parsed.request, parsed.warnings, key)
            record = _found(await self._jobs.wait(submitted.id), submitted.id)
            return await _file_reply(record, self._engine.store.result_path(record), parsed.response_format)
        with self._jobs.blocking(parsed.request, parsed.warnings) as job:
            await job.wait()
            return await _file_reply(job.record, job.output, parsed.response_format)

    async def retrieve(self, request: web.Request) -> web.Response:
        job = request.match_info["id"]
        return self._reply(_found(await self._jobs.get(job), job))

    async def page(self, request: web.Request) -> web.Response:
        query = _query(_ListQuery, request)
        records = await self._jobs.page(query.after, query.limit + 1, newest_first=query.order == "desc")
        data = [self._view(record) for record in records[: query.limit]]
        ends = {"first_id": data[0].id if data else None, "last_id": data[-1].id if data else None}
        return json_reply({"object": "list", "data": data, **ends, "has_more": len(records) > query.limit})

    async def cancel(self, request: web.Request) -> web.Response:
        job = request.match_info["id"]
        return self._reply(_found(await self._jobs.cancel(job), job))

    async def delete(self, request: web.Request) -> web.Response:
        job = request.match_info["id"]
        if not await self._jobs.delete(job):
            raise _not_found(job)
        return json_reply({"id": job, "object": "video.deleted", "deleted": True})

    async def content(self, request: web.Request) -> web.StreamResponse:
        job = request.match_info["id"]
        record = _found(await self._jobs.get(job), job)
        _query(_ContentQuery, request)
        if record.failure:
            raise HttpError(422, record.failure.code, f"the job failed, so it has no content: {record.failure.message}")
        if not record.file:
            raise HttpError(404, "video_not_ready", "the job is not finished yet; poll it until it is completed")
        path = self._engine.store.result_path(record)
        if not path.exists():
            raise HttpError(404, "video_not_found", "the job's file is no longer in the state folder")
        headers = {
            "Content-Type": views.MEDIA_TYPES[record.request.output_format],
            "Content-Disposition": f'inline; filename="{path.name}"',
        }
        return web.FileResponse(path, headers=headers | views.result_headers(record))

    async def _parse(self, request: web.Request) -> ParsedRequest:
        plan = self._engine.plan
        return parse_request(await read_fields(request, plan.config.limits.max_upload_bytes), plan)

    def _view(self, record: JobRecord) -> views.Video:
        return views.video_of(record, self._engine.plan.config.retention.max_age_s)

    def _reply(self, record: JobRecord) -> web.Response:
        """Clients poll at a tenth of the job's age: soon for a short job, seldom for a long one."""
        age_ms = 1000 * (time.time() - record.created_at)
        poll_ms = int(min(max(age_ms / 10, _POLL_MS[0]), _POLL_MS[1]))
        return json_reply(self._view(record), headers={"openai-poll-after-ms": str(poll_ms)})


async def _file_reply(record: JobRecord, path: Path | None, response_format: str) -> web.Response:
    if record.failure:
        raise failure_error(record.failure)
    assert path and record.file
    headers = views.result_headers(record)
    if response_format == "b64_json":
        body = {
            "created": int(record.created_at),
            "data": [{"b64_json": await asyncio.to_thread(lambda: base64.b64encode(path.read_bytes()).decode())}],
            "seed": record.request.seed,
            "warnings": record.warnings,
            "stage_durations": views.stage_durations(record),
            "peak_memory_mb": round(record.usage.peak_memory_mb, 1),
        }
        return json_reply(body, headers=headers)
    # An open file can still be sent after the job's owner has deleted it.
    content = path.read_bytes() if record.file.nbytes <= _READ_ON_LOOP_BYTES else path.open("rb")
    headers["Content-Disposition"] = f'inline; filename="{record.id}.{record.request.output_format}"'
    return web.Response(body=content, headers=headers, content_type=views.MEDIA_TYPES[record.request.output_format])


def _query(cls: type[schema.T], request: web.Request) -> schema.T:
    return parse_fields(cls, {name: value for name, value in request.query.items() if value}, unknown=[])


def _idempotency_key(request: web.Request) -> bytes | None:
    return request.headers.get("Idempotency-Key", "").encode(errors="surrogateescape") or None


def _found(record: JobRecord | None, job: str) -> JobRecord:
    if record is None:
        raise _not_found(job)
    return record


def _not_found(job: str) -> HttpError:
    return HttpError(404, "video_not_found", f"there is no video {schema.show(job)}; it may have expired", "id")
