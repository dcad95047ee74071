"""Serves the /v1/videos routes."""

import asyncio
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from stagepipe.admission.resolver import parse_fields
from stagepipe.engine import Engine, JobHandle, JobQuery, JobSubscription, Submission, key_reused
from stagepipe.errors import RequestError
from stagepipe.gateway.callers import CALLER, origin_of
from stagepipe.gateway.parsing import schemas
from stagepipe.gateway.parsing.bodies import read_fields
from stagepipe.gateway.parsing.budget import BUFFER
from stagepipe.gateway.parsing.fields import parse_remix, read_request
from stagepipe.gateway.registry import ModelRegistry
from stagepipe.gateway.responses import results, views
from stagepipe.gateway.responses.replies import HttpError, failure_error, json_reply
from stagepipe.gateway.responses.sse import event_stream
from stagepipe.gateway.routes.route import EVENTS, Route, query_of
from stagepipe.media import pictures
from stagepipe.protocol.events import ChunkEvent, LiveEvent, PreviewEvent, ProgressEvent, TextEvent
from stagepipe.protocol.inputs import as_fields
from stagepipe.protocol.jobs import ID_SUFFIX, JobRecord
from stagepipe.protocol.request import GenerationRequest, Modality
from stagepipe.protocol.tenants import DEFAULT_TENANT

_POLL_MS = (100, 5000)
_SCANNED_AT_ONCE = 256
_HINTS: dict[str | None, Literal["unfinished", "failed"]] = {
    "queued": "unfinished",
    "in_progress": "unfinished",
    "failed": "failed",
}
_CLIPS = (views.MEDIA_TYPES["mp4"], views.MEDIA_TYPES["npy"])
_POSTERS = {"thumbnail": (pictures.thumbnail, "image/webp"), "spritesheet": (pictures.spritesheet, "image/jpeg")}
_TRAJECTORY = views.MEDIA_TYPES["trajectory"]


