"""Does the timing and copying that keep a GPU's compute stream fed. On a CPU they are the plain operations."""

import time
from collections.abc import Callable, Sequence
from functools import cache

import torch

from stagepipe.payload import packing

Wait = Callable[[], None]


class Stopwatch:
    """Times steps as the device runs them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.restart()

    def restart(self) -> None:
        self._began = self._mark()

    def lap_s(self) -> float:
        """Waits for the device. Once a step, that is what makes progress true and lets a job stop within a step."""
        began, self._began = self._began, self._mark()
        if isinstance(began, torch.cuda.Event) and isinstance(self._began, torch.cuda.Event):
            self._began.synchronize()
            return float(began.elapsed_time(self._began)) / 1000
        assert isinstance(began, float) and isinstance(self._began, float)
        return self._began - began

    def _mark(self) -> float | torch.cuda.Event:
        if self._device.type != "cuda":
            return time.monotonic()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


def select(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def host_buffer(nbytes: int, pinned: bool) -> torch.Tensor:
    return torch.zeros(nbytes, dtype=torch.uint8, pin_memory=pinned)


def start_copy(pieces: packing.Pieces, buffer: torch.Tensor) -> Wait:
    """The sources may change as soon as this returns. The buffer is whole once the returned function has."""
    packing.copy_pieces([(offset, piece) for offset, piece in pieces if not piece.is_cuda], buffer)
    return _download([(buffer[at : at + piece.numel()], piece.clone()) for at, piece in pieces if piece.is_cuda])


def start_download(tensor: torch.Tensor) -> tuple[torch.Tensor, Wait]:
    """For a tensor that will not change."""
    if not tensor.is_cuda:
        return tensor, lambda: None
    on_host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return on_host, _download([(on_host, tensor.contiguous())])


def upload(tensor: torch.Tensor, device: torch.device, copy: bool) -> torch.Tensor:
    """It blocks, so it is for a thread other than the one that computes."""
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device, copy=copy)
    stream = _side_stream(device, "up")
    with torch.cuda.stream(stream):
        moved = tensor.pin_memory().to(device, non_blocking=True)
    moved.record_stream(torch.cuda.default_stream(device))
    stream.synchronize()
    return moved


def _download(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Wait:
    if not pairs:
        return lambda: None
    device = pairs[0][1].device
    stream = _side_stream(device, "down")
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        for target, source in pairs:
            target.copy_(source, non_blocking=True)
            source.record_stream(stream)  # Or its memory could be reused while the copy still reads it.
    copied = stream.record_event()

    def wait() -> None:
        select(device)  # The waiting thread's device is 0 until it is set, and it would get a context there.
        copied.synchronize()

    return wait


@cache
def _side_stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
