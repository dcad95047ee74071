"""Serves the /admin routes. Each change answers at once with the status, while workers start or drain."""

import dataclasses
import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import asdict

from stagepipe import schema
from stagepipe.admission.resolver import parse_fields
from stagepipe.engine import Card, DeviceList, Engine, Span, Status, devices_of
from stagepipe.errors import RequestError
from stagepipe.gateway.parsing.bodies import read_fields
from stagepipe.gateway.registry import ModelRegistry, require_all_ready
from stagepipe.gateway.responses import views
from stagepipe.gateway.responses.replies import json_reply, without_paths
from stagepipe.gateway.routes.route import Route, query_of
from stagepipe.planner.profile import Profile
from stagepipe.protocol.policies import MAX_REPLICAS
from stagepipe.protocol.tenants import TenantName, UsageTotals

_MAX_BODY_BYTES = 64 * 1024
_PROMPT_CHARS = 200
_Time = Annotated[str | None, Meta(description="Seconds since 1970, or ISO 8601. With no zone, that is in UTC.")]


class ScaleBody(Struct):
    """Asks for a number of replicas."""

    replicas: Annotated[int, Meta(ge=0, le=MAX_REPLICAS)]


class DrainBody(Struct):
    """Says whether a drained worker's card is cordoned too."""

    cordon: bool = False


class UsageQuery(Struct):
    """Picks a tenant and a span of time."""

    tenant: TenantName | None = None
    since: _Time = None
    until: _Time = None


class TenantUsage(UsageTotals, kw_only=True):
    """Adds up one tenant's ended jobs."""

    tenant: str


class UsageReport(UsageTotals, kw_only=True):
    """Adds up the jobs that were asked about, and gives the same for each tenant."""

    since: float | None
    until: float | None
    tenants: list[TenantUsage]


class RecentJob(Struct, kw_only=True):
    """Describes a job with its time on each worker."""

    id: str
    tenant: str
    prompt: str
    status: views.Status
    progress: int
    created_at: float
    ended_at: float | None
    eta_s: float | None
    error: str | None
    error_code: str | None
    timeline: list[Span]


class RecentJobList(Struct):
    """Lists the recent jobs, with the server's clock."""

    now: float
    jobs: list[RecentJob]


class StatusOfModel(Status, kw_only=True):
    """Gives one model's status on a server of several."""

    model: str
    models: list[str]


