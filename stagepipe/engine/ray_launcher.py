"""Has Ray place the workers. Each is an actor that runs `stagepipe worker`; nothing else passes through Ray."""

import asyncio
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from stagepipe.config.plan import Pool
from stagepipe.config.secrets import KEY_VARIABLES
from stagepipe.engine.launcher import Guest, LogSettings, OnExit, describe_exit, thread_variables
from stagepipe.errors import StartupError
from stagepipe.protocol.addresses import Address

_CONNECTING = threading.Lock()
"""A process has one connection to Ray, which its pipelines share and which lasts until it exits."""


class RayLauncher:
    def __init__(self, cluster: str, logs: LogSettings) -> None:
        self._cluster = cluster
        self._logs = logs
        self._ray: Any = None
        self._has_gpus = False
        self._own_host = ""
        self._front: tuple[Address, bytes] | None = None

    async def connect(self) -> Address:
        """Returns a free port on the address by which Ray's nodes know this host."""
        await asyncio.to_thread(self._connect)
        return Address(self._own_host, 0)

    def send_workers_to(self, control_port: Address, key: bytes) -> None:
        self._front = (control_port._replace(host=self._own_host) if control_port.is_wildcard else control_port), key

    def launch(self, worker: str, pool: Pool, on_exit: OnExit) -> "_Actor":
        assert self._front
        address, key = self._front
        gpus = pool.settings.ranks if pool.may_use_gpu and self._has_gpus else 0
        arguments = [
            *("--connect", str(address), "--stage", pool.name, "--launched-as", worker),
            *("--device", "cuda:0" if gpus else "cpu"),
            *("--log-level", self._logs.level, "--log-format", self._logs.format),
        ]
        # No CPUs are claimed, since `threads` may have been worked out for this host.
        actor = self._ray.remote(_Host).options(num_cpus=0, num_gpus=gpus, resources=dict(pool.resources)).remote()
        variables = thread_variables(pool) | {KEY_VARIABLES["cluster"]: key.hex()}
        return _Actor(self._ray, actor, actor.run.remote(arguments, variables), on_exit)

    def _connect(self) -> None:
        os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # It takes SIGTERM for a crash.
        try:
            import ray
        except ImportError:
            raise StartupError("`launcher: ray` needs Ray: install stagepipe with its extra 'ray'") from None
        self._ray = ray
        try:
            with _CONNECTING:
                if not ray.is_initialized():
                    ray.init(self._cluster, configure_logging=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise StartupError(f"cannot reach Ray at '{self._cluster}' (cluster.ray_address): {error}") from None
        self._own_host = ray.util.get_node_ip_address()
        self._has_gpus = ray.cluster_resources().get("GPU", 0) > 0


class _Actor(Guest):
    def __init__(self, ray: Any, actor: Any, running: Any, on_exit: OnExit) -> None:
        super().__init__(on_exit)
        self._ray, self._actor = ray, actor
        self._running: asyncio.Future[int] = asyncio.wrap_future(running.future())
        self._running.add_done_callback(self._on_done)

    def kill(self, reason: str = "was stopped") -> None:
        if self._actor is not None:
            self._ray.kill(self._actor)
            self._actor = None
        super().kill(reason)

    def _on_done(self, running: asyncio.Future[int]) -> None:
        if running.cancelled():
            return
        error = running.exception()
        self.kill(
            f"was lost by Ray: {' '.join(str(error).split())[:300]}" if error else describe_exit(running.result())
        )


class _Host:
    def run(self, arguments: Sequence[str], variables: dict[str, str]) -> int:
        """The worker exits when its stdin closes, and so with this actor, however that ends."""
        command = [sys.executable, "-P", "-m", "stagepipe", "worker", *arguments]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | variables) as process:
            return process.wait()
