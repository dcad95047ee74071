"""Serves the /v1/jobs routes, which do for a job of any kind what /v1/videos does for a clip."""

from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

from stagepipe import schema
from stagepipe.engine import Engine, JobHandle
from stagepipe.gateway.parsing.fields import read_request
from stagepipe.gateway.parsing.schemas import JobBody
from stagepipe.gateway.responses import job_view, results, views
from stagepipe.gateway.responses.replies import HttpError, json_reply
from stagepipe.gateway.routes.route import EVENTS, Route, query_of
from stagepipe.gateway.routes.videos import ListQuery, VideoRoutes
from stagepipe.protocol.jobs import ID_SUFFIX, JobRecord
from stagepipe.protocol.request import FORMATS, Modality

_JOB_ID = Meta(pattern=f"^({'|'.join(FORMATS)}){ID_SUFFIX}$", extra={"expected": "a job's id"})
_BYTES = "application/octet-stream"
_INPUT_HEADERS = {"Content-Type": _BYTES, "Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}
"""A user wrote the file, so no browser may take it for a page."""


class JobListQuery(ListQuery):
    """Picks a page of jobs of every kind."""

    after: Annotated[str, _JOB_ID] | None = None


class JobContentQuery(Struct):
    """Picks one of a job's outputs, or a file that goes with it."""

    variant: Literal["output", "thumbnail", "trajectory"] = "output"
    index: Annotated[int, Meta(ge=0, le=9)] = 0
    redirect: bool = True
    """False has the server send the file itself, even with `store.redirect`."""


class JobRoutes(VideoRoutes):
    """Widens the handlers of stored videos to images, sound and text."""

    _modalities = tuple(FORMATS)
    _sends_chunks = False

    def routes(self) -> list[Route]:
        one, contents, job = "/v1/jobs/{id}", tuple(views.MEDIA_TYPES.values()), job_view.StoredJob
        return [
            Route("POST", "/v1/jobs", self.create, "Submit a job of any kind", job, body=JobBody),
            Route("GET", "/v1/jobs", self.page, "List jobs", job_view.JobList, query=JobListQuery, takes_model=True),
            Route("GET", one, self.retrieve, "Look at a job", job),
            Route("DELETE", one, self.delete, "Cancel a job and remove it", job_view.JobDeleted),
            Route("POST", f"{one}/cancel", self.cancel, "Cancel a job and keep its record", job),
            Route("GET", f"{one}/content", self.content, "Download a result", None, contents, query=JobContentQuery),
            Route("GET", f"{one}/inputs/{{name}}", self.input, "Download an input", None, [_BYTES]),
            Route("GET", f"{one}/events", self.events, "Follow a job", None, [EVENTS]),
        ]

    async def create(self, request: web.Request) -> web.StreamResponse:
        parsed = await read_request(request, JobBody, self._models)
        job = await parsed.engine.jobs.submit(parsed.submission, results.idempotency_key(request))
        return self._reply(parsed.engine, job)

    async def page(self, request: web.Request) -> web.Response:
        found, has_more = await self._page(request, query_of(request, JobListQuery))
        data = [self._view(engine, record) for engine, record in found]
        first, last = (data[0].id, data[-1].id) if data else (None, None)
        return json_reply(job_view.JobList(data=data, first_id=first, last_id=last, has_more=has_more))

    async def delete(self, request: web.Request) -> web.Response:
        await super().delete(request)
        return json_reply(job_view.JobDeleted(request.match_info["id"]))

    async def content(self, request: web.Request) -> web.StreamResponse:
        (_, job), query = await self._find(request), query_of(request, JobContentQuery)
        if query.variant == "thumbnail" and (modality := job.record.request.modality) in ("audio", "text"):
            raise HttpError(404, "no_thumbnail", f"the job's output is {modality}, which has no thumbnail", "variant")
        return await self._content(request, job, query.variant, query.index, query.redirect)

    async def input(self, request: web.Request) -> web.StreamResponse:
        (_, job), name = await self._find(request), request.match_info["name"]
        if name not in job.record.inputs:
            raise HttpError(404, "input_not_found", f"the job has no input {schema.show(name)}", "name")
        await job.fetch(job.record.input_name(name))
        try:
            file = job.path_of(job.record.input_name(name)).open("rb")
        except FileNotFoundError:
            raise results.gone() from None
        return web.Response(body=file, headers=_INPUT_HEADERS)

    async def _find(self, request: web.Request) -> tuple[Engine, JobHandle]:
        job = request.match_info["id"]
        modality: Modality = next((name for name in FORMATS if job.startswith(name)), "video")
        try:
            return await self._models.find_job(modality, job)
        except HttpError:
            message = f"there is no job {schema.show(job)}; it may have expired"
            raise HttpError(404, "job_not_found", message, "id") from None

    def _view(self, engine: Engine, record: JobRecord) -> job_view.StoredJob:
        return job_view.job_of(super()._view(engine, record), record, engine.jobs.waiting_for(record))
