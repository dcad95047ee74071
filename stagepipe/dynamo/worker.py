"""Registers a running pipeline with the Dynamo runtime, and takes it out again."""

import asyncio
import hashlib
import itertools
import logging
import os
import re
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from dynamo.llm import ModelInput, ModelType, WorkerType, register_model, unregister_model
from dynamo.runtime import DistributedRuntime, Endpoint

from stagepipe import schema
from stagepipe.dynamo.generation import GenerationEndpoint
from stagepipe.engine import Card, Engine
from stagepipe.errors import ConfigError, StartupError
from stagepipe.protocol.request import Modality

logger = logging.getLogger(__name__)

# A request does not say which of these it is for, so each has an endpoint of its own.
_MODEL_TYPES: dict[Modality, Any] = {"image": ModelType.Images, "video": ModelType.Videos}
_NOTICE_S = 1.0
"""Front ends learn of a departure through discovery, and send requests until they have."""
_LAST_REPLIES_S = 10.0


class DynamoWorker:
    """Keeps a pipeline in Dynamo's routing for as long as it can take jobs."""

    def __init__(self, namespace: str) -> None:
        """It connects at once, so that a wrong address is found before any weights are loaded."""
        if not re.fullmatch(r"[\w-]+", namespace, re.ASCII):
            raise ConfigError(f"--namespace: expected letters, digits, '_' and '-', got {schema.show(namespace)}")
        discovery, plane = os.environ.get("DYN_DISCOVERY_BACKEND", "etcd"), os.environ.get("DYN_REQUEST_PLANE", "tcp")
        try:
            self._runtime = DistributedRuntime(asyncio.get_running_loop(), discovery, plane)
        except Exception as error:  # noqa: BLE001 - Dynamo raises the bare class
            raise StartupError(f"cannot join Dynamo through {discovery} (DYN_DISCOVERY_BACKEND): {error}") from None
        self._namespace = namespace

    async def serve(self, engine: Engine, url: str | None, stop: asyncio.Event) -> None:
        plan, tasks = engine.plan, engine.card().tasks
        modalities = [modality for modality in _MODEL_TYPES if any(task.endswith(modality) for task in tasks)]
        if not modalities:
            raise StartupError(f"only images and videos are served through Dynamo; this model does {', '.join(tasks)}")

        async def card(request: object) -> AsyncIterator[object]:
            yield _card(engine)

        endpoints, serving = [], [self._endpoint(plan.served_name, "card").serve_endpoint(card)]
        # Dynamo ignores the aliases of an image or video model, so each is registered as a model.
        for name, modality in itertools.product({plan.served_name, *plan.config.aliases}, modalities):
            endpoints.append(endpoint := self._endpoint(name, modality))
            serving.append(endpoint.serve_endpoint(GenerationEndpoint(engine, modality).generate))
            details = {"worker_type": WorkerType.Aggregated, "user_data": {"stagepipe": _card(engine)}}
            await register_model(ModelInput.Text, _MODEL_TYPES[modality], endpoint, name, name, **details)
        self._runtime.set_health_status(True)
        logger.info("registered with Dynamo at %s.%s", self._namespace, _component_of(plan.served_name))

        stopping = asyncio.create_task(stop.wait())
        watching = asyncio.create_task(_follow_health(engine, endpoints))
        ended, _ = await asyncio.wait([stopping, watching, *serving], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        watching.cancel()
        if not stop.is_set():
            raise StartupError(f"the Dynamo runtime has stopped: {ended.pop().exception() or 'see its log above'}")

        self._runtime.set_health_status(False)
        for endpoint in endpoints:
            await endpoint.unregister_endpoint_instance()
            await unregister_model(endpoint)
        logger.info("has left Dynamo's routing")
        await asyncio.sleep(_NOTICE_S)
        await engine.begin_shutdown()
        self._runtime.shutdown()
        await asyncio.wait(serving, timeout=_LAST_REPLIES_S)

    def _endpoint(self, model: str, name: str) -> Endpoint:
        return self._runtime.endpoint(f"{self._namespace}.{_component_of(model)}.{name}")


def _component_of(model: str) -> str:
    """Pipelines of one model share it, and Dynamo spreads requests over them. Those of two models must not."""
    plain = re.sub(r"[^a-z0-9_-]+", "-", model.lower())[:40]
    return plain if plain == model else f"{plain}-{hashlib.sha256(model.encode()).hexdigest()[:8]}"


def _card(engine: Engine) -> object:
    return msgspec.json.decode(msgspec.json.encode(Card([engine.card()])))


async def _follow_health(engine: Engine, endpoints: list[Endpoint]) -> None:
    """A pipeline that would refuse every request, or has a pool that nobody will fill, is kept out of the routing."""
    while True:
        await engine.wait_until(lambda: engine.is_down)
        for endpoint in endpoints:
            await endpoint.unregister_endpoint_instance()
        logger.warning("is out of Dynamo's routing until it can take jobs again")
        await engine.wait_until(lambda: not engine.is_down)
        for endpoint in endpoints:
            await endpoint.register_endpoint_instance()
        logger.info("is back in Dynamo's routing")
