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
from stagepipe.media.input_files import with_file_bytes
from stagepipe.protocol.events import CompletedEvent, Event, QueuedEvent, Result
from stagepipe.protocol.request import GenerationRequest

T = TypeVar("T")

_NOT_RUNNING = "the pipeline is not running; use it in a `with` block, or call start()"
_FORKED = "the pipeline was started in a process that this one was forked from; make a new one here"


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
        self._starting: asyncio.Task[None] | None = None
        self._pid = os.getpid()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Start the pools and wait until they are warm."""
        if self._engine:
            self._running()
        starting = self._starting = self._starting or asyncio.create_task(self._start())
        try:
            await asyncio.wait([starting])
            if starting.cancelled():
                raise UnavailableError("the pipeline was closed while it was starting", code="shutting_down")
            starting.result()
        except BaseException:
            if self._starting is starting:
                await self.close()
            raise

    async def close(self) -> None:
        """End the pools. Jobs that are still running fail with the code `shutting_down`."""
        if self._engine and self._pid != os.getpid():  # The pools are the parent's.
            return
        starting, self._starting = self._starting, None
        engine, self._engine = self._engine, None
        if starting and starting.cancel():
            await asyncio.wait([starting])
        if engine:
            await engine.close()

    async def generate(self, prompt: str | GenerationRequest, **settings: object) -> Result:
        """Run one job. An input is a path, a file's bytes or a PIL image. Cancelling the call cancels the job."""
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

    async def _start(self) -> None:
        (plan,) = await fitted([self._plan])
        self._pid, self._engine = os.getpid(), (engine := Engine(plan, None, _worker_logs()))
        await engine.open()
        await engine.start()

    def _running(self) -> Engine:
        if self._engine is None:
            raise UnavailableError(_NOT_RUNNING)
        if self._pid != os.getpid():
            raise UnavailableError(_FORKED, code="forked")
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
        self._changing = threading.Lock()  # So that no loop is made while the last one is being wound up.
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> None:
        """Start the pools and wait until they are warm."""
        if self._is_inherited:
            raise UnavailableError(_FORKED, code="forked")
        with self._changing:
            if self._loop is None:
                self._pid, self._loop = os.getpid(), uvloop.new_event_loop()
                self._thread = threading.Thread(target=self._loop.run_forever, name="stagepipe", daemon=True)
                self._thread.start()
        try:
            self._call(self._pipeline.start())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the pools. Jobs that are still running fail with the code `shutting_down`."""
        if self._is_inherited:  # The pools are the parent's.
            return
        with self._changing:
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
            if self._loop and not self._is_inherited:
                asyncio.run_coroutine_threadsafe(_close_stream(events), self._loop)

    @property
    def _is_inherited(self) -> bool:
        """A forked child has this object, but not the thread that would answer its calls."""
        return self._loop is not None and self._pid != os.getpid()

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        if self._is_inherited:
            work.close()
            raise UnavailableError(_FORKED, code="forked")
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
    return parse_fields(GenerationRequest, with_file_bytes({**given, **settings}))


def _worker_logs() -> LogSettings:
    level = logging.getLogger("stagepipe").getEffectiveLevel()
    return LogSettings(logging.getLevelName(min(max(level // 10 * 10, logging.DEBUG), logging.CRITICAL)).lower())
