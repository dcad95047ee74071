"""Finds the engine that a request is for. A server of one model is simply a registry with one entry."""

import asyncio
from collections.abc import Sequence

from aiohttp import web

from stagepipe import logs, schema
from stagepipe.config.plan import Plan
from stagepipe.engine import Engine, JobHandle
from stagepipe.errors import UnavailableError
from stagepipe.gateway.callers import CALLER
from stagepipe.gateway.http_metrics import HttpMetrics
from stagepipe.gateway.lingering import ExpectedClients
from stagepipe.gateway.responses.replies import HttpError
from stagepipe.protocol.jobs import JobRecord
from stagepipe.protocol.request import Modality

_ANY_MODEL = ("", "default")
"""What SGLang's and vLLM-Omni's tools send when their user has named no model."""


def index_by_name(plans: Sequence[Plan]) -> dict[str, int]:
    """Two configs may load the same `model`. As a name, that then means the first, unless another is served as it."""
    owners: dict[str, int] = {}
    for index, plan in enumerate(plans):
        for name in (plan.served_name, *plan.config.aliases):
            if (owner := owners.setdefault(name, index)) != index:
                key = "served_name" if name == plan.served_name else "aliases"
                problem = f"{plans[owner].document.path} is also served as {schema.show(name)}; rename one of them"
                raise plan.document.error((key,), problem)
    for index, plan in enumerate(plans):
        owners.setdefault(plan.config.model or plan.served_name, index)
    return owners


class ModelRegistry:
    """Maps model names and job ids to engines."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.engines = engines
        self.names = [engine.plan.served_name for engine in engines]
        self.expected_clients = ExpectedClients()
        self.http_metrics = HttpMetrics()
        self.has_several = len(engines) > 1
        self.max_upload_bytes = max(engine.plan.config.limits.max_upload_bytes for engine in engines)
        self._index = index_by_name([engine.plan for engine in engines])

    def named(self, name: str | None) -> Engine:
        """With no name it is the first."""
        if name in _ANY_MODEL and name not in self._index:
            name = None
        if name is not None and name not in self._index:
            advice = (
                f"one of: {', '.join(self.names)}" if self.has_several else f"'{self.names[0]}' or leave the field out"
            )
            raise HttpError(
                404, "model_not_found", f"model: {schema.show(name)} is not served here; use {advice}", "model"
            )
        return self._chosen(self.engines[0 if name is None else self._index[name]])

    def selected(self, request: web.Request) -> Sequence[Engine]:
        """The one that `?model=` picks among several, or else all."""
        name = request.query.get("model")
        return [self.named(name)] if name and self.has_several else self.engines

    async def find_job(self, modality: Modality, job: str) -> tuple[Engine, JobHandle]:
        """The stores are searched side by side, so that none waits for another. Another tenant's job is not found."""
        engines = [engine for engine in self.engines if engine.jobs.is_active(job)] or self.engines
        searches = [asyncio.create_task(_search(engine, modality, job)) for engine in engines]
        trouble = None
        try:
            for search in asyncio.as_completed(searches):
                engine, found = await search
                if isinstance(found, UnavailableError):
                    trouble = trouble or found
                elif found and CALLER.get().may_see(found.record):
                    return self._chosen(self.engine_for(found.record, engine)), found
        finally:
            for task in searches:
                task.cancel()
        message = f"there is no {modality} {schema.show(job)}; it may have expired"
        raise trouble or HttpError(404, f"{modality}_not_found", message, "id")  # It may be in the store that failed.

    def engine_for(self, record: JobRecord, finder: Engine) -> Engine:
        """In a shared store, one model's engine finds the jobs of the others too."""
        database = finder.plan.config.store.database
        sharing = (one for one in self.engines if finder.is_shared and one.plan.config.store.database == database)
        return next((one for one in sharing if one.plan.served_name == record.model), finder)

    def maker_of(self, record: JobRecord, finder: Engine) -> Engine:
        """For a job that is made from another. In a shared store, only another server may have that one's model."""
        return self.named(record.model) if finder.is_shared else finder

    def _chosen(self, engine: Engine) -> Engine:
        if self.has_several:
            logs.MODEL.set(engine.plan.served_name)  # Each request has a task, and so a context, of its own.
        return engine


def unbroken(engines: Sequence[Engine]) -> Sequence[Engine]:
    """If every one is broken it returns them all, so that they can say what is wrong."""
    return [engine for engine in engines if not engine.fault] or engines


def require_all_ready(engines: Sequence[Engine]) -> Sequence[Engine]:
    """Returns those that are not broken, or raises for one of them that takes no jobs."""
    for engine in (chosen := unbroken(engines)):
        try:
            engine.require_ready()
        except UnavailableError as error:
            whose = f"{engine.plan.served_name}: " if len(engines) > 1 else ""
            raise UnavailableError(f"{whose}{error}", code=error.code) from None
    return chosen


async def _search(engine: Engine, modality: Modality, job: str) -> tuple[Engine, JobHandle | UnavailableError | None]:
    try:
        return engine, await engine.jobs.get(modality, job)
    except UnavailableError as error:
        return engine, error
