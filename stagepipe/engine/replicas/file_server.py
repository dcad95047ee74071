"""Lets a worker on another host read and write the files of its jobs here."""

import asyncio
import contextlib
import errno
import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from stagepipe.protocol.file_transfer import FileReply, FileRequest, GetFile, PutFile
from stagepipe.protocol.files import CACHE, CHECKPOINTS, FILE_KINDS, INPUTS, TRAJECTORIES, WORK, FileLayout, with_folder
from stagepipe.transport.connection import PIECE_BYTES

_WORD = r"[A-Za-z0-9_-]{1,100}"
_NAMES = re.compile(
    rf"{WORK}/(?P<attempt>[0-9]{{1,18}})\.({'|'.join(FILE_KINDS)})"
    rf"|{CACHE}/[0-9a-f]{{64}}"
    rf"|({CHECKPOINTS}|{INPUTS})/{_WORD}\.{_WORD}"
    rf"|{TRAJECTORIES}/{_WORD}(/{_WORD}\.[0-9]{{1,9}})?"
)


class FileServer:
    """Answers remote workers' file requests.

    Files are created and renamed on the event loop, so that none appears after its worker's exit was handled.
    """

    def __init__(
        self, layout: FileLayout, is_member: Callable[[str], bool], writes_result: Callable[[str, int], bool]
    ) -> None:
        self._layout = layout
        self._is_member = is_member
        self._writes_result = writes_result
        self._partials: defaultdict[str, set[Path]] = defaultdict(set)
        """The files that each worker has begun to upload."""

    async def answer(self, worker: str, request: FileRequest) -> FileReply:
        if not self._is_allowed(worker, request):
            return FileReply(errno=errno.EPERM)
        area, _, name = request.name.partition("/")
        path = self._layout.work / name if area == WORK else self._layout.state / request.name
        try:
            if isinstance(request, GetFile):
                return await asyncio.to_thread(_read, path, request.offset)
            if area == WORK:
                await _append(path, request, sync=False)  # The file store syncs a result when it takes it.
            else:
                await self._put_whole(worker, path, request, sync=area != CACHE)
        except OSError as error:
            return FileReply(errno=error.errno or errno.EIO)
        except OverflowError:
            return FileReply(errno=errno.EINVAL)
        return FileReply()

    def abort_uploads(self, worker: str) -> None:
        for path in self._partials.pop(worker, ()):
            with contextlib.suppress(OSError):
                path.unlink()

    def _is_allowed(self, worker: str, request: FileRequest) -> bool:
        found = _NAMES.fullmatch(request.name)
        if not (found and self._is_member(worker)):
            return False
        if found["attempt"]:
            return self._writes_result(worker, int(found["attempt"]))
        return isinstance(request, GetFile) or not request.name.startswith(INPUTS)

    async def _put_whole(self, worker: str, path: Path, put: PutFile, sync: bool) -> None:
        partial, begun = self._layout.work / f"{worker}.{put.name.replace('/', '.')}.partial", self._partials[worker]
        begun.add(partial)
        try:
            await _append(partial, put, sync and put.last)
            if put.last:
                partial.replace(with_folder(path))  # If the worker has gone, so has this file.
                begun.discard(partial)
        except OSError:
            partial.unlink(missing_ok=True)
            begun.discard(partial)
            raise


async def _append(path: Path, put: PutFile, sync: bool) -> None:
    def write() -> None:
        with file:
            if file.tell() != put.offset:
                raise OSError(errno.EINVAL, "a piece is missing")
            file.write(put.data)
            if sync:
                file.flush()
                os.fsync(file.fileno())

    file = with_folder(path).open("ab" if put.offset else "wb")
    await asyncio.to_thread(write)


def _read(path: Path, offset: int) -> FileReply:
    if path.is_dir():
        return FileReply(data="\n".join(entry.name for entry in path.glob("[!.]*")).encode())
    with path.open("rb") as file:
        data = os.pread(file.fileno(), PIECE_BYTES, offset)
    return FileReply(data=data, last=len(data) < PIECE_BYTES)
