"""One job as its callers see it: its record, its files, and the latest of its live output."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from stagepipe.engine.notifier import Notifier
from stagepipe.errors import JobError
from stagepipe.protocol.events import PreviewEvent, ProgressEvent, Result, result_of
from stagepipe.protocol.jobs import JobRecord, Stream

_RECENT_PREVIEWS = 4


@dataclass(eq=False)
class JobHandle:
    record: JobRecord
    results: Path
    on_watched: Callable[[bool], None] = lambda watched: None
    files: dict[str, Path] = field(default_factory=dict)
    """Those that are not in the results folder, by name."""
    latest: ProgressEvent | None = None
    previews: deque[PreviewEvent] = field(default_factory=lambda: deque(maxlen=_RECENT_PREVIEWS))
    previews_made: int = 0
    text: str = ""
    """The revised prompt so far."""
    stream: Stream | None = None
    watchers: int = 0
    has_had_listener: bool = False
    changes: Notifier = field(default_factory=Notifier)
    end: Notifier = field(default_factory=Notifier)
    """Notified only at the end, so that a caller who just waits is not woken by every step."""

    def path_of(self, name: str) -> Path:
        return self.files.get(name) or self.results / name

    async def wait(self, timeout_s: float | None = None) -> bool:
        return await self.end.wait_until(lambda: self.record.state.ended, timeout_s)

    async def result(self) -> Result:
        await self.wait()
        if failure := self.record.failure:
            raise JobError(failure.message, code=failure.code, stage=failure.stage)
        return await asyncio.to_thread(result_of, self.record, lambda name: self.path_of(name).read_bytes())

    def delete_files(self) -> None:
        while self.files:
            with contextlib.suppress(OSError):
                self.files.popitem()[1].unlink()
