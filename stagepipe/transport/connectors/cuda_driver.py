"""Wraps every CUDA call that the cuda_ipc connector makes.

Memory comes straight from the driver, not from torch's allocator: such a block can always be exported, also under
expandable segments, and its handle is 64 plain bytes that name no device index.
"""

import ctypes
from typing import NamedTuple

import torch

_LAZY_PEER_ACCESS = 1
_OUT_OF_MEMORY = 2
_BREAKS_THE_CONTEXT = (214, 226, 700, 702, 710, *range(714, 720), 721, 810, 911)
"""After these every call fails: an ECC or contained error, an illegal address or instruction, a failed assert or
launch, leaked tensor memory, an end by the MPS server, and a fault in an external device."""


class _MemoryHandle(ctypes.Structure):
    """Mirrors the driver's CUipcMemHandle."""

    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class Allocation(NamedTuple):
    """Describes one exported block of GPU memory."""

    address: int
    nbytes: int
    handle: bytes
    """By which another process opens it."""


class CudaDriver:
    """Allocates, exports, opens and copies blocks on one card."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        torch.cuda.init()
        self._library = ctypes.CDLL("libcuda.so.1")
        self._context = ctypes.c_void_p()
        card = ctypes.c_int()
        self._check("cuInit", 0)
        self._check("cuDeviceGet", ctypes.byref(card), device.index)
        self._check("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), card)
        self.visible_cards = [
            str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())
        ]
        self.card = self.visible_cards[device.index]
        self._read_stream = torch.cuda.Stream(device)
        self._spare: list[Allocation] = []

    def allocate(self, nbytes: int) -> Allocation:
        """A block of at least that size."""
        if fitting := [block for block in self._spare if block.nbytes >= nbytes]:
            self._spare.remove(smallest := min(fitting, key=lambda block: block.nbytes))
            return smallest
        address, handle = ctypes.c_uint64(), _MemoryHandle()
        torch.cuda.empty_cache()  # Torch may hold all the free memory by now. This happens once for each slot.
        self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(nbytes))
        try:
            self._call("cuIpcGetMemHandle", ctypes.byref(handle), address)
        except OSError:
            self._call("cuMemFree_v2", address)
            raise
        return Allocation(address.value, nbytes, bytes(handle))

    def recycle(self, block: Allocation) -> None:
        """Keeps it for `allocate`. Freeing a block that another process still has open is undefined behaviour."""
        self._spare.append(block)

    def open(self, handle: bytes) -> int:
        address = ctypes.c_uint64()
        copy = _MemoryHandle.from_buffer_copy(handle)
        self._call("cuIpcOpenMemHandle_v2", ctypes.byref(address), copy, _LAZY_PEER_ACCESS)
        return address.value

    def close(self, address: int) -> None:
        self._call("cuIpcCloseMemHandle", ctypes.c_uint64(address))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Queue a copy on torch's current stream."""
        stream = ctypes.c_void_p(torch.cuda.current_stream(self.device).cuda_stream)
        self._call("cuMemcpyAsync", ctypes.c_uint64(target), ctypes.c_uint64(source), ctypes.c_size_t(nbytes), stream)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def read(self, source: int, nbytes: int, trailer: int, trailer_bytes: int) -> tuple[torch.Tensor, bytes]:
        """Copies one range to this card and then another to the host, without waiting for the step that is running."""
        on_host = ctypes.create_string_buffer(trailer_bytes)
        with torch.cuda.stream(self._read_stream):
            # Allocated for this stream, since a block that the step has freed may still be in use by its kernels.
            buffer = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
            self.copy(buffer.data_ptr(), source, nbytes)
            self.copy(ctypes.addressof(on_host), trailer, trailer_bytes)
            self.synchronize()
        buffer.record_stream(torch.cuda.default_stream(self.device))
        return buffer, on_host.raw

    def _call(self, function: str, *arguments: object) -> None:
        self._check("cuCtxSetCurrent", self._context)  # The current context is per thread.
        self._check(function, *arguments)

    def _check(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(text))
            message = f"{function} failed: {(text.value or b'unknown error').decode()} ({status})"
            if status in _BREAKS_THE_CONTEXT:
                raise RuntimeError(f"CUDA driver error: {message}")
            raise (MemoryError if status == _OUT_OF_MEMORY else OSError)(message)
