"""Measures a worker's memory, and gives back what it does not need.

A job's peak is, on a GPU, what torch allocated; on a CPU, the process's resident size.
"""

import contextlib
import ctypes
import math
import re
import resource
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch

from stagepipe.protocol.from_worker import OutOfMemory
from stagepipe.stages.ranks import Ranks
from stagepipe.worker.ranks.leader import Leader

_REUSE_S = 0.05
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.


def return_free_pages() -> None:
    """The allocator keeps what it has had, and large tensors of changing sizes leave ever more of it unusable."""
    if _TRIM:
        _TRIM(0)


class PeakMemory:
    """Reads a job's peak memory.

    Asking the system costs as much as a tiny job, so jobs that end close together share a figure.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._megabytes = 0.0
        self._read_at = -math.inf
        self._is_reset = False

    def reset(self) -> None:
        if self._is_reset:
            return
        self._is_reset = True
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            with contextlib.suppress(OSError):
                Path("/proc/self/clear_refs").write_bytes(b"5")

    def megabytes(self) -> float:
        if (now := time.monotonic()) - self._read_at > _REUSE_S:
            self._megabytes, self._read_at, self._is_reset = self._read(), now, False
        return self._megabytes

    def _read(self) -> float:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device) / 2**20
        with contextlib.suppress(OSError):
            if found := re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes()):
                return int(found[1]) / 2**10
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


_LONGEST_WAIT_S = 30.0
"""A neighbour can free blocks only once the kernels that it has queued are done, which may take a whole step."""


class CardMemory:
    """Does a worker's part in sharing a card's memory with other processes."""

    def __init__(self, ranks: Ranks, send: Callable[[OutOfMemory], None]) -> None:
        self._ranks = ranks
        self._send = send
        self._answered = threading.Event()

    def release(self) -> None:
        """Gives the blocks that torch has cached back to the driver, on every rank. It may wait for the card."""
        if isinstance(self._ranks, Leader):
            self._ranks.release_memory()
        torch.cuda.empty_cache()

    def ask_neighbours(self, step_limit_s: float) -> None:
        """Waits until they have released theirs, but not so long that this worker would be taken for hung."""
        self._answered.clear()
        self._send(OutOfMemory())
        self._answered.wait(min(_LONGEST_WAIT_S, step_limit_s / 4))

    def stop_waiting(self) -> None:
        self._answered.set()
