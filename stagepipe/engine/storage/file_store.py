"""Defines the file store, which keeps the files of ended jobs, and implements it in a folder."""

import asyncio
import contextlib
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from stagepipe.engine.storage.job_store import StorageUnavailableError
from stagepipe.protocol.files import with_folder


class FileStore(ABC):
    """Keeps files by name. Any call but `path_of` may raise StorageUnavailableError."""

    @abstractmethod
    async def put(self, files: Mapping[str, Path]) -> None:
        """Stores each file durably under its name, in place of any that has it. The originals stay."""

    @abstractmethod
    def path_of(self, name: str) -> Path:
        """Where a stored file can be read."""

    @abstractmethod
    async def delete(self, names: Iterable[str]) -> None:
        """A name that is not there is no error."""


class FolderFileStore(FileStore):
    """Keeps files in one folder, as hard links where it can."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def put(self, files: Mapping[str, Path]) -> None:
        def link_all() -> None:
            for name, source in files.items():
                target = with_folder(self.path_of(name))
                target.unlink(missing_ok=True)
                try:
                    os.link(source, target)
                except OSError:
                    shutil.copyfile(source, target)  # Not every file system has hard links.
                fsync(target)
            if files:
                fsync(self._folder)

        with as_storage_error():
            await asyncio.to_thread(link_all)

    def path_of(self, name: str) -> Path:
        return self._folder / name

    async def delete(self, names: Iterable[str]) -> None:
        def unlink_all() -> None:
            for name in names:
                self.path_of(name).unlink(missing_ok=True)

        with as_storage_error():
            await asyncio.to_thread(unlink_all)


@contextlib.contextmanager
def as_storage_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageUnavailableError(error.strerror) from None


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
