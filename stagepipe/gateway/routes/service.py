"""Serves the routes about the server itself: its models, its probes and its metrics."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from aiohttp import web
from msgspec import Struct, field, to_builtins
from msgspec.structs import replace

from stagepipe.admission.arguments import declared_arguments
from stagepipe.admission.inputs import modes_of
from stagepipe.engine import Engine, Health, HealthState, StageHealth, metrics_of
from stagepipe.errors import UnavailableError
from stagepipe.gateway.callers import CALLER
from stagepipe.gateway.registry import ModelRegistry, require_all_ready, unbroken
from stagepipe.gateway.responses.replies import json_reply, without_paths
from stagepipe.gateway.routes.route import Route
from stagepipe.protocol.request import InputKind, Limits, Modality
from stagepipe.protocol.rules import Argument
from stagepipe.protocol.servers import VERSION


class ModelInputs(Struct):
    """Describes one combination of input files that a model takes."""

    needs: tuple[InputKind, ...]
    may_have: tuple[InputKind, ...]
    max_images: int
    defaults: dict[str, Any]
    """The model's own, where they differ for these inputs."""


class Model(Struct, kw_only=True):
    """Describes a served model. The fields from `tasks` to `samplers` are empty until its workers have done so."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "stagepipe"
    version: str = VERSION
    """Of stagepipe."""
    weights: str | None = None
    tasks: tuple[str, ...] = ()
    modalities: tuple[Modality, ...] = ()
    inputs: tuple[ModelInputs, ...] = ()
    makes_sound: bool = False
    max_audio_length: float | None = None
    defaults: dict[str, Any] = {}
    arguments: dict[str, Argument] = {}
    optional_fields: tuple[str, ...] = ()
    """The fields that only some models take, and that this one takes although they have no default."""
    samplers: tuple[str, ...] = ()
    loras: list[str]
    limits: Limits


class ModelList(Struct):
    """Lists the served models."""

    data: list[Model]
    object: Literal["list"] = "list"


class ModelInfo(Struct):
    """Names a served model, as SGLang's tools expect. `model_path` is its served name, and never a path."""

    model_path: str


class Probe(Struct):
    """Answers a probe that has passed."""

    status: Literal["ready", "alive"]


class HealthOfModels(Health, kw_only=True):
    """Gives the health of several models together. Stages are named MODEL/STAGE."""

    models: dict[str, HealthState] = field(default_factory=dict)


class ServiceRoutes:
    """Handles the model list, the probes and the metrics, for the model that `?model=` names or for all."""

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def routes(self) -> list[Route]:
        health = HealthOfModels if self._models.has_several else Health
        return [
            Route("GET", "/v1/models", self.models, "List the served models", ModelList, takes_model=True),
            Route("GET", "/v1/models/{id:.+}", self.model, "A served model, by name or alias", Model),
            Route("GET", "/v1/model_info", self.model_info, "A model's name, for SGLang", ModelInfo, takes_model=True),
            Route("GET", "/health", self.health, "The state of each stage", health, takes_model=True),
            Route("GET", "/ready", self.ready, "Whether jobs are accepted", Probe, takes_model=True),
            Route("GET", "/liveness", self.liveness, "Whether the orchestrator runs", Probe, takes_model=True),
            Route("GET", "/metrics", self.metrics, "Prometheus metrics", media_types=["text/plain"], takes_model=True),
        ]

    async def models(self, request: web.Request) -> web.Response:
        return json_reply(ModelList([model_of(engine) for engine in self._models.selected(request)]))

    async def model(self, request: web.Request) -> web.Response:
        return json_reply(model_of(self._models.named(request.match_info["id"])))

    async def model_info(self, request: web.Request) -> web.Response:
        return json_reply(ModelInfo(self._models.selected(request)[0].plan.served_name))

    async def health(self, request: web.Request) -> web.Response:
        each = {engine.plan.served_name: _public_health(engine) for engine in self._models.selected(request)}
        health = _combined_health(each) if len(each) > 1 else each.popitem()[1]
        if health.status in ("healthy", "degraded"):
            return json_reply(health)
        return json_reply(health, 503, {"Retry-After": "5"})

    async def ready(self, request: web.Request) -> web.Response:
        """It waits for a model that is loading, or an upgrade would send that model's traffic here too soon."""
        require_all_ready(self._models.selected(request))
        return json_reply(Probe("ready"))

    async def liveness(self, request: web.Request) -> web.Response:
        if fault := unbroken(self._models.selected(request))[0].fault:
            raise UnavailableError(f"the server is broken: {fault}", code="internal_error")
        return json_reply(Probe("alive"))

    async def metrics(self, request: web.Request) -> web.Response:
        text = metrics_of({engine.plan.served_name: engine.metrics for engine in self._models.selected(request)})
        text += metrics_of({"": self._models.http_metrics.registry})
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


def model_of(engine: Engine) -> Model:
    plan, served = engine.plan, engine.model
    model = Model(
        id=plan.served_name, created=int(engine.created_at), loras=plan.loras.names, limits=plan.config.limits
    )
    if served:
        model.weights = served.weights
        admission, rules = served.admission, served.admission.rules
        model.tasks, model.modalities, model.samplers = rules.tasks, admission.modalities, rules.samplers
        model.makes_sound, model.arguments = rules.makes_sound, declared_arguments(rules)
        model.inputs = tuple(
            ModelInputs(
                mode.needs,
                mode.may_have,
                mode.max_images if "image" in (*mode.needs, *mode.may_have) else 0,
                to_builtins(mode.defaults),
            )
            for mode in modes_of(rules, *rules.modalities)
        )
        model.max_audio_length = admission.max_audio_length if "audio" in admission.modalities else None
        model.optional_fields = admission.optional_fields
        # A default adapter may be given by its path.
        model.defaults = {name: value for name, value in admission.defaults.items() if name != "lora"}
    return model


def _public_health(engine: Engine) -> Health:
    """A tenant is told only of its own jobs, and of no error, since that could quote another's."""
    health, caller = engine.health(), CALLER.get()
    if not caller.is_operator:
        health.queue_depth, health.in_flight = engine.jobs.counts_of(caller.tenant or "")
        health.stages, health.detail = [replace(stage, last_error=None) for stage in health.stages], None
    health.detail = health.detail and without_paths(health.detail)
    for stage in health.stages:
        stage.last_error = stage.last_error and without_paths(stage.last_error)
    return health


def _combined_health(each: Mapping[str, Health]) -> HealthOfModels:
    ailing = [f"{name}: {one.detail or one.status}" for name, one in each.items() if one.status != "healthy"]
    return HealthOfModels(
        status=_overall({one.status for one in each.values()}),
        in_flight=sum(one.in_flight for one in each.values()),
        queue_depth=sum(one.queue_depth for one in each.values()),
        stages=[stage for name, one in each.items() for stage in _stages_of(name, one)],
        detail="; ".join(ailing) or None,
        version=VERSION,
        models={name: one.status for name, one in each.items()},
    )


def _stages_of(model: str, health: Health) -> Iterator[StageHealth]:
    for stage in health.stages:
        is_stuck = health.status == "unhealthy" and stage.status == "starting"  # It must not pass for one that loads.
        yield replace(stage, name=f"{model}/{stage.name}", last_error=health.detail if is_stuck else stage.last_error)


def _overall(states: set[HealthState]) -> HealthState:
    if len(states) == 1:
        return states.pop()
    return "stopping" if "stopping" in states else "starting" if "starting" in states else "degraded"
