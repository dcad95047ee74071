"""Starts and ends worker processes on this host."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass

from stagepipe.config.plan import Pool
from stagepipe.config.secrets import KEY_VARIABLES
from stagepipe.engine.folders import Folders


@dataclass(frozen=True)
class LogSettings:
    level: str = "warning"
    format: str = "text"


class LocalProcess:
    """It has a process group of its own, so that Ctrl-C reaches only the front process, which then shuts down."""

    def __init__(
        self, worker: str, pool: Pool, folders: Folders, logs: LogSettings, on_exit: Callable[[str], object]
    ) -> None:
        command = [
            *(sys.executable, "-P", "-m", "stagepipe.worker"),
            *("--id", worker, "--stage", pool.name),
            *("--control", folders.control_address, "--run-folder", str(folders.run)),
            *("--log-level", logs.level, "--log-format", logs.format),
        ]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, env=_environment(pool, logs), process_group=0)
        self.pid = self._process.pid
        self._loop = asyncio.get_running_loop()
        self._on_exit = on_exit
        threading.Thread(target=self._wait, name=f"wait-{worker}", daemon=True).start()

    def kill(self) -> None:
        if self._process.returncode is None:
            self._kill_group()

    def _wait(self) -> None:
        status = self._process.wait()
        self._kill_group()  # Whatever a stage started.
        assert self._process.stdin
        self._process.stdin.close()
        reason = f"exited with status {status}" if status >= 0 else f"was killed by {_signal_name(-status)}"
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._on_exit, reason)

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


def _environment(pool: Pool, logs: LogSettings) -> dict[str, str]:
    threads = str(pool.settings.threads)
    shows_bars = sys.stderr is not None and sys.stderr.isatty() and logs.format == "text"
    defaults = {"TOKENIZERS_PARALLELISM": "false"} | ({} if shows_bars else {"HF_HUB_DISABLE_PROGRESS_BARS": "1"})
    inherited = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES.values()}
    return defaults | inherited | {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
