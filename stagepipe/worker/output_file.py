"""Writes the last stage's frames to a file on another thread, while the next chunk is being computed."""

import contextlib
import errno
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, wait
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from stagepipe.errors import PayloadError, StorageError
from stagepipe.media.fragments import LiveCopy
from stagepipe.media.writers import ClipWriter, open_writer
from stagepipe.payload.flat import Flat
from stagepipe.protocol import files
from stagepipe.protocol.jobs import FileFacts
from stagepipe.stages.base import Job
from stagepipe.worker import device

_CHUNKS_AHEAD = 2
_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.EIO)


class OutputFile:
    """`thread` must run its calls one at a time, in order."""

    def __init__(
        self, folder: Path, attempt: int, job: Job, thread: Executor, on_fragment: Callable[[int], None] | None = None
    ) -> None:
        self._path = partial(files.output_file, folder, attempt)
        self._request = job.request
        self._trajectory = job.trajectory
        self._live = LiveCopy(self._path("stream"), on_fragment) if on_fragment else None
        self._thread = thread
        self._writer: ClipWriter | None = None
        self._writes: deque[Future[None]] = deque()

    def put(self, output: Flat) -> None:
        frames = output.get("media.frames")
        if frames is None:
            return
        if frames.dtype != torch.uint8 or frames.ndim != 4 or frames.shape[3] != 3:
            found = f"{frames.dtype} of shape {tuple(frames.shape)}"
            raise PayloadError(f"media.frames: expected uint8 of shape (frames, height, width, 3), got {found}")
        while len(self._writes) >= _CHUNKS_AHEAD:
            self._writes.popleft().result()
        if frames.numel():
            fps = output.get("media.fps") or self._request.fps
            self._writes.append(self._thread.submit(self._write, *device.start_download(frames), fps))

    def finish(self) -> FileFacts:
        while self._writes:
            self._writes.popleft().result()
        if self._writer is None:
            raise PayloadError("the last stage made no media.frames; a pipeline must end in a decoder")
        with _storage_errors():
            facts = self._writer.finish()
            if self._trajectory is None:
                return facts
            return replace(facts, trajectory_bytes=self._trajectory.write_to(self._path("trajectory")))

    def discard(self) -> None:
        wait(self._writes)
        if self._writer:
            self._writer.discard()

    def _write(self, on_host: torch.Tensor, copied: device.Wait, fps: int) -> None:
        copied()
        frames = on_host.numpy()
        with _storage_errors():
            if self._writer is None:
                self._writer = open_writer(
                    self._path(), self._request, frames.shape[2], frames.shape[1], fps, self._live
                )
            self._writer.write(frames)


@contextlib.contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _STORAGE_ERRORS:
            raise
        raise StorageError(f"cannot write the result: {error.strerror}") from None
