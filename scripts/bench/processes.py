"""A peer's processes, held so that they can be paused and so that nothing of them is left."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from tests.support.server import ROOT, is_gone, wait_for

_GRACE_S = 5


class ProcessTree:
    def __init__(self, root: psutil.Popen, log: Path) -> None:
        self.root = root
        self._log = log
        self._seen: set[psutil.Process] = set()

    def assert_running(self) -> None:
        assert self.root.poll() is None, f"{self.root.args} exited:\n{self._log.read_text(errors='replace')[-4000:]}"

    def pause(self) -> None:
        """An idle Ray cluster still takes CPU time, which would be charged to whoever is being measured."""
        self._to_all("suspend")

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        self._to_all("resume")
        yield
        self.pause()

    def end(self) -> None:
        """Gently at first, because a killed process leaves its semaphores in /dev/shm."""
        self._to_all("resume")
        with contextlib.suppress(psutil.NoSuchProcess, AssertionError):
            self.root.terminate()
            wait_for(lambda: all(map(is_gone, self._members())), _GRACE_S)
        self.pause()  # Or one of them might replace another.
        self._to_all("kill")
        self.root.wait()
        wait_for(lambda: all(map(is_gone, self._seen)), what="a peer's processes to end")

    def _members(self) -> set[psutil.Process]:
        """They are remembered, because an orphan can no longer be found from the root."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen |= {self.root, *self.root.children(recursive=True)}
        return self._seen

    def _to_all(self, method: str) -> None:
        for process in self._members():
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, method)()


@contextlib.contextmanager
def run_module(
    module: str, *arguments: object, env: Mapping[str, str] | None = None, pass_fds: Sequence[int] = ()
) -> Iterator[ProcessTree]:
    """Its temporary files go to a folder of its own."""
    with tempfile.TemporaryDirectory(prefix="") as folder:  # Ray's socket paths leave little room.
        log = Path(folder, "log")
        with log.open("wb") as output:
            root = psutil.Popen(
                [sys.executable, "-m", module, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=ROOT,
                pass_fds=pass_fds,
                env={**os.environ, "TMPDIR": folder, **(env or {})},
            )
        tree = ProcessTree(root, log)
        try:
            yield tree
        finally:
            tree.end()
