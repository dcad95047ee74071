"""Builds the HTTP application from the route groups."""

from collections.abc import Sequence

from aiohttp import web

from stagepipe.engine import Engine
from stagepipe.gateway.access import AccessControl
from stagepipe.gateway.page import Page
from stagepipe.gateway.registry import ModelRegistry
from stagepipe.gateway.responses import replies
from stagepipe.gateway.routes import openapi
from stagepipe.gateway.routes.admin import AdminRoutes
from stagepipe.gateway.routes.audio import AudioRoutes
from stagepipe.gateway.routes.chat import ChatRoutes
from stagepipe.gateway.routes.images import ImageRoutes
from stagepipe.gateway.routes.service import ServiceRoutes
from stagepipe.gateway.routes.videos import VideoRoutes

_ROUTE_GROUPS = (VideoRoutes, ImageRoutes, AudioRoutes, ChatRoutes, ServiceRoutes, AdminRoutes)


def build_app(engines: Sequence[Engine], access: AccessControl) -> web.Application:
    models = ModelRegistry(engines)
    app = web.Application(middlewares=[replies.errors_as_json, access.check])
    app.on_response_prepare.extend([replies.add_request_id, access.add_cors_headers])
    routes = [route for group in _ROUTE_GROUPS for route in group(models).routes()]
    contract = openapi.document(routes, models.has_several)

    async def publish_contract(request: web.Request) -> web.Response:
        return replies.json_reply(contract)

    app.add_routes([web.route(route.method, route.path, route.handler) for route in routes])
    app.add_routes([web.get("/openapi.json", publish_contract), *Page().routes()])
    return app
