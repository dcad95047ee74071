"""Keeps a worker's stages and their weights, which outlast a restart of a front process on another host."""

import dataclasses
import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace

from stagepipe import logs, schema
from stagepipe.errors import StartupError
from stagepipe.protocol.from_worker import Phase
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.protocol.to_worker import Setup
from stagepipe.worker.memory import return_free_pages
from stagepipe.worker.ranks.leader import Leader
from stagepipe.worker.stage_runner import StageRunner, build_stages, describe

_BUILT_INTO_STAGES = ("model", "revision", "uses", "options", "device", "dtype", "threads", "max_batch", "numerics")


class LoadedStages:
    """Builds, describes, loads and warms up a pool's stages."""

    def __init__(self, setup: Setup) -> None:
        self._pool = pool = setup.pool
        self.device = _check_device(pool.device)
        pinned = replace(pool, revision=setup.commit or pool.revision)
        self.runner = StageRunner(build_stages(pinned, Leader(pinned) if pool.ranks > 1 else None))
        if "huggingface_hub" in sys.modules:
            logs.adopt("huggingface_hub")
        self.facts = describe(self.runner.stages)
        self._published: dict[str, Any] | None = None

    def adapt_to(self, setup: Setup) -> None:
        """Limits, edges and the like may change with no new load."""
        for name in (*_BUILT_INTO_STAGES, "parallel", "weights", "pipeline"):
            if (ours := getattr(self._pool, name)) != (theirs := getattr(setup.pool, name)):
                raise StartupError(f"it was loaded with {name} {ours!r}, but the pipeline has {theirs!r}; restart it")
        self.runner = StageRunner([dataclasses.replace(bound, pool=setup.pool) for bound in self.runner.stages])
        self.facts = replace(describe(self.runner.stages), weights=self.facts.weights)  # The files may have changed.

    def load(self, warm_up: ResolvedRequest, report: Callable[[Phase], None]) -> dict[str, Any]:
        """Returns what the stages publish. Only the first call does any work."""
        if self._published is not None:
            report(Phase("warming up"))
            return self._published
        report(Phase("downloading"))
        self.runner.download()
        report(Phase("loading"))
        self.runner.load()
        gc.collect()
        gc.freeze()  # What is loaded now stays for good, and scanning it again would stall a step.
        gc.enable()
        report(Phase("warming up"))
        self._published = self.runner.warm_up(warm_up)
        return_free_pages()
        return self._published


def _check_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        found = f"torch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
        raise schema.FieldError(("devices",), f"{name} cannot be used: {found}")
    return device
