"""Holds request bodies to a budget: on disk while they arrive, and in memory only while it is their turn."""

import asyncio
import contextlib
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from stagepipe.config.keys import Http
from stagepipe.errors import UnavailableError
from stagepipe.gateway.responses.replies import RELEASE_BODY, HttpError
from stagepipe.protocol.files import with_folder

T = TypeVar("T")

SMALL_BYTES = 32 * 1024
"""A body up to this size stays in memory, and waits for no turn. The cap on connections bounds their sum."""
_LARGE_AT_ONCE = 2
_MOST_BYTES_ASIDE = 64 * 2**20
_STALLED_S = 1.0


class BodyBudget:
    """Shares the room for bodies among all requests."""

    def __init__(self, settings: Http, folder: Path) -> None:
        self.settings = settings
        self.folder = folder
        self.turns = asyncio.Semaphore(_LARGE_AT_ONCE)
        self.parser = ThreadPoolExecutor(1, "parse")
        self.bytes_aside = 0
        """Of the parsed bodies that have given up their turn to wait for a fetch."""
        self._on_disk: dict[BodyBuffer, int] = {}
        self._total = 0

    @web.middleware
    async def lend(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "POST":
            return await handler(request)
        with contextlib.closing(BodyBuffer(self)) as request[BUFFER]:
            request[RELEASE_BODY] = request[BUFFER].close
            return await handler(request)

    def charge(self, buffer: "BodyBuffer", nbytes: int) -> None:
        """Uploads that have stalled give way to one that moves."""
        limit = self.settings.max_buffered_bytes
        while self._total + nbytes - self._on_disk.get(buffer, 0) > limit:
            others = [other for other in self._on_disk if other is not buffer]
            if not others:  # Whatever the budget, one body of the largest size can be taken.
                break
            stalest = max(others, key=lambda other: other.stalled_s)
            if stalest.stalled_s < _STALLED_S:
                raise _over_budget(limit)
            stalest.evict()
        self._total += nbytes - self._on_disk.get(buffer, 0)
        self._on_disk[buffer] = nbytes

    def refund(self, buffer: "BodyBuffer") -> None:
        self._total -= self._on_disk.pop(buffer, 0)


class BodyBuffer:
    """Takes in what one request brings. Close it as soon as the engine has the job, to let the next request in."""

    def __init__(self, budget: BodyBudget) -> None:
        self.size = 0
        self._budget = budget
        self._file: IO[bytes] | None = None
        self._memory = bytearray()
        self._advanced_at = time.monotonic()
        """When the last multiple of SMALL_BYTES was passed, so that a trickle counts as a stall."""
        self._waiting: asyncio.Timeout | None = None
        self._is_evicted = self._has_turn = False

    @property
    def stalled_s(self) -> float:
        return time.monotonic() - self._advanced_at if self._waiting else 0.0

    async def wait_for(self, reading: Awaitable[T]) -> T:
        """Waits for the sender, as long as the read time-out allows."""
        settings = self._budget.settings
        try:
            async with asyncio.timeout(settings.read_timeout_s + self._advanced_at - time.monotonic()) as self._waiting:
                result = await reading
        except TimeoutError:
            if not self._is_evicted:
                message = f"the body stalled for {settings.read_timeout_s:g} s (http.read_timeout_s)"
                raise HttpError(408, "request_timeout", message) from None
        finally:
            self._waiting = None
        if self._is_evicted:
            raise _over_budget(settings.max_buffered_bytes)
        return result

    def restart_clock(self) -> None:
        self._advanced_at = time.monotonic()

    def append(self, data: bytes) -> None:
        if (self.size + len(data)) // SMALL_BYTES > self.size // SMALL_BYTES:
            self.restart_clock()
        self.size += len(data)
        if self.size <= SMALL_BYTES:
            self._memory += data
            return
        self._budget.charge(self, self.size)
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=with_folder(self._budget.folder / "body").parent)  # noqa: SIM115
                data, self._memory = bytes(self._memory) + data, bytearray()
            self._file.seek(0, 2)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            message = f"the body cannot be kept ({error.strerror}); is the state folder's disk full?"
            raise UnavailableError(message, code="storage_unavailable", retry_after_s=30) from None

    def read(self, start: int = 0, end: int | None = None) -> bytes:
        """Call it only within `process`."""
        if self._file is None:
            return bytes(self._memory[start:end])
        self._file.seek(start)
        return self._file.read((self.size if end is None else end) - start)

    async def process(self, work: Callable[[], T], more_bytes: int = 0) -> T:
        """Does work that brings the body, or more, into memory. A large one keeps its turn until it is closed."""
        if self.size + more_bytes <= SMALL_BYTES:
            return work()
        if not self._has_turn:
            await self._budget.turns.acquire()
            self._has_turn = True
        return await asyncio.get_running_loop().run_in_executor(self._budget.parser, work)

    @contextlib.contextmanager
    def standing_aside(self) -> Iterator[None]:
        """For a wait on another host, which must not hold up the requests behind this one."""
        budget, nbytes = self._budget, self.size if self._has_turn else 0
        if nbytes and budget.bytes_aside + nbytes > _MOST_BYTES_ASIDE:
            message = f"bodies of {_MOST_BYTES_ASIDE} bytes are already waiting for their image_url; try again later"
            raise UnavailableError(message, code="too_many_uploads", retry_after_s=2)
        self._end_turn()
        budget.bytes_aside += nbytes
        try:
            yield
        finally:
            budget.bytes_aside -= nbytes

    def evict(self) -> None:
        assert self._waiting
        self._is_evicted = True
        if not self._waiting.expired():
            self._waiting.reschedule(0)
        self.close()

    def close(self) -> None:
        self._budget.refund(self)
        file, self._file, self._memory = self._file, None, bytearray()
        if file:
            with contextlib.suppress(OSError):
                file.close()
        self._end_turn()

    def _end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._budget.turns.release()


BUFFER = web.RequestKey("buffer", BodyBuffer)


def _over_budget(limit: int) -> UnavailableError:
    message = f"uploads already take up {limit} bytes (http.max_buffered_bytes); try again later"
    return UnavailableError(message, code="too_many_uploads", retry_after_s=2)
