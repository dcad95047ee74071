"""What the fleet needs of a worker's process, and how one is started on this host."""

import asyncio
import contextlib
import contextvars
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from stagepipe.config.plan import PoolPlan
from stagepipe.config.secrets import KEY_VARIABLES
from stagepipe.engine.storage.folders import Folders
from stagepipe.logs import model_variables


@dataclass(frozen=True)
class LogSettings:
    level: str = "warning"
    format: str = "text"


OnExit = Callable[[str], object]
"""Called once on the event loop, with what became of the process."""


class Process(Protocol):
    pid: int
    """0 if it is not a child of this process."""

    def kill(self) -> None: ...


Launch = Callable[[str, PoolPlan, OnExit], Process]
"""Starts the worker of that id, or raises OSError."""


class UnmanagedProcess:
    """Someone else's process. It cannot be killed, but once it is no member nothing that it does counts."""

    pid = 0

    def __init__(self, on_exit: OnExit) -> None:
        self._on_exit: OnExit | None = on_exit

    def kill(self, reason: str = "left") -> None:
        on_exit, self._on_exit = self._on_exit, None
        if on_exit:
            asyncio.get_running_loop().call_soon(on_exit, reason)


class LocalProcess:
    """It has a process group of its own, so that Ctrl-C reaches only the front process, which then shuts down."""

    def __init__(self, folders: Folders, logs: LogSettings, worker: str, pool: PoolPlan, on_exit: OnExit) -> None:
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
        self._context = contextvars.copy_context()  # It says which model log lines are about.
        threading.Thread(target=self._wait, name=f"wait-{worker}", daemon=True).start()

    def kill(self) -> None:
        if self._process.returncode is None:
            self._kill_group()

    def _wait(self) -> None:
        status = self._process.wait()
        self._kill_group()  # Whatever a stage started.
        assert self._process.stdin
        self._process.stdin.close()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._on_exit, describe_exit(status), context=self._context)

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


def describe_exit(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"was killed by {_signal_name(-status)}"


def thread_variables(pool: PoolPlan) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(pool.settings.threads))


def _environment(pool: PoolPlan, logs: LogSettings) -> dict[str, str]:
    shows_bars = sys.stderr is not None and sys.stderr.isatty() and logs.format == "text"
    defaults = {"TOKENIZERS_PARALLELISM": "false"} | ({} if shows_bars else {"HF_HUB_DISABLE_PROGRESS_BARS": "1"})
    inherited = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES.values()}
    return defaults | inherited | thread_variables(pool) | model_variables()


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
