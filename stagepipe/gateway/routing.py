"""Makes one set of routes out of those of several pipelines. With one pipeline, none of this runs."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Struct

from stagepipe import logs
from stagepipe.admission.resolver import parse_fields
from stagepipe.engine.engine import Engine
from stagepipe.engine.telemetry.status import Status
from stagepipe.gateway.overview import Handlers, Overview, StatusOfModel
from stagepipe.gateway.parsing.bodies import peek_at_fields
from stagepipe.gateway.parsing.fields import flatten_fields
from stagepipe.gateway.registry import ModelRegistry
from stagepipe.gateway.routes.route import Route


class _Named(Struct):
    model: str | None = None


def merged_routes(engines: Sequence[Engine], routes_of: Callable[[Engine], list[Route]]) -> list[Route]:
    router = _Router(ModelRegistry(engines))
    return [
        router.merge(twins[0], {engine: _logged(engine, r.handler) for engine, r in zip(engines, twins, strict=True)})
        for twins in zip(*map(routes_of, engines), strict=True)
    ]


def _logged(engine: Engine, handler: Handler) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        logs.MODEL.set(engine.plan.served_name)  # Each request has a task, and so a context, of its own.
        return await handler(request)

    return handle


class _Router:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models
        self._overview = Overview(models)
        self._largest_body = max(engine.plan.config.limits.max_upload_bytes for engine in models.engines)

    def merge(self, route: Route, handlers: Handlers) -> Route:
        if route.path.startswith("/v1/models/"):
            return dataclasses.replace(route, handler=partial(self._by_path, handlers))
        if route.path.startswith("/v1/") and "{id}" in route.path:
            return dataclasses.replace(route, handler=partial(self._by_job, handlers))
        if route.path.startswith("/v1/") and route.body:
            return dataclasses.replace(route, handler=partial(self._by_body, handlers))
        if route.reply is Status:
            route = dataclasses.replace(route, reply=StatusOfModel)
            handlers = {engine: self._overview.naming(engine, handler) for engine, handler in handlers.items()}
        of_all = self._overview.route_for(route, handlers)
        handler = partial(self._by_query, handlers, of_all.handler)
        return dataclasses.replace(of_all, handler=handler, takes_model=True)

    async def _by_path(self, handlers: Handlers, request: web.Request) -> web.StreamResponse:
        return await handlers[self._models.named(request.match_info["id"])](request)

    async def _by_job(self, handlers: Handlers, request: web.Request) -> web.StreamResponse:
        return await handlers[await self._models.holding(request.match_info["id"])](request)

    async def _by_body(self, handlers: Handlers, request: web.Request) -> web.StreamResponse:
        fields = flatten_fields(await peek_at_fields(request, self._largest_body), [])
        name = parse_fields(_Named, {"model": fields.get("model")}).model
        return await handlers[self._models.named(name)](request)

    async def _by_query(self, handlers: Handlers, otherwise: Handler, request: web.Request) -> web.StreamResponse:
        name = request.query.get("model")
        return await (handlers[self._models.named(name)] if name else otherwise)(request)
