"""Keeps a little of the disk in hand, because deleting a job, and starting up, both need room to write."""

import contextlib
import os
import shutil
from pathlib import Path

from stagepipe.engine.storage.file_store import as_storage_error
from stagepipe.engine.storage.job_store import StorageUnavailableError

_BYTES = 2**20


class DiskReserve:
    """Holds space in a file, and gives it up when the disk is full."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def require_space(self) -> None:
        """Raises unless there is room beside the reserve."""
        self.refill()
        with as_storage_error():
            free = shutil.disk_usage(self._path.parent).free
        if free < _BYTES:
            raise StorageUnavailableError(f"{free} bytes are free")

    def is_disk_full(self) -> bool:
        try:
            self.require_space()
        except StorageUnavailableError:
            return True
        return False

    def refill(self) -> None:
        """Takes back as much as fits, before another program does."""
        with contextlib.suppress(OSError), self._path.open("ab", buffering=0) as file:
            file.write(os.urandom(max(_BYTES - file.tell(), 0)))  # A file system may store zeros in no space.

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
