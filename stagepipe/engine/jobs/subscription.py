"""Follows a job's live output at the listener's own pace.

Nothing is queued for a listener. One that is slow skips progress and previews, and reads chunks from the file.
"""

import asyncio
import re
from typing import Self

from stagepipe.engine.jobs.handle import JobHandle
from stagepipe.protocol.events import ChunkEvent, LiveEvent, Output, ProgressEvent, ResetEvent, TextEvent
from stagepipe.protocol.jobs import Stream

_WHOLE_FILE = "file"
_PIECE_BYTES = 256 * 1024


class JobSubscription:
    """Yields a job's live events until it ends. Previews and text come only while it is entered with `with`."""

    def __init__(self, job: JobHandle, previews: bool = True, chunks: bool = True, cursor: str = "") -> None:
        self._job = job
        self._wants_previews, self._wants_chunks = previews, chunks
        self._progress: ProgressEvent | None = None
        self._text = ""
        self._previews_seen = max(job.previews_made - 1, 0)
        found = re.fullmatch(r"([\w-]+):([0-9]{1,9})", cursor)
        self._token, self._chunks_seen = (found[1], int(found[2])) if found else ("start", 0)
        job.has_had_listener |= chunks

    @property
    def cursor(self) -> str:
        """Says from which chunk a new subscription should go on."""
        return f"{self._token}:{self._chunks_seen}"

    def __enter__(self) -> Self:
        self._count_watcher(1)
        return self

    def __exit__(self, *exception: object) -> None:
        self._count_watcher(-1)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> LiveEvent:
        job = self._job
        while True:
            if event := self._take():
                return event
            stream = self._stream()
            if stream and self._chunks_seen < len(stream.ends) and (chunk := await self._read_chunk(stream)):
                return chunk
            if job.record.state.ended:
                raise StopAsyncIteration
            job.require_running()
            await job.wait_for_change()

    def _count_watcher(self, change: int) -> None:
        if self._wants_previews:
            self._job.watchers += change
            self._job.on_watched(self._job.watchers > 0)

    def _take(self) -> LiveEvent | None:
        job, stream = self._job, self._stream()
        if self._chunks_seen and not job.record.failure and (stream is None or stream.token != self._token):
            self._chunks_seen = 0
            return ResetEvent(job.record.id)
        # A retry writes the same text again, and there is nothing new until it has caught up.
        if self._wants_previews and job.text != self._text and job.text.startswith(self._text):
            delta, self._text = job.text.removeprefix(self._text), job.text
            return TextEvent(job.record.id, delta, job.text)
        if self._wants_previews and (unseen := min(job.previews_made - self._previews_seen, len(job.previews))):
            self._previews_seen = job.previews_made - unseen + 1
            return job.previews[-unseen]
        if job.last_progress is not self._progress:
            self._progress = job.last_progress
            return job.last_progress
        return None

    def _stream(self) -> Stream | None:
        """A finished clip that nobody listened to has no fragments left, so the file itself is sent in pieces."""
        record = self._job.record
        if not self._wants_chunks or record.request.output_format != "mp4":
            return None
        if not record.state.ended:
            return self._job.stream
        if record.stream or not record.files:
            return record.stream
        size = record.files[0].nbytes
        return Stream(_WHOLE_FILE, [*range(_PIECE_BYTES, size, _PIECE_BYTES), size])

    async def _read_chunk(self, stream: Stream) -> ChunkEvent | None:
        record, index = self._job.record, self._chunks_seen
        start = stream.ends[index - 1] if index else 0
        await self._job.fetch(name := record.file_name("output" if stream.token == _WHOLE_FILE else "stream"))
        try:
            file = self._job.path_of(name).open("rb")
        except FileNotFoundError:
            return None  # Its attempt has failed, or the job was deleted.
        with file:
            file.seek(start)
            # It is allocated here, because each thread of the pool would keep the most that it had ever held.
            buffer = memoryview(bytearray(stream.ends[index] - start))
            data = bytes(buffer[: await asyncio.to_thread(file.readinto, buffer)])
        self._token, self._chunks_seen = stream.token, index + 1
        return ChunkEvent(record.id, Output(modality="video", format="mp4", data=data, chunk_index=index))
