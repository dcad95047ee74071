"""Defines the file store, which keeps the files of ended jobs, and implements it in a folder."""

import asyncio
import contextlib
import os
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from stagepipe.engine.storage.job_store import StorageUnavailableError
from stagepipe.protocol.files import with_folder


class FileStore(ABC):
    """Keeps files by name, which may have slashes. Any call but `path_of` may raise StorageUnavailableError."""

    @abstractmethod
    async def put(self, files: Mapping[str, Path]) -> None:
        """Stores each file durably under its name, in place of any that has it. The originals stay."""

    @abstractmethod
    async def get(self, name: str, target: Path) -> None:
        """Copies a file out of the store. If there is none of that name, nothing is written."""

    @abstractmethod
    async def fetch(self, name: str) -> None:
        """Makes a file readable at `path_of` for the moment, if it is there."""

    @abstractmethod
    def path_of(self, name: str) -> Path:
        """Where a stored file can be read, once it has been fetched."""

    @abstractmethod
    async def signed_url(self, name: str, headers: Mapping[str, str]) -> str | None:
        """Where a client should download the file with these headers, if not from this server."""

    @abstractmethod
    async def delete(self, names: Iterable[str]) -> None:
        """A name that ends in a slash stands for all that begin with it. One that is not there is no error."""

    @abstractmethod
    async def check(self) -> None:
        """Raises if the store cannot be reached."""


class FolderFileStore(FileStore):
    """Keeps files in one folder, as hard links where it can."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def put(self, files: Mapping[str, Path]) -> None:
        def link_all() -> None:
            for name, source in files.items():
                link_or_copy(source, self.path_of(name), sync=True)
            for folder in {self._folder / parent for name in files for parent in Path(name).parents}:
                fsync(folder)

        with as_storage_error():
            await asyncio.to_thread(link_all)

    async def get(self, name: str, target: Path) -> None:
        with as_storage_error(), contextlib.suppress(FileNotFoundError):
            await asyncio.to_thread(link_or_copy, self.path_of(name), target)

    async def fetch(self, name: str) -> None:
        pass

    def path_of(self, name: str) -> Path:
        return self._folder / name

    async def signed_url(self, name: str, headers: Mapping[str, str]) -> None:
        return None

    async def delete(self, names: Iterable[str]) -> None:
        def unlink_all() -> None:
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    (shutil.rmtree if name.endswith("/") else os.unlink)(self.path_of(name))

        with as_storage_error():
            await asyncio.to_thread(unlink_all)

    async def check(self) -> None:
        with as_storage_error():
            await asyncio.to_thread(self._folder.stat)


def link_or_copy(source: Path, target: Path, sync: bool = False) -> None:
    """A reader of `target` sees the old file or the new one, never a part."""
    partial = with_folder(target).with_name(f"{target.name}.{secrets.token_hex(4)}")
    try:
        try:
            os.link(source, partial if target.exists() else target)
        except OSError:
            shutil.copyfile(source, partial)  # Not every file system has hard links.
        written = partial if partial.exists() else target
        if sync:
            fsync(written)
        written.replace(target)
    finally:
        partial.unlink(missing_ok=True)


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