class AdminRoutes:
    """Handles the operators' routes, for the model that `?model=` names or else for the first."""

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def routes(self) -> list[Route]:
        status = StatusOfModel if self._models.has_several else Status
        routes = [
            Route("GET", "/admin/card", self.card, "Models, pools, capacity, health and costs", Card),
            Route("GET", "/admin/status", self.status, "Workers, queues and credits", status),
            Route("GET", "/admin/jobs", self.jobs, "Recent jobs, with their time on each worker", RecentJobList),
            Route("GET", "/admin/usage", self.usage, "Jobs, frames and device seconds", UsageReport, query=UsageQuery),
            Route("GET", "/admin/profile", self.profile, "Measured stage times, for the planner", Profile),
            Route("GET", "/admin/devices", self.devices, "Each card's memory and workers", DeviceList),
            Route("POST", "/admin/drain", self.drain_server, "Take no more jobs, and hand them over", status),
            Route("POST", "/admin/stages/{name}/scale", self.scale, "Set a pool's size", status, body=ScaleBody),
            Route("POST", "/admin/workers/{id}/drain", self.drain, "Replace a worker", status, body=DrainBody),
            Route("POST", "/admin/devices/{device}/cordon", self.cordon, "Start no worker on a card", status),
            Route("POST", "/admin/devices/{device}/uncordon", self.uncordon, "Use a card again", status),
        ]
        return [dataclasses.replace(route, takes_model=True) for route in routes]

    async def card(self, request: web.Request) -> web.Response:
        return json_reply(Card([engine.card() for engine in self._all_meant(request)]))

    async def status(self, request: web.Request) -> web.Response:
        await (engine := self._meant(request)).refresh_usage()
        return self._status_reply(engine)

    async def usage(self, request: web.Request) -> web.Response:
        query, found = query_of(request, UsageQuery), dict[str, UsageTotals]()
        since, until = _moment("since", query.since), _moment("until", query.until)
        for engine in self._all_meant(request):
            for name, totals in (await engine.usage.between(since, until)).items():
                if query.tenant in (None, name):
                    found[name] = found.get(name, UsageTotals()) + totals
        tenants = [TenantUsage(**asdict(totals), tenant=name) for name, totals in sorted(found.items())]
        total = sum(found.values(), UsageTotals())
        return json_reply(UsageReport(**asdict(total), since=since, until=until, tenants=tenants))

    async def jobs(self, request: web.Request) -> web.Response:
        engine = self._meant(request)
        jobs = [
            RecentJob(
                id=job.record.id,
                tenant=job.record.origin.tenant,
                prompt=job.record.request.prompt[:_PROMPT_CHARS],
                status=views.STATUS[job.record.state],
                progress=job.record.progress,
                created_at=job.record.created_at,
                ended_at=job.record.ended_at,
                eta_s=engine.jobs.eta_s(job.record),
                error=without_paths(job.record.failure.message) if job.record.failure else None,
                error_code=job.record.failure.code if job.record.failure else None,
                timeline=list(timeline.spans),
            )
            for job, timeline in engine.jobs.recent()
        ]
        return json_reply(RecentJobList(time.time(), jobs))

    async def devices(self, request: web.Request) -> web.Response:
        return json_reply(devices_of([engine.snapshot() for engine in self._all_meant(request)]))

    async def profile(self, request: web.Request) -> web.Response:
        return json_reply(self._meant(request).profile())

    async def scale(self, request: web.Request) -> web.Response:
        engine, body = self._meant(request), await _body(request, ScaleBody)
        await engine.scale(request.match_info["name"], body.replicas)
        return self._status_reply(engine)

    async def drain_server(self, request: web.Request) -> web.Response:
        for engine in (engines := self._all_meant(request)):
            engine.drain()
        return self._status_reply(engines[0])

    async def drain(self, request: web.Request) -> web.Response:
        engine, body = self._meant(request), await _body(request, DrainBody)
        await engine.drain_worker(request.match_info["id"], body.cordon)
        return self._status_reply(engine)

    async def cordon(self, request: web.Request, is_cordoned: bool = True) -> web.Response:
        """A bad card is bad for every pipeline."""
        engines = require_all_ready(self._all_meant(request))
        for engine in engines:
            await engine.cordon(request.match_info["device"], is_cordoned)
        return self._status_reply(engines[0])

    async def uncordon(self, request: web.Request) -> web.Response:
        return await self.cordon(request, is_cordoned=False)

    def _meant(self, request: web.Request) -> Engine:
        """Even a server of one model checks the name, so that a change meant for another is not made to it."""
        return self._models.named(request.query.get("model") or None)

    def _all_meant(self, request: web.Request) -> Sequence[Engine]:
        return [self._meant(request)] if request.query.get("model") else self._models.engines

    def _status_reply(self, engine: Engine) -> web.Response:
        status = engine.status()
        if self._models.has_several:
            status = StatusOfModel(**asdict(status), model=engine.plan.served_name, models=self._models.names)
        return json_reply(status)


def _moment(name: str, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        if re.fullmatch(r"[0-9]{1,12}(\.[0-9]*)?", text):
            return float(text)
        moment = datetime.fromisoformat(re.sub(r"(?<=:\d\d) (?=\d\d:?\d\d$)", "+", text))  # A URL's + is a space.
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        message = f"{name}: expected seconds since 1970 or a date such as 2030-01-31, got {schema.show(text)}"
        raise RequestError(message, param=name) from None


async def _body(request: web.Request, cls: type[schema.T]) -> schema.T:
    return parse_fields(cls, await read_fields(request, _MAX_BODY_BYTES))
