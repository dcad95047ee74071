"""Defines a job as its callers see it."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from stagepipe.engine.notifier import Notifier
from stagepipe.engine.storage.file_store import FileStore
from stagepipe.engine.storage.job_store import StorageUnavailableError
from stagepipe.errors import JobError, UnavailableError
from stagepipe.protocol.events import PreviewEvent, ProgressEvent, Result, result_of
from stagepipe.protocol.jobs import JobRecord, Stream

_RECENT_PREVIEWS = 4


@dataclass(eq=False)
class JobHandle:
    """Gives a caller one job's record, its files and the latest of its live output."""

    record: JobRecord
    store: FileStore
    on_watched: Callable[[bool], None] = lambda watched: None
    staged: dict[str, Path] = field(default_factory=dict)
    """The files that are not in the file store, by name."""
    last_progress: ProgressEvent | None = None
    previews: deque[PreviewEvent] = field(default_factory=lambda: deque(maxlen=_RECENT_PREVIEWS))
    previews_made: int = 0
    text: str = ""
    """The revised prompt so far."""
    stream: Stream | None = None
    watchers: int = 0
    has_had_listener: bool = False
    is_suspended: bool = False
    """The server is shutting down, and the job goes on only at the next start."""
    is_unconfirmed: bool = False
    """The shared store could not be asked at the last look, so another server may have ended the job."""
    changes: Notifier = field(default_factory=Notifier)
    end_notifier: Notifier = field(default_factory=Notifier)
    """It is notified only at the end, so that a caller who just waits is not woken by every step."""
    follow: Callable[["JobHandle"], Awaitable[None]] | None = None
    """It is set while the job is not on this server. It waits a little, and brings the handle up to date."""

    async def fetch(self, *names: str) -> None:
        """Call it before `path_of`, since the file store may be elsewhere."""
        for name in names:
            if name not in self.staged:
                await self.store.fetch(self.record.stored_name(name))

    async def fetch_outputs(self) -> None:
        await self.fetch(*(self.record.file_name("output", index) for index in range(len(self.record.files))))

    def path_of(self, name: str) -> Path:
        return self.staged.get(name) or self.store.path_of(self.record.stored_name(name))

    async def wait_for_change(self) -> None:
        await (self.follow(self) if self.follow else self.changes.wait_for_next())

    async def wait(self, timeout_s: float | None = None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not (self.record.state.ended or self.is_suspended):
                    await (self.follow(self) if self.follow else self.end_notifier.wait_for_next())
        self.require_running()
        return self.record.state.ended

    def require_running(self) -> None:
        if self.is_suspended and not self.record.state.ended:
            message = f"the server is shutting down; {self.record.id} is stored, and goes on when the server is back"
            raise UnavailableError(message, code="shutting_down")

    def require_confirmed(self) -> None:
        """Call it before a request is refused because the job has not ended."""
        if self.is_unconfirmed and not self.record.state.ended:
            message = f"the shared store is away, so it is not known whether {self.record.id} has ended"
            raise UnavailableError(message, code=StorageUnavailableError.code, retry_after_s=2)

    async def result(self) -> Result:
        await self.wait()
        if failure := self.record.failure:
            raise JobError(failure.message, code=failure.code, stage=failure.stage, param=failure.param)
        await self.fetch(*self.record.stored_files())
        return await asyncio.to_thread(result_of, self.record, lambda name: self.path_of(name).read_bytes())

    def read_inputs(self) -> dict[str, bytes]:
        return {name: self.path_of(self.record.input_name(name)).read_bytes() for name in self.record.inputs}
