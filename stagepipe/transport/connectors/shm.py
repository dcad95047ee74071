"""Hands payloads over through a long-lived shared arena, with one copy in and a view out."""

import mmap
import os
import tempfile
from typing import Self

import torch

from stagepipe.errors import PayloadError
from stagepipe.payload import packing
from stagepipe.protocol.manifest import PayloadRef
from stagepipe.transport import descriptors
from stagepipe.transport.connectors.base import Connector, ConnectorContext


class ShmConnector(Connector):
    """Keeps its slots in one memfd arena.

    The arena is sparse, so a slot costs only as much memory as the largest payload that it has held.
    """

    name = "shm"

    def __init__(self, owner: str, slot_bytes: int, slots: int, descriptor_socket: str) -> None:
        super().__init__(owner, slot_bytes)
        self._descriptor_socket = descriptor_socket
        self._stride = -(-slot_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        self._first_size = (slots + 1) * self._stride
        self._descriptor: int | None = None
        self._arena = torch.empty(0, dtype=torch.uint8)
        self._reserved: dict[int, int] = {}
        self._attached: dict[str, torch.Tensor] = {}

    @classmethod
    def open(cls, context: ConnectorContext) -> Self:
        return cls(context.owner, context.slot_bytes, context.slots, context.descriptor_socket)

    def forget(self, producer: str) -> None:
        self._attached.pop(producer, None)

    def close(self) -> None:
        self._attached.clear()
        self._arena = torch.empty(0, dtype=torch.uint8)
        if self._descriptor is not None:
            os.close(self._descriptor)

    def own_bytes(self, ref: PayloadRef) -> torch.Tensor:
        return self._arena[_start_of(ref) :][: ref.manifest.nbytes]

    def is_mapped(self, ref: PayloadRef) -> bool:
        arena = self._attached.get(ref.producer)
        return arena is not None and _start_of(ref) + ref.manifest.nbytes <= arena.numel()

    def _write(self, slot: int, pieces: packing.Pieces, nbytes: int) -> bytes:
        start = slot * self._stride
        if self._descriptor is None:
            self._descriptor = _anonymous_file(f"stagepipe-{self.owner}")
            descriptors.deposit(self._descriptor_socket, self.owner, self._descriptor)
        if start + self._stride > self._arena.numel():
            os.ftruncate(self._descriptor, max(self._first_size, 2 * self._arena.numel(), start + self._stride))
            self._arena = _map(self._descriptor)
        if nbytes > self._reserved.get(slot, 0):
            _reserve(self._descriptor, start, nbytes)
            self._reserved[slot] = nbytes
        packing.copy_pieces(pieces, self._arena[start : start + nbytes])
        return start.to_bytes(8, "little")

    def _read(self, ref: PayloadRef) -> torch.Tensor:
        start = _start_of(ref)
        end = start + ref.manifest.nbytes
        arena = self._attached.get(ref.producer)
        if arena is None or end > arena.numel():
            descriptor = descriptors.fetch(self._descriptor_socket, ref.producer)
            try:
                arena = self._attached[ref.producer] = _map(descriptor)
            finally:
                os.close(descriptor)
        if end > arena.numel():
            raise PayloadError(f"the payload lies outside the arena of {ref.producer}")
        return arena[start:end]


def _start_of(ref: PayloadRef) -> int:
    return int.from_bytes(ref.handle[:8], "little")


def _anonymous_file(name: str) -> int:
    """A file with no path, which therefore cannot leak. A memfd is not limited by the size of /dev/shm."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    with tempfile.TemporaryFile(prefix=name) as file:
        return os.dup(file.fileno())


def _map(descriptor: int) -> torch.Tensor:
    """The mapping lasts as long as any view of it."""
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)


def _reserve(descriptor: int, start: int, nbytes: int) -> None:
    """Claim the pages now: failing to get one through the mapping would be SIGBUS."""
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, start, nbytes)
        else:
            zeros, end = memoryview(bytes(2**20)), start + nbytes
            while start < end:
                start += os.pwrite(descriptor, zeros[: end - start], start)
    except OSError as error:
        raise MemoryError(f"cannot reserve {nbytes} bytes of shared memory: {error.strerror}") from None
