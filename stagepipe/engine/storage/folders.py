"""Claims the state folder, which lasts, and the run folder, which holds this run's private sockets."""

import contextlib
import fcntl
import os
import secrets
import shutil
import tempfile
from pathlib import Path

from stagepipe.engine.storage.job_store import StorageUnavailableError
from stagepipe.engine.storage.reserve import DiskReserve
from stagepipe.errors import StartupError
from stagepipe.protocol.files import CACHE, FileLayout

_RUN_PREFIX = "stagepipe-"
_CONTROL, _DESCRIPTORS = "control", "descriptors"
_LONGEST_SOCKET_FOLDER = 60  # A Unix socket's whole path may have 103 bytes on macOS, 107 on Linux.


class Folders:
    """Locks the state folder for one server, and clears what the last run left.

    With no `state` folder, a temporary one is used and nothing is kept.
    """

    def __init__(self, state: Path | None) -> None:
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
        self.run = Path(tempfile.mkdtemp(prefix=_RUN_PREFIX, dir=None if is_short else "/tmp"))
        self.control_address = f"ipc://{self.run / _CONTROL}"
        self.descriptor_socket = str(self.run / _DESCRIPTORS)
        self.state = state.expanduser().resolve() if state else self.run / "state"
        self.database = self.state / "jobs.sqlite3"
        self.results = self.state / "results"
        self.reserve = DiskReserve(self.state / "reserve")
        # Each run has a work folder of its own, because a killed run's workers may write for a moment longer.
        self.layout = FileLayout(self.state, self.state / "unfinished" / f"run-{secrets.token_hex(4)}")
        self._lock: int | None = None
        self._has_claimed = False
        try:
            self._claim()
            self._has_claimed = True
        except OSError as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise StartupError(f"another server is using the state folder {self.state}; see --state-dir") from None
            raise StartupError(f"cannot use the state folder {self.state}: {error.strerror}") from None

    def close(self) -> None:
        shutil.rmtree(self.layout.work, ignore_errors=True)
        shutil.rmtree(self.run, ignore_errors=True)
        if self._has_claimed:
            self.reserve.refill()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _claim(self) -> None:
        self.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = os.open(self.state / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _remove_sockets(Path(os.fsdecode(os.read(self._lock, 4096)).strip()))
        for leftover in (self.state / CACHE, *self.layout.work.parent.glob("run-*")):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            self.reserve.require_space()
        except StorageUnavailableError:
            self.reserve.release()
        os.pwrite(self._lock, os.fsencode(self.run).ljust(256), 0)
        self.results.mkdir(exist_ok=True)
        self.layout.create_folders()


def _remove_sockets(run: Path) -> None:
    """A run whose processes were all killed at once had nobody left to clean up."""
    if run.name.startswith(_RUN_PREFIX):
        with contextlib.suppress(OSError):
            for name in (_CONTROL, _DESCRIPTORS):
                (run / name).unlink(missing_ok=True)
            run.rmdir()
