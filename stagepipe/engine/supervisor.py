"""Notices when a part of the front process dies, so that liveness fails rather than jobs hanging."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from stagepipe.errors import StagepipeError

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class TaskSupervisor:
    """Owns the engine's asyncio tasks, and turns an exception in a task or a callback into a fault."""

    def __init__(self, on_fault: Callable[[str], None]) -> None:
        self.fault: str | None = None
        self._on_fault = on_fault
        self._tasks: set[asyncio.Task[Any]] = set()

    def fail(self, reason: str, error: BaseException | None = None) -> None:
        if self.fault is None:
            self.fault = reason
            logger.critical("the orchestrator is broken and must be restarted: %s", reason, exc_info=error)
            self._on_fault(reason)

    def guard(self, callback: Callable[P, T]) -> Callable[P, T | None]:
        """For callbacks of the event loop, which would log an exception and carry on."""

        def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
            try:
                return callback(*args, **kwargs)
            except Exception as error:  # noqa: BLE001 - this is the boundary
                self.fail(f"{type(error).__name__}: {error}", error)
                return None

        return guarded

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """For work that the server cannot do without."""
        return self._start(work, self._fail_if_dead)

    def run_to_end(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """For one caller's work, which must run to its end even if the caller leaves. An error is that caller's."""
        return self._start(work, _log_if_unexpected)

    async def cancel_all(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, T], on_done: Callable[[asyncio.Task[Any]], None]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(on_done)
        return task

    def _fail_if_dead(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self.fail(f"an internal task died of {type(error).__name__}: {error}", error)


def _log_if_unexpected(task: asyncio.Task[Any]) -> None:
    """If the caller has left, asyncio would log even a plain refusal with a traceback."""
    if not task.cancelled() and (error := task.exception()) and not isinstance(error, StagepipeError):
        logger.error("a request's work failed with %s: %s", type(error).__name__, error)