class ListQuery(Struct):
    """Picks a page of jobs."""

    after: Annotated[str, Meta(pattern=f"^video{ID_SUFFIX}$", extra={"expected": "a video's id"})] | None = None
    limit: Annotated[int, Meta(ge=0, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"
    status: views.Status | None = None


class ContentQuery(Struct):
    """Picks one of a job's files."""

    variant: Annotated[
        str,
        Meta(
            pattern="^(video|thumbnail|spritesheet|trajectory|[0-9])$",
            extra={"expected": "video, thumbnail, spritesheet, trajectory or an output's index"},
        ),
    ] = "video"
    index: Annotated[int, Meta(ge=0, le=9, description="Which output a named variant is of.")] = 0


class VideoRoutes:
    """Handles video jobs, from submission to download."""

    _modalities: tuple[Modality, ...] = ("video",)
    _sends_chunks = True

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models
        self._drawing = asyncio.Semaphore(1)  # A poster decodes the clip, which takes memory and a core.

    def routes(self) -> list[Route]:
        one, contents = "/v1/videos/{id}", (*_CLIPS, *(kind for _, kind in _POSTERS.values()), _TRAJECTORY)
        return [
            Route("POST", "/v1/videos", self.create, "Submit a job", views.Video, [EVENTS], schemas.VideoBody),
            Route(
                "POST", "/v1/videos/sync", self.sync, "Make a clip", results.DataReply, _CLIPS, schemas.SyncVideoBody
            ),
            Route("POST", "/v1/videos/edits", self.edit, "Edit a clip", views.Video, [EVENTS], schemas.VideoEditBody),
            Route(
                "POST",
                "/v1/videos/extensions",
                self.extend,
                "Extend a clip",
                views.Video,
                [EVENTS],
                schemas.VideoExtensionBody,
            ),
            Route("GET", "/v1/videos", self.page, "List jobs", views.VideoList, query=ListQuery, takes_model=True),
            Route("GET", one, self.retrieve, "Look at a job", views.Video),
            Route("DELETE", one, self.delete, "Cancel a job and remove it", views.VideoDeleted),
            Route("POST", f"{one}/cancel", self.cancel, "Cancel a job and keep its record", views.Video),
            Route("POST", f"{one}/remix", self.remix, "Rerun with a new prompt", views.Video, body=schemas.RemixBody),
            Route("GET", f"{one}/content", self.content, "Download a result", None, contents, query=ContentQuery),
            Route("GET", f"{one}/events", self.events, "Follow a job", None, [EVENTS]),
        ]

    async def create(self, request: web.Request) -> web.StreamResponse:
        return await self._submit(request, schemas.VideoBody)

    async def edit(self, request: web.Request) -> web.StreamResponse:
        return await self._submit(request, schemas.VideoEditBody)

    async def extend(self, request: web.Request) -> web.StreamResponse:
        return await self._submit(request, schemas.VideoExtensionBody)

    async def _submit(self, request: web.Request, cls: type[schemas.VideoBody]) -> web.StreamResponse:
        parsed = await read_request(request, cls, self._models)
        engine = parsed.engine
        if not parsed.body.stream:
            return self._reply(engine, await engine.jobs.submit(parsed.submission, results.idempotency_key(request)))
        async with results.client_job(engine, request, parsed.submission, stored=True) as job:
            return await self._stream(request, engine, job)

    async def sync(self, request: web.Request) -> web.Response:
        parsed = await read_request(request, schemas.SyncVideoBody, self._models)
        if parsed.body.stream:
            raise RequestError("stream: this route answers with a file or base64; use POST /v1/videos", param="stream")
        results.refuse_trajectory(parsed.submission.request)
        if is_file := parsed.body.response_format == "file":
            results.refuse_several_files(parsed.submission.request)
        async with results.client_job(parsed.engine, request, parsed.submission) as job:
            await results.succeeded(job)
            return results.file_reply(job) if is_file else results.base64_reply(job)

    async def remix(self, request: web.Request) -> web.Response:
        ignored: list[str] = []
        fields, key = await read_fields(request, self._models.max_upload_bytes), results.idempotency_key(request)
        try:
            engine, source = await self._find(request)
        except HttpError:
            if key and (earlier := await self._earlier_remix(request, key, fields)):
                return self._reply(*earlier)
            raise
        engine = self._models.maker_of(source.record, engine)
        await source.fetch(*map(source.record.input_name, source.record.inputs))
        body = parse_remix(fields, ignored)
        origin = origin_of(engine.plan.config, body.user, body.metadata, body.webhook_url)
        try:
            inputs = await request[BUFFER].process(source.read_inputs, sum(source.record.inputs.values()))
        except FileNotFoundError:
            raise results.gone() from None
        again = parse_fields(
            GenerationRequest, source.record.request.asked_again() | {"prompt": body.prompt} | as_fields(inputs)
        )
        warnings = ["a remix takes only a prompt; the other fields were ignored"] if ignored else []
        return self._reply(
            engine,
            await engine.jobs.submit(Submission(again, warnings, remixed_from=source.record.id, origin=origin), key),
        )

    async def retrieve(self, request: web.Request) -> web.Response:
        return self._reply(*await self._find(request))

    async def page(self, request: web.Request) -> web.Response:
        found, has_more = await self._page(request, query_of(request, ListQuery))
        data = [self._view(engine, record) for engine, record in found]
        first, last = (data[0].id, data[-1].id) if data else (None, None)
        return json_reply(views.VideoList(data=data, first_id=first, last_id=last, has_more=has_more))

    async def _page(self, request: web.Request, query: ListQuery) -> tuple[list[tuple[Engine, JobRecord]], bool]:
        """Also says whether there is more."""
        by_id, engines = {}, self._models.selected(request)
        for engine, modality in itertools.product(engines, self._modalities):
            model = engine.plan.served_name if len(engines) < len(self._models.engines) else None
            own = msgspec.structs.replace(query, after=query.after and modality + _without_kind(query.after))
            for record in await _listed(engine, own, modality, model):
                # Engines that share a store each find the job, and its own knows most about it.
                if record.id not in by_id or record.model == engine.plan.served_name:
                    by_id[record.id] = engine, record
        found = sorted(by_id.values(), key=lambda entry: _without_kind(entry[1].id), reverse=query.order == "desc")
        return found[: query.limit], len(found) > query.limit

    async def cancel(self, request: web.Request) -> web.Response:
        engine, job = await self._find(request)
        await engine.jobs.cancel(job)
        return self._reply(engine, job)

    async def delete(self, request: web.Request) -> web.Response:
        engine, job = await self._find(request)
        await engine.jobs.delete(job)
        self._models.expected_clients.forget(job.record)
        return json_reply(views.VideoDeleted(job.record.id))

    async def events(self, request: web.Request) -> web.StreamResponse:
        return await self._stream(request, *await self._find(request))

    async def content(self, request: web.Request) -> web.StreamResponse:
        (_, job), query = await self._find(request), query_of(request, ContentQuery)
        index = int(query.variant) if query.variant.isdecimal() else query.index
        return await self._content(request, job, query.variant, index)

    async def _content(
        self, request: web.Request, job: JobHandle, variant: str, index: int, may_redirect: bool = True
    ) -> web.StreamResponse:
        record = job.record
        results.require_content(job, index)
        if variant not in _POSTERS:
            self._models.expected_clients.note_download(record)
        if variant == "trajectory":
            if not record.files[index].trajectory_bytes:
                raise HttpError(404, "no_trajectory", "the job did not set a return_trajectory field", "variant")
            return await results.stored_file_reply(request, job, "trajectory", index, may_redirect)
        if variant not in _POSTERS:
            return await results.stored_file_reply(request, job, "output", index, may_redirect)
        draw, media_type = _POSTERS[variant]
        await job.fetch(name := record.file_name("output", index))
        clip = job.path_of(name)
        try:
            async with self._drawing:
                poster = await asyncio.to_thread(draw, clip, record.files[index].num_frames)
        except FileNotFoundError:
            raise results.gone() from None
        return web.Response(body=poster, content_type=media_type)

    async def _find(self, request: web.Request) -> tuple[Engine, JobHandle]:
        return await self._models.find_job("video", request.match_info["id"])

    async def _earlier_remix(
        self, request: web.Request, key: bytes, fields: dict[str, Any]
    ) -> tuple[Engine, JobHandle] | None:
        """A repeat gets its job even after the source is gone."""
        for engine in self._models.engines:
            job = await engine.jobs.submitted_with(key, CALLER.get().tenant or DEFAULT_TENANT)
            if job and job.record.remixed_from == request.match_info["id"]:
                if job.record.request.prompt != parse_remix(fields, []).prompt:
                    raise key_reused()
                return engine, job
        return None

    def _reply(self, engine: Engine, job: JobHandle) -> web.Response:
        """Clients poll at a tenth of the job's age: soon for a short job, seldom for a long one."""
        self._models.expected_clients.note_look(job.record)
        age_ms = 1000 * (time.time() - job.record.created_at)
        poll_ms = int(min(max(age_ms / 10, _POLL_MS[0]), _POLL_MS[1]))
        return json_reply(self._view(engine, job.record), headers={"openai-poll-after-ms": str(poll_ms)})

    async def _stream(self, request: web.Request, engine: Engine, job: JobHandle) -> web.StreamResponse:
        response = await _stream_events(request, job, partial(self._view, engine), self._sends_chunks)
        self._models.expected_clients.note_look(job.record)
        return response

    def _view(self, engine: Engine, record: JobRecord) -> views.Video:
        return views.video_of(record, engine.plan.config.retention.max_age_s, engine.jobs.eta_s(record))


def _without_kind(job: str) -> str:
    """What is left of an id sorts by age, in every pipeline and for every kind of output."""
    return job[job.index("_") :]


async def _listed(engine: Engine, query: ListQuery, modality: Modality, model: str | None) -> list[JobRecord]:
    """More than a page, if there is more. The store only narrows the search: it may not know which have begun."""
    found: list[JobRecord] = []
    after, count, caller = query.after, _SCANNED_AT_ONCE if query.status else query.limit + 1, CALLER.get()
    tenant = None if caller.sees_all else caller.tenant or DEFAULT_TENANT
    hint = _HINTS.get(query.status)
    while True:
        records = await engine.jobs.page(JobQuery(modality, after, count, query.order == "desc", tenant, model, hint))
        found += [record for record in records if query.status in (None, views.STATUS[record.state])]
        if len(found) > query.limit or len(records) < count:
            return found
        after = records[-1].id


async def _stream_events(
    request: web.Request, job: JobHandle, view: Callable[[JobRecord], views.Video], chunks: bool
) -> web.StreamResponse:
    with JobSubscription(job, chunks=chunks, cursor=request.headers.get("Last-Event-ID", "")) as follower:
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
