"""stagepipe is a serving engine for diffusion models.

What is not exported here or by `stagepipe.testing` is private.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stagepipe.errors import (
        ConfigError,
        JobError,
        PayloadError,
        QueueFullError,
        RequestError,
        StagepipeError,
        StartupError,
        UnavailableError,
    )
    from stagepipe.payload.types import Embed, Media, OmniPayload
    from stagepipe.pipeline import AsyncPipeline, Pipeline
    from stagepipe.protocol.caching import CacheEntry, CacheRules
    from stagepipe.protocol.events import (
        ChunkEvent,
        CompletedEvent,
        Event,
        Output,
        PreviewEvent,
        ProgressEvent,
        QueuedEvent,
        ResetEvent,
        Result,
        TextEvent,
    )
    from stagepipe.protocol.request import GenerationRequest, Settings
    from stagepipe.protocol.rules import Argument, InputMode, ModelRules, SizeRule
    from stagepipe.stages.base import Job, Stage, StageContext

__all__ = [
    "Argument",
    "AsyncPipeline",
    "CacheEntry",
    "CacheRules",
    "ChunkEvent",
    "CompletedEvent",
    "ConfigError",
    "Embed",
    "Event",
    "GenerationRequest",
    "InputMode",
    "Job",
    "JobError",
    "Media",
    "ModelRules",
    "OmniPayload",
    "Output",
    "PayloadError",
    "Pipeline",
    "PreviewEvent",
    "ProgressEvent",
    "QueueFullError",
    "QueuedEvent",
    "RequestError",
    "ResetEvent",
    "Result",
    "Settings",
    "SizeRule",
    "Stage",
    "StageContext",
    "StagepipeError",
    "StartupError",
    "TextEvent",
    "UnavailableError",
]

# Lightest first. Exports are looked up on first use, because the last two import torch.
_HOMES = (
    "errors",
    "protocol.request",
    "protocol.events",
    "protocol.rules",
    "protocol.caching",
    "payload.types",
    "stages.base",
)


def __getattr__(name: str) -> object:
    if name in __all__:
        # A worker that imports a stage has no use for the engine, which the pipelines bring along.
        for home in ("pipeline",) if name.endswith("Pipeline") else _HOMES:
            if found := getattr(importlib.import_module(f"stagepipe.{home}"), name, None):
                return found
    raise AttributeError(f"module 'stagepipe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
