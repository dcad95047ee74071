"""Defines what the replica manager needs of whatever starts its workers."""

import asyncio
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from stagepipe.config.plan import PoolPlan
from stagepipe.protocol.addresses import Address

OnExit = Callable[[str], object]
"""It is called once on the event loop, with what became of the process."""


@dataclass(frozen=True)
class ControlTarget:
    """Says how workers reach the front process: by a socket in `run_folder`, or from other hosts by `port`."""

    run_folder: Path
    socket: str
    port: Address | None = None
    key: bytes | None = None


class WorkerProcess:
    """Stands for a worker's process. The base class is an unmanaged worker's, whose `kill` only reports an exit."""

    pid = 0
    """It stays 0 unless the process is on this host."""

    def __init__(self, on_exit: OnExit) -> None:
        self._on_exit: OnExit | None = on_exit

    def kill(self) -> None:
        self.report_exit("left")

    def report_exit(self, reason: str) -> None:
        on_exit, self._on_exit = self._on_exit, None
        if on_exit:
            asyncio.get_running_loop().call_soon(on_exit, reason)


class Launcher(ABC):
    """Starts workers. The engine calls `connect`, then sets `target`, and only then calls `launch`."""

    is_remote: ClassVar[bool] = False
    """Its workers come in through the control port."""
    target: ControlTarget

    async def connect(self) -> Address | None:
        """A remote launcher returns a free port on the address by which its workers know this host."""
        return None

    @abstractmethod
    def launch(self, worker: str, pool: PoolPlan, device: str, on_exit: OnExit) -> WorkerProcess:
        """Starts the worker of that id, or raises OSError."""

    async def wait_for_better_placement(self) -> list[str]:
        """Returns the pools whose workers should be replaced, once new ones would be placed better."""
        return []

    def close(self) -> None:  # noqa: B027 - it is optional
        """It is called once its workers have exited."""


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by {signal.Signals(-status).name if -status in list(signal.Signals) else f'signal {-status}'}"


def thread_variables(pool: PoolPlan) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(pool.settings.threads))
