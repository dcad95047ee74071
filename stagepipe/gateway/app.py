"""Builds the HTTP application from the route groups."""

from aiohttp import web

from stagepipe.gateway import callers
from stagepipe.gateway.access import AccessControl
from stagepipe.gateway.connections import ConnectionLimiter
from stagepipe.gateway.page import Page
from stagepipe.gateway.parsing.budget import BodyBudget
from stagepipe.gateway.registry import ModelRegistry
from stagepipe.gateway.responses import replies
from stagepipe.gateway.routes import openapi
from stagepipe.gateway.routes.admin import AdminRoutes
from stagepipe.gateway.routes.audio import AudioRoutes
from stagepipe.gateway.routes.chat import ChatRoutes
from stagepipe.gateway.routes.images import ImageRoutes
from stagepipe.gateway.routes.jobs import JobRoutes
from stagepipe.gateway.routes.service import ServiceRoutes
from stagepipe.gateway.routes.videos import VideoRoutes

_ROUTE_GROUPS = (VideoRoutes, ImageRoutes, AudioRoutes, JobRoutes, ChatRoutes, ServiceRoutes, AdminRoutes)


def build_app(models: ModelRegistry, access: AccessControl, connections: ConnectionLimiter) -> web.Application:
    budget = BodyBudget(connections.settings, models.engines[0].scratch_folder)
    app = web.Application(
        middlewares=[
            models.http_metrics.count,
            connections.admit,
            replies.errors_as_json,
            callers.follow,
            access.check,
            budget.lend,
        ]
    )
    app.on_response_prepare.extend([callers.add_request_id, access.add_cors_headers])
    routes = [route for group in _ROUTE_GROUPS for route in group(models).routes()]
    contract = openapi.document(routes, models.has_several)

    async def publish_contract(request: web.Request) -> web.Response:
        return replies.json_reply(contract)

    app.add_routes([web.route(route.method, route.path, route.handler, expect_handler=_defer) for route in routes])
    app.add_routes([web.get("/openapi.json", publish_contract), *Page().routes()])
    return app


async def _defer(request: web.Request) -> None:
    """A client that asks is told to go on only once its key and its body's length have been checked."""
