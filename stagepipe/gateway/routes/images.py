"""Serves the /v1/images routes. A video model answers with one frame."""

import asyncio
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from stagepipe.engine import JobHandle, JobSubscription
from stagepipe.errors import RequestError
from stagepipe.gateway.parsing.fields import read_request
from stagepipe.gateway.parsing.schemas import ImageBody, ImageEditBody
from stagepipe.gateway.registry import ModelRegistry
from stagepipe.gateway.responses import results, views
from stagepipe.gateway.responses.base64_json import Base64Json
from stagepipe.gateway.responses.replies import json_reply
from stagepipe.gateway.responses.sse import event_stream
from stagepipe.gateway.routes.route import EVENTS, Route, query_of
from stagepipe.media import pictures
from stagepipe.protocol.events import PreviewEvent
from stagepipe.protocol.jobs import JobRecord
from stagepipe.protocol.request import FORMATS

_PICTURES = tuple(views.MEDIA_TYPES[name] for name in FORMATS["image"])
_LAST_PREVIEW_PROGRESS = 88
"""About where denoising ends. Partial images are spread evenly up to there."""
_NO_TOKENS = {
    "input_tokens": 0,
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
    "output_tokens": 0,
    "total_tokens": 0,
}


class ImageQuery(Struct):
    """Picks one of a job's images."""

    variant: Annotated[int, Meta(ge=0, le=9)] = 0


class ImageRoutes:
    """Handles image requests, and the URLs of stored images."""

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def routes(self) -> list[Route]:
        replies = (*_PICTURES, EVENTS)
        return [
            Route(
                "POST", "/v1/images/generations", self.generate, "Make images", results.DataReply, replies, ImageBody
            ),
            Route("POST", "/v1/images/edits", self.edit, "Edit images", results.DataReply, replies, ImageEditBody),
            Route("GET", "/v1/images/{id}/content", self.content, "An image's URL", None, _PICTURES, query=ImageQuery),
        ]

    async def generate(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, ImageBody, "image_generation")

    async def edit(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, ImageEditBody, "image_edit")

    async def _answer(self, request: web.Request, cls: type[ImageBody], event_prefix: str) -> web.StreamResponse:
        parsed = await read_request(request, cls, self._models)
        body, response_format = parsed.body, parsed.body.response_format
        results.refuse_trajectory(parsed.submission.request)
        if body.stream and response_format != "b64_json":
            raise RequestError("response_format: a stream carries b64_json only", param="response_format")
        if response_format == "file":
            results.refuse_several_files(parsed.submission.request)
        base = _base_url(request, parsed.engine.plan.config.public_url) if response_format == "url" else None
        async with results.client_job(parsed.engine, request, parsed.submission, stored=base is not None) as job:
            if body.stream:
                model = parsed.engine.model
                if body.partial_images and model and (pool := model.content_filter_pool(job.record.request)):
                    job.record.warnings.append(f"partial_images was ignored: they would not pass through '{pool}'")
                return await _stream(request, job, body.partial_images, event_prefix)
            await results.succeeded(job, fetch=base is None)
            if base:
                self._models.expected_clients.note_look(job.record)
                return _url_reply(job.record, base)
            return results.file_reply(job) if response_format == "file" else results.base64_reply(job)

    async def content(self, request: web.Request) -> web.StreamResponse:
        _, job = await self._models.find_job("image", request.match_info["id"])
        results.require_content(job, index := query_of(request, ImageQuery).variant)
        self._models.expected_clients.note_download(job.record)
        return await results.stored_file_reply(request, job, "output", index)


def _base_url(request: web.Request, public_url: str | None) -> str:
    """By default as the client reached us, so that the URL also works behind a proxy."""
    if public_url:
        return public_url.rstrip("/")
    scheme = "https" if request.headers.get("X-Forwarded-Proto") == "https" else request.scheme
    try:
        return str(request.url.origin().with_scheme(scheme))
    except ValueError:
        raise RequestError("the Host header is not valid, so no URL can be made", param="Host") from None


def _url_reply(record: JobRecord, base: str) -> web.Response:
    items = [
        results.data_item(record, index, url=f"{base}/v1/images/{record.id}/content?variant={index}")
        for index in range(record.request.n)
    ]
    return json_reply(results.data_reply(record, items))


async def _stream(request: web.Request, job: JobHandle, partial_images: int, prefix: str) -> web.StreamResponse:
    asked = job.record.request
    common = {
        "created_at": int(job.record.created_at),
        "size": views.size_of(job.record),
        "output_format": asked.output_format,
        "background": "opaque",
        "quality": "auto",
    }
    with JobSubscription(job, previews=partial_images > 0, chunks=False) as follower:
        async with event_stream(request) as stream:
            sent = 0
            async for event in follower:
                due_at = _LAST_PREVIEW_PROGRESS * (sent + 1) / (partial_images + 1)
                if isinstance(event, PreviewEvent) and sent < partial_images and event.progress >= due_at:
                    shape = (asked.width, asked.height, asked.output_format)
                    picture = await asyncio.to_thread(pictures.enlarge, event.output.data, *shape)
                    partial = {"type": f"{prefix}.partial_image", "partial_image_index": sent}
                    await stream.send({**partial, "b64_json": picture, **common})
                    sent += 1
            await results.succeeded(job)
            for index in range(asked.n):
                output = results.inlined_output(inliner := Base64Json(), job, index)
                summary = views.summary_of(job.record) | views.own_to_output(job.record, index) | {"usage": _NO_TOKENS}
                done = {"type": f"{prefix}.completed", "b64_json": output, **common, **summary}
                await stream.send(done, inliner=inliner)
    return stream.response
