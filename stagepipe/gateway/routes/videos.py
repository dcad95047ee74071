"""The /v1/videos routes."""

import asyncio
import time
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from stagepipe import schema
from stagepipe.admission.resolver import parse_fields
from stagepipe.engine.engine import Engine
from stagepipe.engine.jobs.handle import JobHandle
from stagepipe.engine.jobs.service import ID_SUFFIX, Submission
from stagepipe.engine.jobs.subscription import JobSubscription
from stagepipe.errors import RequestError
from stagepipe.gateway.parsing import schemas
from stagepipe.gateway.parsing.bodies import read_fields
from stagepipe.gateway.parsing.fields import ParsedRequest, parse_request
from stagepipe.gateway.responses import results, views
from stagepipe.gateway.responses.replies import HttpError, failure_error, json_reply
from stagepipe.gateway.responses.sse import event_stream
from stagepipe.gateway.responses.views import Video
from stagepipe.gateway.routes.route import EVENTS, Route, query_of
from stagepipe.media import pictures
from stagepipe.protocol.events import ChunkEvent, LiveEvent, PreviewEvent, ProgressEvent, TextEvent
from stagepipe.protocol.jobs import JobRecord
from stagepipe.protocol.request import GenerationRequest

_POLL_MS = (100, 5000)
_CLIPS = (views.MEDIA_TYPES["mp4"], views.MEDIA_TYPES["npy"])
_POSTERS = {"thumbnail": (pictures.thumbnail, "image/webp"), "spritesheet": (pictures.spritesheet, "image/jpeg")}
_TRAJECTORY = views.MEDIA_TYPES["trajectory"]


