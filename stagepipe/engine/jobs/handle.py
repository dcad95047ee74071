"""Defines a job as its callers see it."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from stagepipe.engine.notifier import Notifier
from stagepipe.engine.storage.file_store import FileStore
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
    changes: Notifier = field(default_factory=Notifier)
    end_notifier: Notifier = field(default_factory=Notifier)
    """It is notified only at the end, so that a caller who just waits is not woken by every step."""

    def path_of(self, name: str) -> Path:
        return self.staged.get(name) or self.store.path_of(name)

    async def wait(self, timeout_s: float | None = None) -> bool:
        await self.end_notifier.wait_until(lambda: self.record.state.ended or self.is_suspended, timeout_s)
        self.require_running()
        return self.record.state.ended

    def require_running(self) -> None:
        if self.is_suspended and not self.record.state.ended:
            message = f"the server is shutting down; {self.record.id} is stored, and goes on when the server is back"
            raise UnavailableError(message, code="shutting_down")

    async def result(self) -> Result:
        await self.wait()
        if failure := self.record.failure:
            raise JobError(failure.message, code=failure.code, stage=failure.stage, param=failure.param)
        return await asyncio.to_thread(result_of, self.record, lambda name: self.path_of(name).read_bytes())

    def read_inputs(self) -> dict[str, bytes]:
        return {name: self.path_of(self.record.input_name(name)).read_bytes() for name in self.record.inputs}
