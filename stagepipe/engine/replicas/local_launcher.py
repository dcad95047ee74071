"""Starts workers on this host, through the fork server in `worker/fork_server.py`."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

import msgspec

from stagepipe.config.environment import environment_without_keys
from stagepipe.config.plan import Plan, PoolPlan
from stagepipe.config.stage_catalog import BUILT_IN_STAGES
from stagepipe.engine.replicas.launcher import Launcher, OnExit, WorkerProcess, describe_exit, thread_variables
from stagepipe.errors import StartupError
from stagepipe.logs import LogSettings, model_variables
from stagepipe.protocol.forking import ForkServerArgs, LocalWorkerArgs

logger = logging.getLogger(__name__)

START_METHOD_VARIABLE = "STAGEPIPE_START_METHOD"
_STUCK_AFTER_S = 2.0
"""A fork server that has done its imports answers far sooner than this."""


class LocalLauncher(Launcher):
    """Keeps a fork server for each thread count, since OpenMP and BLAS read theirs when they are imported."""

    def __init__(self, plan: Plan, logs: LogSettings) -> None:
        method = os.environ.get(START_METHOD_VARIABLE) or ("fork" if sys.platform == "linux" else "spawn")
        if method not in ("fork", "spawn"):
            raise StartupError(f"{START_METHOD_VARIABLE}: expected 'fork' or 'spawn', got {method!r}")
        self._may_fork = method == "fork"
        self._pools = plan.pools
        self._logs = logs
        self._servers: dict[int, _ForkServerClient] = {}

    def launch(self, worker: str, pool: PoolPlan, device: str, on_exit: OnExit) -> WorkerProcess:
        server = self._servers.get(pool.settings.threads)
        if server is None or server.has_exited:
            server = self._servers[pool.settings.threads] = self._start_server(pool, replaces=server)
        args = LocalWorkerArgs(worker, pool.name, device, self.target.socket, self._logs.level, self._logs.format)
        return _LocalProcess(server, args, on_exit)

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()

    def _start_server(self, pool: PoolPlan, replaces: "_ForkServerClient | None") -> "_ForkServerClient":
        if replaces:
            logger.warning("the fork server %s; starting another", describe_exit(replaces.close()))
        alike = [other for other in self._pools if other.settings.threads == pool.settings.threads]
        args = ForkServerArgs(
            run_folder=str(self.target.run_folder),
            may_fork=self._may_fork,
            modules=_built_in_modules(alike),
            model=pool.settings.model,
            revision=pool.settings.revision,
            log_level=self._logs.level,
            log_format=self._logs.format,
        )
        return _ForkServerClient(args, self._environment(pool))

    def _environment(self, pool: PoolPlan) -> dict[str, str]:
        shows_bars = sys.stderr is not None and sys.stderr.isatty() and self._logs.format == "text"
        defaults = {"TOKENIZERS_PARALLELISM": "false"} | ({} if shows_bars else {"HF_HUB_DISABLE_PROGRESS_BARS": "1"})
        return defaults | environment_without_keys() | thread_variables(pool) | model_variables()


class _ForkServerClient:
    """Runs one fork server, in a process group of its own so that Ctrl-C reaches only the front process."""

    def __init__(self, args: ForkServerArgs, environment: dict[str, str]) -> None:
        self.pending: set[_LocalProcess] = set()
        """Holds the workers that it has not forked yet."""
        self._requests, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", "stagepipe.worker.fork_server", msgspec.json.encode(args).decode()]
        with theirs:
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), env=environment, process_group=0)
        self._requests.setblocking(False)

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def request(self, lifeline: socket.socket) -> None:
        socket.send_fds(self._requests, [b"+"], [lifeline.fileno()])

    def close(self) -> int:
        """Ends the server, but not the workers that it has forked. Returns its exit status."""
        self._process.kill()
        status = self._process.wait()
        self._requests.close()
        return status


class _LocalProcess(WorkerProcess):
    """Follows one local worker through its lifeline, a socket that is also the worker's stdin.

    The worker reads its arguments from it, and exits when it closes. The fork server writes two lines to it: the
    worker's pid, or else minus an errno, and later its exit status.
    """

    def __init__(self, server: _ForkServerClient, args: LocalWorkerArgs, on_exit: OnExit) -> None:
        super().__init__(on_exit)
        self._server = server
        self._received = b""
        self._requested_at = time.monotonic()
        self._lifeline, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            undo.callback(self._lifeline.close)
            self._lifeline.sendall(msgspec.json.encode(args) + b"\n")
            server.request(theirs)
            undo.pop_all()
        server.pending.add(self)
        asyncio.get_running_loop().add_reader(self._lifeline.fileno(), self._read)

    def kill(self) -> None:
        if self._lifeline.fileno() < 0:
            return
        if self.pid:
            self._kill_group()
            return
        if self._server.pending == {self} and time.monotonic() - self._requested_at > _STUCK_AFTER_S:
            self._server.close()  # If it is stuck, it would hold up every later launch.
        self._end("was stopped")

    def _read(self) -> None:
        data = b""
        with contextlib.suppress(ConnectionResetError):
            data = self._lifeline.recv(64)
        self._received += data
        numbers = [int(line) for line in self._received.split(b"\n")[:-1]]
        if numbers and numbers[0] < 0:
            self._end(f"could not be forked: {os.strerror(-numbers[0])}")
            return
        if numbers:
            self.pid = numbers[0]
            self._server.pending.discard(self)
        if len(numbers) > 1:
            self._end(describe_exit(numbers[1]))
        elif not data:
            self._end("exited" if self.pid else describe_exit(self._server.close()))

    def _end(self, reason: str) -> None:
        self._server.pending.discard(self)
        if self.pid:
            self._kill_group()  # A stage may have started processes of its own.
        asyncio.get_running_loop().remove_reader(self._lifeline.fileno())
        self._lifeline.close()
        self.report_exit(reason)

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


def _built_in_modules(pools: Sequence[PoolPlan]) -> list[str]:
    """Other people's stages are imported after the fork, because importing them could start threads or CUDA."""
    stages = [BUILT_IN_STAGES[name] for pool in pools for name in pool.settings.uses if name in BUILT_IN_STAGES]
    return sorted({stage.target.partition(":")[0] for stage in stages})