class ListQuery(Struct):
    after: Annotated[str, Meta(pattern=f"^video{ID_SUFFIX}$", extra={"expected": "a video's id"})] | None = None
    limit: Annotated[int, Meta(ge=0, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class ContentQuery(Struct):
    variant: Annotated[
        str,
        Meta(
            pattern="^(video|thumbnail|spritesheet|trajectory|[0-9])$",
            extra={"expected": "video, thumbnail, spritesheet, trajectory or an output's index"},
        ),
    ] = "video"
    index: Annotated[int, Meta(ge=0, le=9, description="Which output a named variant is of.")] = 0


class VideoRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._jobs = engine.jobs
        self._drawing = asyncio.Semaphore(1)  # A poster decodes the clip, which takes memory and a core.

    def routes(self) -> list[Route]:
        one, contents = "/v1/videos/{id}", (*_CLIPS, *(kind for _, kind in _POSTERS.values()), _TRAJECTORY)
        return [
            Route("POST", "/v1/videos", self.create, "Submit a job", views.Video, [EVENTS], schemas.VideoBody),
            Route(
                "POST", "/v1/videos/sync", self.sync, "Make a clip", results.DataReply, _CLIPS, schemas.SyncVideoBody
            ),
            Route("GET", "/v1/videos", self.page, "List jobs", views.VideoList, query=ListQuery),
            Route("GET", one, self.retrieve, "Look at a job", views.Video),
            Route("DELETE", one, self.delete, "Cancel a job and remove it", views.VideoDeleted),
            Route("POST", f"{one}/cancel", self.cancel, "Cancel a job and keep its record", views.Video),
            Route("POST", f"{one}/remix", self.remix, "Rerun with a new prompt", views.Video, body=schemas.RemixBody),
            Route("GET", f"{one}/content", self.content, "Download a result", None, contents, query=ContentQuery),
            Route("GET", f"{one}/events", self.events, "Follow a job", None, [EVENTS]),
        ]

    async def create(self, request: web.Request) -> web.StreamResponse:
        parsed = await self._parse(request, ["stream"])
        if not parsed.envelope.stream:
            return self._reply(await self._jobs.submit(parsed.submission, results.idempotency_key(request)))
        async with results.client_job(self._engine, request, parsed.submission, stored=True) as job:
            return await stream_events(request, job, self._view)

    async def sync(self, request: web.Request) -> web.Response:
        parsed = await self._parse(request, ["stream", "response_format"])
        response_format = parsed.envelope.response_format or "file"
        if parsed.envelope.stream or response_format == "url":
            param = "stream" if parsed.envelope.stream else "response_format"
            raise RequestError(f"{param}: this route answers with a file or base64; use POST /v1/videos", param=param)
        results.refuse_trajectory(parsed.submission.request)
        if response_format == "file":
            results.refuse_several_files(parsed.submission.request)
        async with results.client_job(self._engine, request, parsed.submission) as job:
            await results.succeeded(job)
            return results.file_reply(job) if response_format == "file" else results.base64_reply(job)

    async def remix(self, request: web.Request) -> web.Response:
        fields = await read_fields(request, self._engine.plan.config.limits.max_upload_bytes)
        ignored: list[str] = []
        prompt = parse_fields(schemas.RemixBody, fields, ignored).prompt
        source = await self._find(request)
        record = source.record
        try:
            image_file = source.path_of(record.file_name("image"))
            image = await asyncio.to_thread(image_file.read_bytes) if record.image_bytes else None
        except FileNotFoundError:
            raise results.gone() from None
        again = parse_fields(GenerationRequest, record.request.asked_again() | {"prompt": prompt, "image": image})
        warnings = ["a remix takes only a prompt; the other fields were ignored"] if ignored else []
        submission = Submission(again, warnings, remixed_from=record.id)
        return self._reply(await self._jobs.submit(submission, results.idempotency_key(request)))

    async def retrieve(self, request: web.Request) -> web.Response:
        return self._reply(await self._find(request))

    async def page(self, request: web.Request) -> web.Response:
        query = query_of(request, ListQuery)
        records = await self._jobs.page("video", query.after, query.limit + 1, newest_first=query.order == "desc")
        data = [self._view(record) for record in records[: query.limit]]
        first, last = (data[0].id, data[-1].id) if data else (None, None)
        return json_reply(views.VideoList(data=data, first_id=first, last_id=last, has_more=len(records) > query.limit))

    async def cancel(self, request: web.Request) -> web.Response:
        await self._jobs.cancel(job := await self._find(request))
        return self._reply(job)

    async def delete(self, request: web.Request) -> web.Response:
        await self._jobs.delete(job := await self._find(request))
        return json_reply(views.VideoDeleted(job.record.id))

    async def events(self, request: web.Request) -> web.StreamResponse:
        return await stream_events(request, await self._find(request), self._view)

    async def content(self, request: web.Request) -> web.StreamResponse:
        job, query = await self._find(request), query_of(request, ContentQuery)
        record, index = job.record, int(query.variant) if query.variant.isdecimal() else query.index
        results.require_content(job, index)
        if query.variant == "trajectory":
            if not record.files[index].trajectory_bytes:
                raise HttpError(404, "no_trajectory", "the job did not set a return_trajectory field", "variant")
            return results.stored_file_reply(request, job, "trajectory", index)
        if query.variant not in _POSTERS:
            return results.stored_file_reply(request, job, "output", index)
        draw, media_type = _POSTERS[query.variant]
        clip = job.path_of(record.file_name("output", index))
        try:
            async with self._drawing:
                poster = await asyncio.to_thread(draw, clip, record.files[index].num_frames)
        except FileNotFoundError:
            raise results.gone() from None
        return web.Response(body=poster, content_type=media_type)

    async def _parse(self, request: web.Request, honoured: list[str]) -> ParsedRequest:
        fields = await read_fields(request, self._engine.plan.config.limits.max_upload_bytes)
        return await parse_request(fields, "video", honoured, self._engine)

    async def _find(self, request: web.Request) -> JobHandle:
        wanted = request.match_info["id"]
        if job := await self._jobs.get("video", wanted):
            return job
        raise HttpError(404, "video_not_found", f"there is no video {schema.show(wanted)}; it may have expired", "id")

    def _view(self, record: JobRecord) -> views.Video:
        engine = self._engine
        return views.video_of(record, engine.plan.config.retention.max_age_s, engine.estimates.eta_s(record))

    def _reply(self, job: JobHandle) -> web.Response:
        """Clients poll at a tenth of the job's age: soon for a short job, seldom for a long one."""
        age_ms = 1000 * (time.time() - job.record.created_at)
        poll_ms = int(min(max(age_ms / 10, _POLL_MS[0]), _POLL_MS[1]))
        return json_reply(self._view(job.record), headers={"openai-poll-after-ms": str(poll_ms)})


async def stream_events(request: web.Request, job: JobHandle, view: Callable[[JobRecord], Video]) -> web.StreamResponse:
    with JobSubscription(job, cursor=request.headers.get("Last-Event-ID", "")) as follower:
        async with event_stream(request) as stream:
            if not job.record.state.ended:
                await stream.send({"type": "queued", **msgspec.structs.asdict(view(job.record))}, follower.cursor)
            async for event in follower:
                await stream.send({"type": event.type, "id": event.job_id, **_details(event)}, follower.cursor)
            video = view(job.record)
            failure = {"error": failure_error(job.record.failure).detail()} if job.record.failure else {}
            await stream.send({"type": video.status, **msgspec.structs.asdict(video), **failure}, follower.cursor)
    return stream.response


def _details(event: LiveEvent) -> dict[str, object]:
    """msgspec writes bytes as base64."""
    match event:
        case ProgressEvent():
            return {"progress": event.progress, "stage": event.stage, "step": event.step, "steps": event.steps}
        case PreviewEvent(_, progress, picture):
            return {"progress": progress, "output_format": picture.format, "b64_json": picture.data}
        case TextEvent(_, delta, text):
            return {"delta": delta, "text": text}
        case ChunkEvent(_, chunk):
            return {"index": chunk.chunk_index, "b64_json": chunk.data}
    return {}
