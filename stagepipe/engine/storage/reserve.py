"""Keeps a little of the disk in hand, because deleting a job, and starting up, both need room to write."""

import contextlib
import os
import shutil
from pathlib import Path

from stagepipe.engine.storage.job_store import StorageUnavailableError

_BYTES = 2**20


class DiskReserve:
    """Holds space in a file, and gives it up when the disk is full."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def require_space(self) -> None:
        """Raises unless there is room beside the reserve, which is taken again if it was given up."""
        try:
            is_held = self._path.exists()
            if (free := shutil.disk_usage(self._path.parent).free) < (_BYTES if is_held else 2 * _BYTES):
                raise StorageUnavailableError(f"{free} bytes are free")
            if not is_held:
                self._path.write_bytes(os.urandom(_BYTES))  # A file system may store zeros in no space.
        except OSError as error:
            self.release()
            raise StorageUnavailableError(error.strerror) from None

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
