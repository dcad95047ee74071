"""Defines what a batch needs of the place where its jobs run, and runs them in pools of its own."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any, Protocol, Self

from msgspec.structs import replace

from stagepipe.cli.api_client import ModelListing
from stagepipe.cli.outputs import JobOutputs, modality_of
from stagepipe.config.plan import Plan
from stagepipe.engine import Engine, Submission, running_engine
from stagepipe.errors import QueueFullError, RequestError
from stagepipe.gateway.parsing import schemas
from stagepipe.gateway.parsing.budget import BodyBudget, BodyBuffer
from stagepipe.gateway.parsing.fields import parse_request
from stagepipe.gateway.registry import ModelRegistry, index_by_name
from stagepipe.gateway.responses.replies import HttpError
from stagepipe.logs import LogSettings
from stagepipe.schema import show

_BODIES: dict[str, type[schemas.GenerationBody]] = {"video": schemas.VideoBody, "audio": schemas.AudioBody}


class Maker(Protocol):
    """Runs jobs. It raises RequestError or JobError for one job, and any other error if no job can be run."""

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *exception: object) -> None: ...

    async def served_name(self, model: str | None) -> str: ...

    async def describe(self, model: str | None) -> ModelListing: ...

    async def make(self, fields: Mapping[str, Any], key: str | None) -> JobOutputs: ...


class OwnPools:
    """Runs jobs in this process's own pools, which it starts only when they are needed."""

    def __init__(self, plan: Plan, logs: LogSettings) -> None:
        self._plan, self._logs = plan, logs
        self._names = {None, "default", *index_by_name([plan])}
        self._exits = contextlib.AsyncExitStack()
        self._starting = asyncio.Lock()
        self._engine: Engine | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._exits.aclose()

    async def served_name(self, model: str | None) -> str:
        if model not in self._names:
            raise RequestError(f"model: {show(model)} is not the config's, which is '{self._plan.served_name}'")
        return self._plan.served_name

    async def describe(self, model: str | None) -> ModelListing:
        admission = (await self._started()).require_ready().admission
        return ModelListing(self._plan.served_name, admission.modalities, dict(admission.rules.arguments))

    async def make(self, fields: Mapping[str, Any], key: str | None) -> JobOutputs:
        """Nothing is stored, so a job ends with this process and `key` has no use."""
        engine = await self._started()
        while True:
            try:
                async with engine.jobs.blocking(await self._submission(engine, dict(fields))) as job:
                    return JobOutputs.of(await job.result())
            except QueueFullError as error:
                await asyncio.sleep(error.retry_after_s)

    async def _started(self) -> Engine:
        async with self._starting:
            if self._engine is None:
                self._engine = await self._exits.enter_async_context(running_engine(self._plan, self._logs))
                self._budget = BodyBudget(self._plan.config.http, self._engine.scratch_folder)
        return self._engine

    async def _submission(self, engine: Engine, fields: dict[str, Any]) -> Submission:
        """The gateway's parser reads the row, so that it means here what it would mean to a server."""
        modality = modality_of(fields, engine.require_ready().admission.modalities)
        fields.pop("modality", None)
        cls = _BODIES.get(modality, schemas.ImageBody)
        if modality == "video" and "extend" in fields and "video" not in fields:
            cls, fields["video"] = schemas.VideoExtensionBody, fields.pop("extend")
        try:
            with contextlib.closing(BodyBuffer(self._budget)) as buffer:
                submission = (await parse_request(fields, cls, ModelRegistry([engine]), buffer)).submission
        except HttpError as error:
            raise RequestError(str(error), code=error.code) from None
        submission.request = replace(submission.request, modality=modality)
        return submission
