"""A worker's memory. A job's peak is, on a GPU, what torch allocated; on a CPU, the process's resident size."""

import contextlib
import ctypes
import math
import re
import resource
import sys
import time
from pathlib import Path

import torch

_REUSE_S = 0.05
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.


def return_free_pages() -> None:
    """The allocator keeps what it has had, and large tensors of changing sizes leave ever more of it unusable."""
    if _TRIM:
        _TRIM(0)


class PeakMemory:
    """Asking the system costs as much as a tiny job, so jobs that end close together share a figure."""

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
