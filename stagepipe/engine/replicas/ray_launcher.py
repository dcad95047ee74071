"""Has Ray place the workers. Each is an actor that runs `stagepipe worker`; nothing else passes through Ray."""

import asyncio
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from stagepipe.config.cluster import GPU, gpu_claims
from stagepipe.config.environment import KEY_VARIABLES
from stagepipe.config.plan import Plan, PoolPlan
from stagepipe.engine.replicas.launcher import Launcher, OnExit, WorkerProcess, describe_exit, thread_variables
from stagepipe.errors import StartupError
from stagepipe.logs import LogSettings
from stagepipe.protocol.addresses import Address

logger = logging.getLogger(__name__)

_CONNECTING = threading.Lock()
"""A process has one connection to Ray, which its pipelines share and which lasts until it exits."""
_HEAD_START_S = 15.0
"""The longest that a replica waits for those with whole cards to be placed. The cluster may have none for them."""
_SMALLEST_CLAIM = 0.0001


class RayLauncher(Launcher):
    """Shares the cluster's GPUs out among the pools, and asks Ray for an actor for each worker."""

    is_remote = True

    def __init__(self, plan: Plan, logs: LogSettings) -> None:
        self._cluster = plan.config.cluster.ray_address
        self._stages = plan.config.stages
        self._denoisers = plan.denoisers
        self._logs = logs
        self._ray: Any = None
        self._claims: dict[str, float] = {}
        self._actors: set[_RayProcess] = set()
        self._own_host = ""

    async def connect(self) -> Address:
        await asyncio.to_thread(self._connect)
        return Address(self._own_host, 0)

    async def wait_for_better_placement(self) -> list[str]:
        """Waits for a GPU if the cluster has none. An autoscaler sees the request, and can add a node for it."""
        pools = [stage.name for stage in self._stages if not (stage.is_cpu_only or self._claims[stage.name])]
        if not pools:
            return []
        logger.warning("the Ray cluster has no GPU, so stages with 'devices: auto' run on CPUs until it gets one")
        request = self._ray.util.placement_group([{GPU: _SMALLEST_CLAIM}])
        try:
            await request.ready()
        finally:
            self._ray.util.remove_placement_group(request)
        self._share_out(max(await asyncio.to_thread(self._count_gpus), 1))
        logger.warning("the Ray cluster now has a GPU, so the workers of %s are replaced", ", ".join(pools))
        return pools

    def launch(self, worker: str, pool: PoolPlan, device: str, on_exit: OnExit) -> WorkerProcess:
        port, key = self.target.port, self.target.key
        assert port and key
        address = port._replace(host=self._own_host) if port.is_wildcard else port
        gpus = self._claims[pool.name]
        arguments = [
            *("--connect", str(address), "--stage", pool.name, "--launched-as", worker),
            *("--device", "cuda:0" if gpus else "cpu"),
            *("--log-level", self._logs.level, "--log-format", self._logs.format),
        ]
        variables = thread_variables(pool) | {KEY_VARIABLES["cluster"]: key.hex()}
        return _RayProcess(self._ray, self._actors, pool, gpus, arguments, variables, on_exit)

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
        self._share_out(self._count_gpus())

    def _count_gpus(self) -> int:
        return int(self._ray.cluster_resources().get(GPU, 0))

    def _share_out(self, gpus: int) -> None:
        self._claims = gpu_claims(self._stages, self._denoisers, gpus)
        if claimed := ", ".join(f"{pool} {claim:g}" for pool, claim in self._claims.items() if claim):
            logger.info("the Ray cluster has %d GPUs; a replica of each pool claims: %s", gpus, claimed)


class _RayProcess(WorkerProcess):
    """Stands for one replica, from before Ray is asked for it. It is in `actors` until it has ended."""

    def __init__(
        self,
        ray: Any,
        actors: set["_RayProcess"],
        pool: PoolPlan,
        gpus: float,
        arguments: Sequence[str],
        variables: dict[str, str],
        on_exit: OnExit,
    ) -> None:
        super().__init__(on_exit)
        self._ray, self._actors, self._pool, self._gpus = ray, actors, pool, gpus
        self._handle: Any = None
        self._placed = asyncio.get_running_loop().create_future()
        self._running = asyncio.create_task(self._run(arguments, variables))
        self._running.add_done_callback(self._on_done)
        actors.add(self)

    def kill(self, reason: str = "was stopped") -> None:
        self._actors.discard(self)
        self._placed.cancel()
        self._running.cancel()
        if self._handle is not None:
            self._ray.kill(self._handle)
            self._handle = None
        self.report_exit(reason)

    async def _run(self, arguments: Sequence[str], variables: dict[str, str]) -> int:
        await self._wait_for_its_turn()
        resources = {name: amount for name, amount in self._pool.resources.items() if name != GPU}
        # No CPUs are claimed, since `threads` may have been worked out for this host.
        self._handle = (
            self._ray.remote(_WorkerActor).options(num_cpus=0, num_gpus=self._gpus, resources=resources).remote()
        )
        await self._handle.__ray_ready__.remote()
        self._placed.set_result(None)
        return int(await self._handle.run.remote(arguments, variables))

    async def _wait_for_its_turn(self) -> None:
        # A pool is never on CPUs and GPUs at once, since results would vary.
        on_cpus = [other._running for other in self._actors if other._pool is self._pool and not other._gpus]
        if self._gpus and on_cpus:
            await asyncio.wait(on_cpus)
        # Parts of cards that were placed first could leave no card whole.
        whole = [other._placed for other in self._actors if other._gpus >= 1]
        if 0 < self._gpus < 1 and whole:
            await asyncio.wait(whole, timeout=_HEAD_START_S)

    def _on_done(self, running: asyncio.Task[int]) -> None:
        if running.cancelled():
            return
        error = running.exception()
        self.kill(
            f"was lost by Ray: {' '.join(str(error).split())[:300]}" if error else describe_exit(running.result())
        )


class _WorkerActor:
    """Runs `stagepipe worker` as its child, on the node that Ray chose."""

    def run(self, arguments: Sequence[str], variables: dict[str, str]) -> int:
        """The worker exits when its stdin closes, and so with this actor, however that ends."""
        command = [sys.executable, "-P", "-m", "stagepipe", "worker", *arguments]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | variables) as process:
            return process.wait()
