"""Every CUDA call that the cuda_ipc connector makes.

Memory comes straight from the driver, not from torch's allocator: such a block can always be exported, also under
expandable segments, and its handle is 64 plain bytes that name no device index.
"""

import ctypes

import torch

_LAZY_PEER_ACCESS = 1
_OUT_OF_MEMORY = 2
_BREAKS_THE_CONTEXT = (214, 700, 702, 710, *range(714, 720))
"""An ECC error, an illegal address or instruction, a failed assert or launch."""


class _MemoryHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class CudaDriver:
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

    def allocate(self, nbytes: int) -> tuple[int, bytes]:
        """A block's address, and the handle by which another process opens it."""
        address, handle = ctypes.c_uint64(), _MemoryHandle()
        torch.cuda.empty_cache()  # Torch may hold all the free memory by now. This happens once for each slot.
        self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(nbytes))
        self._call("cuIpcGetMemHandle", ctypes.byref(handle), address)
        return address.value, bytes(handle)

    def free(self, address: int) -> None:
        self._call("cuMemFree_v2", ctypes.c_uint64(address))

    def open(self, handle: bytes) -> int:
        address = ctypes.c_uint64()
        copy = _MemoryHandle.from_buffer_copy(handle)
        self._call("cuIpcOpenMemHandle_v2", ctypes.byref(address), copy, _LAZY_PEER_ACCESS)
        return address.value

    def close(self, address: int) -> None:
        torch.cuda.synchronize(self.device)
        self._call("cuIpcCloseMemHandle", ctypes.c_uint64(address))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Queue a copy on torch's current stream."""
        stream = ctypes.c_void_p(torch.cuda.current_stream(self.device).cuda_stream)
        self._call("cuMemcpyAsync", ctypes.c_uint64(target), ctypes.c_uint64(source), ctypes.c_size_t(nbytes), stream)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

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
