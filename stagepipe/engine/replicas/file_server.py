"""The front process's end of file shipping: what a worker on another host may read and write here."""

import asyncio
import contextlib
import errno
import os
import re
from collections.abc import Callable
from pathlib import Path

from stagepipe.engine.storage.folders import Folders
from stagepipe.protocol import file_transfer, files
from stagepipe.protocol.file_transfer import FileReply, GetFile, PutFile
from stagepipe.transport.connection import PIECE_BYTES

_WORD = r"[A-Za-z0-9_-]{1,100}"
_NAMES = re.compile(
    rf"{file_transfer.WORK}/(?P<attempt>[0-9]{{1,18}})\.(?P<kind>{_WORD})"
    rf"|{file_transfer.CACHE}/[0-9a-f]{{64}}"
    rf"|{file_transfer.CHECKPOINTS}/{_WORD}\.(?:{_WORD}|{files.TRAJECTORY}/{_WORD}\.[0-9]{{1,9}})"
)


class FileServer:
    """Files are created and renamed on the event loop, so that none appears after its worker's exit was handled."""

    def __init__(
        self, folders: Folders, is_member: Callable[[str], bool], writes_result: Callable[[str, int], bool]
    ) -> None:
        self._areas = dict(zip(file_transfer.AREAS, (folders.work, folders.cache, folders.checkpoints), strict=True))
        self._work = folders.work
        self._is_member = is_member
        self._writes_result = writes_result

    async def answer(self, worker: str, request: file_transfer.FileRequest) -> FileReply:
        found = _NAMES.fullmatch(request.name)
        if not (found and self._is_member(worker) and self._may_touch(worker, found)):
            return FileReply(errno=errno.EPERM)
        if isinstance(request, PutFile) and request.name.endswith(f".{files.IMAGE}"):
            return FileReply(errno=errno.EPERM)
        area, _, name = request.name.partition("/")
        path = self._areas[area] / name
        try:
            if isinstance(request, GetFile):
                return await asyncio.to_thread(_read, path, request.offset)
            if area == file_transfer.WORK:
                await _append(path, request, sync=False)  # The store syncs a result when it takes it.
            else:
                await self._put_whole(worker, path, request, sync=area == file_transfer.CHECKPOINTS)
        except OSError as error:
            return FileReply(errno=error.errno or errno.EIO)
        except OverflowError:
            return FileReply(errno=errno.EINVAL)
        return FileReply()

    def forget(self, worker: str) -> None:
        for path in self._work.glob(f"{worker}.*.partial"):
            with contextlib.suppress(OSError):
                path.unlink()

    def _may_touch(self, worker: str, name: re.Match[str]) -> bool:
        attempt = name["attempt"]
        return not attempt or (name["kind"] in files.FILE_KINDS and self._writes_result(worker, int(attempt)))

    async def _put_whole(self, worker: str, path: Path, put: PutFile, sync: bool) -> None:
        partial = self._work / f"{worker}.{put.name.replace('/', '.')}.partial"
        try:
            await _append(partial, put, sync and put.last)
            if put.last:
                path.parent.mkdir(exist_ok=True)
                partial.replace(path)  # If the worker has gone, so has this file.
        except OSError:
            partial.unlink(missing_ok=True)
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

    file = path.open("ab" if put.offset else "wb")
    await asyncio.to_thread(write)


def _read(path: Path, offset: int) -> FileReply:
    if path.is_dir():
        return FileReply(data="\n".join(entry.name for entry in path.glob("[!.]*")).encode())
    with path.open("rb") as file:
        data = os.pread(file.fileno(), PIECE_BYTES, offset)
    return FileReply(data=data, last=len(data) < PIECE_BYTES)
