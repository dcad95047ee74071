"""Gives a worker access to the front process's files. `worker/remote/folders.py` does the same from another host."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from stagepipe.payload.trajectory import Trajectory
from stagepipe.protocol.files import FileLayout


class SharedFolders:
    """Uses the state folder directly, so whatever is written is already with the front process."""

    must_sync = True

    def __init__(self, layout: FileLayout) -> None:
        self.layout = layout

    @contextlib.contextmanager
    def reading(self, path: Path) -> Iterator[Path]:
        """Gives the path to open."""
        yield path

    def deliver(self, path: Path) -> None:
        """The file is whole. Once this returns, it outlives this worker's host."""

    def deliver_part(self, path: Path, end: int) -> None:
        """The file is still growing."""

    def deliver_outputs(self, attempt: int) -> None:
        pass

    def drop(self, path: Path) -> None:
        """Delete this worker's own copy, if it has one."""

    def drop_outputs(self, attempt: int) -> None:
        pass

    def trajectory(self, folder: Path) -> Trajectory:
        return Trajectory(folder)
