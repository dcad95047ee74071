"""Copies files to and from a front process on another host, one piece at a time."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from stagepipe.errors import StorageError
from stagepipe.payload.trajectory import Trajectory
from stagepipe.protocol import file_transfer
from stagepipe.protocol.files import FILE_KINDS, WORK, FileLayout
from stagepipe.transport.connection import PIECE_BYTES
from stagepipe.worker.io.folders import SharedFolders


class RemoteFolders(SharedFolders):
    """Keeps private folders under `root`, in which a file lies only while it is being written or read."""

    must_sync = False

    def __init__(self, root: Path, ask: Callable[[file_transfer.FileRequest], file_transfer.FileReply]) -> None:
        super().__init__(FileLayout(root, root / WORK))
        self.layout.create_folders()
        self._root = root
        self._ask = ask
        self._delivered: dict[Path, int] = {}

    @contextlib.contextmanager
    def reading(self, path: Path) -> Iterator[Path]:
        copy = self._root / secrets.token_hex(8)  # Two threads may want the same file.
        try:
            self.fetch(path, copy)
            yield copy
        finally:
            copy.unlink(missing_ok=True)

    def deliver(self, path: Path) -> None:
        try:
            self._put(path, path.stat().st_size, is_whole=True)
        finally:
            self.drop(path)

    def deliver_part(self, path: Path, end: int) -> None:
        with _as_storage_error("stream"):
            self._put(path, end, is_whole=False)

    def deliver_outputs(self, attempt: int) -> None:
        with _as_storage_error("result"):
            for path in self._outputs(attempt):
                self.deliver(path)

    def drop_outputs(self, attempt: int) -> None:
        for path in self._outputs(attempt):
            self.drop(path)

    def drop(self, path: Path) -> None:
        self._delivered.pop(path, None)
        with contextlib.suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def trajectory(self, folder: Path) -> Trajectory:
        return _RemoteTrajectory(folder, self)

    def fetch(self, path: Path, copy: Path) -> None:
        with copy.open("wb") as file:
            while True:
                answer = self._checked(file_transfer.GetFile(self._name(path), file.tell()))
                file.write(answer.data)
                if answer.last:
                    return

    def _outputs(self, attempt: int) -> list[Path]:
        return [path for kind in FILE_KINDS if (path := self.layout.output(attempt, kind)).exists()]

    def _put(self, path: Path, end: int, is_whole: bool) -> None:
        with path.open("rb") as file:
            file.seek(self._delivered.get(path, 0))
            while True:
                start = file.tell()
                data = file.read(min(end - start, PIECE_BYTES))
                is_all = file.tell() >= end or not data
                self._checked(file_transfer.PutFile(self._name(path), start, data, is_whole and is_all))
                if is_all:
                    self._delivered[path] = end
                    return

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def _checked(self, request: file_transfer.FileRequest) -> file_transfer.FileReply:
        if (answer := self._ask(request)).errno:
            raise OSError(answer.errno, os.strerror(answer.errno))
        return answer


class _RemoteTrajectory(Trajectory):
    """Uploads each recorded step, and fetches the steps that other workers recorded."""

    def __init__(self, folder: Path, folders: RemoteFolders) -> None:
        super().__init__(folder)
        self._folders = folders

    def record(self, name: str, index: int, tensor: torch.Tensor) -> None:
        super().record(name, index, tensor)
        with _as_storage_error("trajectory"):
            self._folders.deliver(self.path_of(name, index))

    def recorded(self, name: str, index: int) -> torch.Tensor:
        self._fetch(self.path_of(name, index))
        return super().recorded(name, index)

    def write_to(self, target: Path) -> int:
        with _as_storage_error("trajectory"), self._folders.reading(self.folder) as listing:
            names = listing.read_text().split()
        for name in names:
            self._fetch(self.folder / Path(name).name)
        return super().write_to(target)

    def _fetch(self, path: Path) -> None:
        with _as_storage_error("trajectory"):
            self.folder.mkdir(exist_ok=True)
            self._folders.fetch(path, path)


@contextlib.contextmanager
def _as_storage_error(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot pass the {what} to or from the front process: {error.strerror}") from None
