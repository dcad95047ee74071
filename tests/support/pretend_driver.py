"""A stand-in for `libcuda.so.1` on host memory, which is where a pretend card's tensors are."""

import ctypes
import os

_INVALID_VALUE = 1


class PretendDriver:
    """Each function returns a status, as the real ones do. One that is named in `failing` returns that status."""

    def __init__(self):
        self.blocks = {}
        self.failing = {}
        self.streams_used = set()
        self._exported = {}
        self._opened = []

    def __getattr__(self, name):
        function = getattr(type(self), f"_{name}")
        return lambda *arguments: self.failing.get(name) or function(self, *arguments) or 0

    def _nothing(self, *arguments):
        pass

    _cuInit = _cuDeviceGet = _cuDevicePrimaryCtxRetain = _cuCtxSetCurrent = _cuGetErrorString = _nothing

    def _cuMemAlloc_v2(self, address, nbytes):
        block = ctypes.create_string_buffer(nbytes.value)
        address._obj.value = ctypes.addressof(block)
        self.blocks[ctypes.addressof(block)] = block

    def _cuMemFree_v2(self, address):
        assert address.value not in self._opened, "a block was freed while a consumer had it open"
        del self.blocks[address.value]

    def _cuIpcGetMemHandle(self, handle, address):
        handle._obj.reserved[:] = name = os.urandom(64)
        self._exported[name] = address.value

    def _cuIpcOpenMemHandle_v2(self, address, handle, flags):
        if (found := self._exported.get(bytes(handle))) not in self.blocks:
            return _INVALID_VALUE
        address._obj.value = found
        return self._opened.append(found)

    def _cuIpcCloseMemHandle(self, address):
        self._opened.remove(address.value)

    def _cuMemcpyAsync(self, target, source, nbytes, stream):
        self.streams_used.add(stream.value)
        ctypes.memmove(target.value, source.value, nbytes.value)
