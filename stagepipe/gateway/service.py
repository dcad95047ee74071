"""Routes about the server itself: models, probes and status."""

import msgspec
from aiohttp import web

from stagepipe.engine.engine import Engine
from stagepipe.engine.status import health_of, status_of
from stagepipe.gateway.fields import require_model
from stagepipe.gateway.replies import HttpError, json_reply


class Service:
    def __init__(self, engine: Engine, on_loopback: bool) -> None:
        self._engine = engine
        self._on_loopback = on_loopback

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self.models),
            web.get("/v1/models/{id:.+}", self.model),
            web.get("/health", self.health),
            web.get("/ready", self.ready),
            web.get("/liveness", self.liveness),
            web.get("/admin/status", self.status),
        ]

    async def models(self, request: web.Request) -> web.Response:
        return json_reply({"object": "list", "data": [self._model_card()]})

    async def model(self, request: web.Request) -> web.Response:
        require_model(request.match_info["id"], self._engine.plan)
        return json_reply(self._model_card())

    async def health(self, request: web.Request) -> web.Response:
        health = health_of(self._engine)
        if health.status in ("healthy", "degraded"):
            return json_reply(health)
        return json_reply(health, 503, {"Retry-After": "5"})

    async def ready(self, request: web.Request) -> web.Response:
        self._engine.require_ready()
        return json_reply({"status": "ready"})

    async def liveness(self, request: web.Request) -> web.Response:
        if fault := self._engine.vitals.fault:
            raise HttpError(503, "internal_error", f"the server is broken: {fault}", headers={"Retry-After": "5"})
        return json_reply({"status": "alive"})

    async def status(self, request: web.Request) -> web.Response:
        if not self._on_loopback:
            raise HttpError(403, "admin_disabled", "/admin is served only while the gateway listens on loopback")
        return json_reply(status_of(self._engine))

    def _model_card(self) -> dict[str, object]:
        engine, model = self._engine, self._engine.orchestrator.model
        card: dict[str, object] = {
            "id": engine.plan.served_name,
            "object": "model",
            "created": int(engine.created_at),
            "owned_by": "stagepipe",
            "limits": msgspec.to_builtins(engine.plan.config.limits),
        }
        if model:
            card |= {"tasks": model.admission.rules.tasks, "defaults": model.admission.defaults}
        return card
