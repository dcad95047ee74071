"""Routes about the server itself: its model, its probes and its metrics."""

from typing import Any, Literal

from aiohttp import web
from msgspec import Struct
from prometheus_client import disable_created_metrics, generate_latest
from prometheus_client.registry import Collector

from stagepipe.admission.arguments import declared_arguments
from stagepipe.engine.engine import Engine
from stagepipe.engine.telemetry.gauges import Gauges
from stagepipe.engine.telemetry.status import Health, health_of
from stagepipe.errors import UnavailableError
from stagepipe.gateway.parsing.fields import require_model
from stagepipe.gateway.responses.replies import json_reply, without_paths
from stagepipe.gateway.routes.route import Route
from stagepipe.protocol.request import Limits, Modality
from stagepipe.protocol.rules import Argument


class Model(Struct, kw_only=True):
    """The fields from `tasks` to `samplers` are empty until the workers have described the model."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "stagepipe"
    tasks: tuple[str, ...] = ()
    modalities: tuple[Modality, ...] = ()
    makes_sound: bool = False
    max_audio_length: float | None = None
    defaults: dict[str, Any] = {}
    arguments: dict[str, Argument] = {}
    samplers: tuple[str, ...] = ()
    loras: list[str]
    limits: Limits


class ModelList(Struct):
    data: list[Model]
    object: Literal["list"] = "list"


class Probe(Struct):
    status: Literal["ready", "alive"]


class ServiceRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        disable_created_metrics()
        engine.metrics.registry.register(Gauges(engine))

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/models", self.models, "List the served models", ModelList),
            Route("GET", "/v1/models/{id:.+}", self.model, "A served model, by name or alias", Model),
            Route("GET", "/health", self.health, "The state of each stage", Health),
            Route("GET", "/ready", self.ready, "Whether jobs are accepted", Probe),
            Route("GET", "/liveness", self.liveness, "Whether the orchestrator runs", Probe),
            Route("GET", "/metrics", self.metrics, "Prometheus metrics", media_types=["text/plain"]),
        ]

    async def models(self, request: web.Request) -> web.Response:
        return json_reply(ModelList([model_of(self._engine)]))

    async def model(self, request: web.Request) -> web.Response:
        require_model(request.match_info["id"], self._engine.plan)
        return json_reply(model_of(self._engine))

    async def health(self, request: web.Request) -> web.Response:
        return health_reply(public_health(self._engine))

    async def ready(self, request: web.Request) -> web.Response:
        self._engine.require_ready()
        return json_reply(Probe("ready"))

    async def liveness(self, request: web.Request) -> web.Response:
        if fault := self._engine.supervisor.fault:
            raise UnavailableError(f"the server is broken: {fault}", code="internal_error")
        return json_reply(Probe("alive"))

    async def metrics(self, request: web.Request) -> web.Response:
        return metrics_reply(self._engine.metrics.registry)


def model_of(engine: Engine) -> Model:
    plan, served = engine.plan, engine.orchestrator.model
    model = Model(
        id=plan.served_name, created=int(engine.created_at), loras=plan.loras.names, limits=plan.config.limits
    )
    if served:
        admission, rules = served.admission, served.admission.rules
        model.tasks, model.modalities, model.samplers = rules.tasks, admission.modalities, rules.samplers
        model.makes_sound, model.arguments = rules.makes_sound, declared_arguments(rules)
        model.max_audio_length = admission.max_audio_length if "audio" in admission.modalities else None
        # A default adapter may be given by its path.
        model.defaults = {name: value for name, value in admission.defaults.items() if name != "lora"}
    return model


def public_health(engine: Engine) -> Health:
    health = health_of(engine)
    health.detail = health.detail and without_paths(health.detail)
    for stage in health.stages:
        stage.last_error = stage.last_error and without_paths(stage.last_error)
    return health


def health_reply(health: Health) -> web.Response:
    if health.status in ("healthy", "degraded"):
        return json_reply(health)
    return json_reply(health, 503, {"Retry-After": "5"})


def metrics_reply(metrics: Collector) -> web.Response:
    text = generate_latest(metrics)
    return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
