"""What a server of several models answers when a request names none of them."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec.structs import replace

from stagepipe.engine.engine import Engine
from stagepipe.engine.telemetry.card import Card, card_of
from stagepipe.engine.telemetry.gauges import ByModel
from stagepipe.engine.telemetry.status import Health, HealthState, StageHealth, Status
from stagepipe.errors import UnavailableError
from stagepipe.gateway.registry import ModelRegistry
from stagepipe.gateway.responses.replies import json_reply
from stagepipe.gateway.routes import service
from stagepipe.gateway.routes.route import Route, query_of
from stagepipe.gateway.routes.videos import ListQuery

Handlers = Mapping[Engine, Handler]


class StatusOfModel(Status, kw_only=True):
    model: str
    models: list[str]


class HealthOfModels(Health, kw_only=True):
    """Stages are named MODEL/STAGE."""

    models: dict[str, HealthState] = msgspec.field(default_factory=dict)


class Overview:
    def __init__(self, models: ModelRegistry) -> None:
        self._engines = models.engines
        self._names = models.names
        self._metrics = ByModel(models.engines)

    def route_for(self, route: Route, handlers: Handlers) -> Route:
        """A route that has no answer for all the models gives that of the first."""
        of_all: dict[str, Handler] = {
            "/v1/videos": partial(self._videos, handlers),
            "/v1/models": self._models,
            "/health": self._health,
            "/ready": self._ready,
            "/liveness": partial(self._liveness, handlers),
            "/metrics": self._scrape,
            "/admin/card": self._card,
            "/admin/devices/{device}/cordon": partial(self._change_all, handlers),
            "/admin/devices/{device}/uncordon": partial(self._change_all, handlers),
        }
        reply = HealthOfModels if route.reply is Health else route.reply
        return dataclasses.replace(route, handler=of_all.get(route.path, handlers[self._engines[0]]), reply=reply)

    def naming(self, engine: Engine, handler: Handler) -> Handler:
        """For a handler that answers with a status."""

        async def handle(request: web.Request) -> web.Response:
            names = {"model": engine.plan.served_name, "models": self._names}
            return json_reply(names | _json_of(await handler(request)))

        return handle

    @property
    def _unbroken(self) -> list[Engine]:
        """Or all of them, so that they can say what is wrong."""
        return [engine for engine in self._engines if not engine.supervisor.fault] or list(self._engines)

    async def _videos(self, handlers: Handlers, request: web.Request) -> web.Response:
        """Ids sort by age in every pipeline, so one cursor serves them all."""
        query = query_of(request, ListQuery)
        pages = [_json_of(await handler(request)) for handler in handlers.values()]
        found = [video for page in pages for video in page["data"]]
        data = sorted(found, key=lambda video: video["id"], reverse=query.order == "desc")[: query.limit]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        has_more = len(found) > len(data) or any(page["has_more"] for page in pages)
        return json_reply(pages[0] | {"data": data, "first_id": first, "last_id": last, "has_more": has_more})

    async def _models(self, request: web.Request) -> web.Response:
        return json_reply(service.ModelList([service.model_of(engine) for engine in self._engines]))

    async def _health(self, request: web.Request) -> web.Response:
        each = dict(zip(self._names, map(service.public_health, self._engines), strict=True))
        ailing = [f"{name}: {one.detail or one.status}" for name, one in each.items() if one.status != "healthy"]
        health = HealthOfModels(
            status=_overall({one.status for one in each.values()}),
            in_flight=sum(one.in_flight for one in each.values()),
            queue_depth=sum(one.queue_depth for one in each.values()),
            stages=[stage for name, one in each.items() for stage in _stages_of(name, one)],
            detail="; ".join(ailing) or None,
            models={name: one.status for name, one in each.items()},
        )
        return service.health_reply(health)

    async def _ready(self, request: web.Request) -> web.Response:
        """It waits for a model that is loading, or an upgrade would send that model's traffic here too soon."""
        for engine in self._unbroken:
            _require_ready(engine)
        return json_reply(service.Probe("ready"))

    async def _liveness(self, handlers: Handlers, request: web.Request) -> web.StreamResponse:
        return await handlers[self._unbroken[0]](request)

    async def _scrape(self, request: web.Request) -> web.Response:
        return service.metrics_reply(self._metrics)

    async def _card(self, request: web.Request) -> web.Response:
        return json_reply(Card([card_of(engine) for engine in self._engines]))

    async def _change_all(self, handlers: Handlers, request: web.Request) -> web.StreamResponse:
        """A bad card is bad for every pipeline."""
        for engine in self._unbroken:
            _require_ready(engine)
        replies = [await handlers[engine](request) for engine in self._unbroken]
        return replies[0]


def _stages_of(model: str, health: Health) -> Iterator[StageHealth]:
    for stage in health.stages:
        is_stuck = health.status == "unhealthy" and stage.status == "starting"  # It must not pass for one that loads.
        yield replace(stage, name=f"{model}/{stage.name}", last_error=health.detail if is_stuck else stage.last_error)


def _overall(states: set[HealthState]) -> HealthState:
    if len(states) == 1:
        return states.pop()
    return "stopping" if "stopping" in states else "starting" if "starting" in states else "degraded"


def _require_ready(engine: Engine) -> None:
    try:
        engine.require_ready()
    except UnavailableError as error:
        raise UnavailableError(f"{engine.plan.served_name}: {error}", code=error.code) from None


def _json_of(reply: web.StreamResponse) -> dict[str, Any]:
    assert isinstance(reply, web.Response) and isinstance(reply.body, bytes)
    return msgspec.json.decode(reply.body, type=dict[str, Any])
