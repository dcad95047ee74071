"""Runs one of Dynamo's image or video requests as a job."""

import asyncio
import base64
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

from dynamo.llm import HttpError as DynamoError
from dynamo.llm.exceptions import InvalidArgument
from dynamo.runtime import Context

from stagepipe.engine import Engine, JobHandle, Submission
from stagepipe.errors import RequestError, UnavailableError
from stagepipe.gateway.parsing.budget import BodyBudget, BodyBuffer
from stagepipe.gateway.parsing.fields import parse_request
from stagepipe.gateway.parsing.schemas import GenerationBody, ImageBody, VideoBody
from stagepipe.gateway.registry import ModelRegistry
from stagepipe.gateway.responses import results
from stagepipe.gateway.responses.replies import HttpError, http_error
from stagepipe.protocol.request import Modality

logger = logging.getLogger(__name__)

_SCHEMAS: dict[Modality, type[GenerationBody]] = {"image": ImageBody, "video": VideoBody}


class GenerationEndpoint:
    """Answers one Dynamo endpoint, for images or for videos."""

    def __init__(self, engine: Engine, modality: Modality) -> None:
        self._engine = engine
        self._models = ModelRegistry([engine])
        self._budget = BodyBudget(engine.plan.config.http, engine.scratch_folder)
        self._schema = _SCHEMAS[modality]

    async def generate(self, request: dict[str, Any], context: Context) -> AsyncIterator[dict[str, Any]]:
        """Dynamo calls this. As with any caller that waits, the job lasts only as long as the request."""
        try:
            async with self._engine.jobs.blocking(await self._submission(request)) as job:
                await self._wait(job, context)
                if context.is_stopped():
                    return
                reply = await asyncio.to_thread(_reply_of, await results.succeeded(job))
        except (HttpError, RequestError, UnavailableError) as error:
            refusal = http_error(error)
            message = refusal.detail().message  # The front end shows only that of an InvalidArgument.
            raise (
                InvalidArgument(message) if refusal.status == 400 else DynamoError(refusal.status, message)
            ) from None
        if warnings := job.record.warnings:  # Dynamo's replies have no place for them.
            logger.warning("; ".join(warnings), extra={"job": job.record.id})
        yield reply

    async def _submission(self, request: dict[str, Any]) -> Submission:
        """Dynamo puts the sampling fields that it knows in `nvext`, and those that it does not in `extra_args`."""
        fields = dict(request)
        known, others = fields.pop("nvext", None) or {}, fields.pop("extra_args", None) or {}
        known.pop("annotations", None)
        fields = others.get("media_passthrough", {}) | known | fields
        if fields.pop("response_format", None) not in (None, "b64_json"):
            raise RequestError("response_format: through Dynamo, a result comes as b64_json", param="response_format")
        with contextlib.closing(BodyBuffer(self._budget)) as buffer:
            parsed = await parse_request(fields, self._schema, self._models, buffer)
        results.refuse_trajectory(parsed.submission.request)
        return parsed.submission

    async def _wait(self, job: JobHandle, context: Context) -> None:
        either = [asyncio.create_task(job.wait()), context.async_killed_or_stopped()]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for waiting in either:
                waiting.cancel()


def _reply_of(job: JobHandle) -> dict[str, Any]:
    record, asked = job.record, job.record.request
    paths = [job.path_of(record.file_name("output", index)) for index in range(asked.n)]
    data = [
        {"output_format": asked.output_format, "b64_json": base64.b64encode(p.read_bytes()).decode()} for p in paths
    ]
    reply = {"created": int(record.created_at), "data": data}
    if asked.modality == "image":
        return reply
    state = {"status": "completed", "progress": 100, "inference_time_s": record.usage.inference_time_s}
    return reply | {"id": record.id, "object": "video", "model": record.model, **state}
