"""Several models behind one URL: which pipeline a name or a job belongs to."""

import asyncio
import re
from collections.abc import Sequence

from stagepipe import schema
from stagepipe.config.plan import Plan
from stagepipe.engine.engine import Engine
from stagepipe.engine.jobs.service import ID_SUFFIX
from stagepipe.errors import UnavailableError
from stagepipe.gateway.responses.replies import HttpError


def index_by_name(plans: Sequence[Plan]) -> dict[str, int]:
    """Two configs may load the same `model`. As a name, that then means the first, unless another is served as it."""
    owners: dict[str, int] = {}
    for index, plan in enumerate(plans):
        for name in (plan.served_name, *plan.config.aliases):
            if (owner := owners.setdefault(name, index)) != index:
                key = "served_name" if name == plan.served_name else "aliases"
                problem = f"{plans[owner].document.path} is also served as {schema.show(name)}; rename one of them"
                raise plan.document.error((key,), problem)
    for index, plan in enumerate(plans):
        owners.setdefault(plan.config.model or plan.served_name, index)
    return owners


class ModelRegistry:
    def __init__(self, engines: Sequence[Engine]) -> None:
        self.engines = engines
        self.names = [engine.plan.served_name for engine in engines]
        self._index = index_by_name([engine.plan for engine in engines])

    def named(self, name: str | None) -> Engine:
        if name is None:
            return self.engines[0]
        if name not in self._index:
            message = f"model: {schema.show(name)} is not served here; use one of: {', '.join(self.names)}"
            raise HttpError(404, "model_not_found", message, "model")
        return self.engines[self._index[name]]

    async def holding(self, job: str) -> Engine:
        """The first pipeline if none has the job, so that its route words the 404. No store waits for another."""
        if not re.fullmatch(f"[a-z]+{ID_SUFFIX}", job):
            return self.engines[0]
        if live := next((engine for engine in self.engines if job in engine.live.by_id), None):
            return live
        searches = [asyncio.create_task(_search(engine, job)) for engine in self.engines]
        try:
            for search in asyncio.as_completed(searches):
                if isinstance(found := await search, Engine):
                    return found
        finally:
            for task in searches:
                task.cancel()
        for task in searches:
            if isinstance(error := task.result(), UnavailableError):
                raise error  # The job may be in that store.
        return self.engines[0]


async def _search(engine: Engine, job: str) -> Engine | UnavailableError | None:
    try:
        return engine if await engine.store.get(job) else None
    except UnavailableError as error:
        return error
