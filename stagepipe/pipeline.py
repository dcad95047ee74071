"""Provides the Python API, which runs the same pools as the server, with no HTTP and nothing stored."""

import asyncio
import logging
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Mapping
from typing import Any, Self, TypeVar

import msgspec
import uvloop

from stagepipe.admission.resolver import parse_fields
from stagepipe.config.plan import load_plan
from stagepipe.engine import Engine, JobSubscription, Submission, fitted
from stagepipe.errors import UnavailableError
from stagepipe.logs import LogSettings
from stagepipe.media.uploads import image_bytes
from stagepipe.protocol.events import CompletedEvent, Event, QueuedEvent, Result
from stagepipe.protocol.request import GenerationRequest

T = TypeVar("T")

_NOT_RUNNING = "the pipeline is not running; use it in a `with` block, or call start()"


class AsyncPipeline:
    """Runs a pipeline's pools for asyncio code.

    `config` is a YAML file or a preset. `overrides` sets keys as `--set` does: `{"stages.denoiser.replicas": 2}`.
    """

    def __init__(
        self,
        config: str | os.PathLike[str],
        *,
        model: str | os.PathLike[str] | None = None,
        overrides: Mapping[str, object] | None = None,
    ) -> None:
        self._plan = load_plan(os.fspath(config), None if model is None else os.fspath(model), overrides or {})
        self._engine: Engine | None = None

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Start the pools and wait until they are warm."""
        if self._engine:
            return
        (plan,) = await fitted([self._plan])
        if self._engine:  # Another task has started it meanwhile.
            return
        self._engine = Engine(plan, None, _worker_logs())
        try:
            await self._engine.open()
            await self._engine.start()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """End the pools. Jobs that are still running fail with the code `shutting_down`."""
        engine, self._engine = self._engine, None
        if engine:
            await engine.close()

    async def generate(self, prompt: str | GenerationRequest, **settings: object) -> Result:
        """Run one job. `image` is a path, a file's bytes or a PIL image. Cancelling the call cancels the job."""
        async with self._running().jobs.blocking(Submission(_request(prompt, settings))) as job:
            return await job.result()

    async def stream(self, prompt: str | GenerationRequest, **settings: object) -> AsyncGenerator[Event, None]:
        """Run one job and yield its events, the result last. Closing the iterator cancels the job."""
        async with self._running().jobs.blocking(Submission(_request(prompt, settings), wants_chunks=True)) as job:
            with JobSubscription(job) as follower:
                yield QueuedEvent(job.record.id)
                async for event in follower:
                    yield event
            result = await job.result()
        yield CompletedEvent(result.job_id, result)

    def _running(self) -> Engine:
        if self._engine is None:
            raise UnavailableError(_NOT_RUNNING)
        return self._engine


class Pipeline:
    """Wraps AsyncPipeline for code that does not use asyncio. Any number of threads may call it at once."""

    def __init__(
        self,
        config: str | os.PathLike[str],
        *,
        model: str | os.PathLike[str] | None = None,
        overrides: Mapping[str, object] | None = None,
    ) -> None:
        self._pipeline = AsyncPipeline(config, model=model, overrides=overrides)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()  # So that no call is handed to a loop that is being wound up.

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> None:
        """Start the pools and wait until they are warm."""
        if self._loop:
            return
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="stagepipe", daemon=True)
        self._thread.start()
        try:
            self._call(self._pipeline.start())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the pools. Jobs that are still running fail with the code `shutting_down`."""
        with self._lock:
            loop, self._loop = self._loop, None
        if loop:
            asyncio.run_coroutine_threadsafe(self._wind_up(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            self._thread.join()
            loop.close()

    def generate(self, prompt: str | GenerationRequest, **settings: object) -> Result:
        """Run one job. Ctrl-C cancels it."""
        return self._call(self._pipeline.generate(prompt, **settings))

    def stream(self, prompt: str | GenerationRequest, **settings: object) -> Generator[Event, None, None]:
        """Run one job and yield its events, the result last. Leaving the loop early cancels the job."""
        events = self._pipeline.stream(prompt, **settings)

        async def advance() -> Event | None:
            return await anext(events, None)

        try:
            while event := self._call(advance()):
                yield event
        finally:
            if self._loop:
                asyncio.run_coroutine_threadsafe(_close_stream(events), self._loop)

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if self._loop is None:
                work.close()
                raise UnavailableError(_NOT_RUNNING)
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    async def _wind_up(self) -> None:
        await self._pipeline.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        await asyncio.get_running_loop().shutdown_asyncgens()


async def _close_stream(events: AsyncGenerator[Event, None]) -> None:
    await asyncio.sleep(0)  # After Ctrl-C, let the cancelled step of the stream unwind first.
    await events.aclose()


def _request(prompt: str | GenerationRequest, settings: Mapping[str, object]) -> GenerationRequest:
    given = (
        msgspec.to_builtins(prompt, builtin_types=[bytes])
        if isinstance(prompt, GenerationRequest)
        else {"prompt": prompt}
    )
    fields = {**given, **settings}
    if (image := fields.get("image")) is not None:
        fields["image"] = image_bytes(image)
    return parse_fields(GenerationRequest, fields)


def _worker_logs() -> LogSettings:
    level = logging.getLogger("stagepipe").getEffectiveLevel()
    return LogSettings(logging.getLevelName(min(max(level // 10 * 10, logging.DEBUG), logging.CRITICAL)).lower())
