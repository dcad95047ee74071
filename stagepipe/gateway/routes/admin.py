"""The /admin routes. Each change answers at once with the status, while workers start or drain."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Annotated, Any, ParamSpec

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Meta, Struct

from stagepipe import schema
from stagepipe.admission.resolver import parse_fields
from stagepipe.engine.engine import Engine
from stagepipe.engine.jobs.recent import Span
from stagepipe.engine.telemetry.card import Card, card_of
from stagepipe.engine.telemetry.profile import profile_of
from stagepipe.engine.telemetry.status import Status, status_of
from stagepipe.gateway.parsing.bodies import read_fields
from stagepipe.gateway.parsing.fields import require_model
from stagepipe.gateway.responses import views
from stagepipe.gateway.responses.replies import json_reply, without_paths
from stagepipe.gateway.routes.route import Route
from stagepipe.planner.profile import Profile
from stagepipe.protocol.policies import MAX_REPLICAS

P = ParamSpec("P")

_MAX_BODY_BYTES = 64 * 1024
_PROMPT_CHARS = 200


class ScaleBody(Struct):
    replicas: Annotated[int, Meta(ge=0, le=MAX_REPLICAS)]


class DrainBody(Struct):
    cordon: bool = False


class RecentJob(Struct, kw_only=True):
    id: str
    prompt: str
    status: views.Status
    progress: int
    created_at: float
    ended_at: float | None
    eta_s: float | None
    error: str | None
    timeline: list[Span]


class RecentJobList(Struct):
    now: float
    jobs: list[RecentJob]


class AdminRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def routes(self) -> list[Route]:
        routes = [
            Route("GET", "/admin/card", self.card, "Models, pools, capacity, health and costs", Card),
            Route("GET", "/admin/status", self.status, "Workers, queues and credits", Status),
            Route("GET", "/admin/jobs", self.jobs, "Recent jobs, with their time on each worker", RecentJobList),
            Route("GET", "/admin/profile", self.profile, "Measured stage times, for the planner", Profile),
            Route("POST", "/admin/stages/{name}/scale", self.scale, "Set a pool's size", Status, body=ScaleBody),
            Route("POST", "/admin/workers/{id}/drain", self.drain, "Replace a worker", Status, body=DrainBody),
            Route("POST", "/admin/devices/{device}/cordon", self.cordon, "Start no worker on a card", Status),
            Route("POST", "/admin/devices/{device}/uncordon", self.uncordon, "Use a card again", Status),
        ]
        return [dataclasses.replace(route, handler=partial(self._if_meant, route.handler)) for route in routes]

    async def card(self, request: web.Request) -> web.Response:
        return json_reply(Card([card_of(self._engine)]))

    async def status(self, request: web.Request) -> web.Response:
        return json_reply(status_of(self._engine))

    async def jobs(self, request: web.Request) -> web.Response:
        jobs = [
            RecentJob(
                id=job.record.id,
                prompt=job.record.request.prompt[:_PROMPT_CHARS],
                status=views.STATUS[job.record.state],
                progress=job.record.progress,
                created_at=job.record.created_at,
                ended_at=job.record.ended_at,
                eta_s=self._engine.estimates.eta_s(job.record),
                error=without_paths(job.record.failure.message) if job.record.failure else None,
                timeline=list(timeline.spans),
            )
            for job, timeline in self._engine.live.recent.newest_first()
        ]
        return json_reply(RecentJobList(time.time(), jobs))

    async def profile(self, request: web.Request) -> web.Response:
        return json_reply(profile_of(self._engine))

    async def scale(self, request: web.Request) -> web.Response:
        body = await _body(request, ScaleBody)
        return await self._change(self._engine.scaling.scale, request.match_info["name"], body.replicas)

    async def drain(self, request: web.Request) -> web.Response:
        body = await _body(request, DrainBody)
        return await self._change(self._engine.scaling.drain, request.match_info["id"], body.cordon)

    async def cordon(self, request: web.Request) -> web.Response:
        return await self._change(self._engine.scaling.cordon, request.match_info["device"], True)

    async def uncordon(self, request: web.Request) -> web.Response:
        return await self._change(self._engine.scaling.cordon, request.match_info["device"], False)

    async def _if_meant(self, handler: Handler, request: web.Request) -> web.StreamResponse:
        """A change that is meant for another model must not be made to this one."""
        if name := request.query.get("model"):
            require_model(name, self._engine.plan)
        return await handler(request)

    async def _change(
        self, change: Callable[P, Coroutine[Any, Any, None]], *args: P.args, **kwargs: P.kwargs
    ) -> web.Response:
        self._engine.require_ready()
        await asyncio.shield(self._engine.supervisor.run_to_end(change(*args, **kwargs)))
        return json_reply(status_of(self._engine))


async def _body(request: web.Request, cls: type[schema.T]) -> schema.T:
    return parse_fields(cls, await read_fields(request, _MAX_BODY_BYTES))
