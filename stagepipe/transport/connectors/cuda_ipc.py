"""Hands payloads from GPU to GPU. Each slot is a device block that is allocated and exported once.

A worker that joins the pipeline again reuses its blocks, which a slow consumer may still be reading. So a block ends in
a stamp that names its present use, and a consumer checks that after it has copied.
"""

import os
from dataclasses import dataclass
from functools import cache
from typing import Self

import msgspec
import torch

from stagepipe.errors import PayloadError
from stagepipe.payload import packing
from stagepipe.protocol.manifest import PayloadRef
from stagepipe.transport.connectors.base import TRIAL_SLOT, Connector, ConnectorContext
from stagepipe.transport.connectors.cuda_driver import Allocation, CudaDriver

# The driver packs smaller blocks together, and exporting one would export its neighbours.
_GRANULE = 2 * 2**20
_STAMP_BYTES = 16
_driver_for = cache(CudaDriver)
"""A driver holds the blocks of the worker's earlier memberships."""


class _Handle(msgspec.Struct, array_like=True):
    """Tells a consumer how to open a block."""

    card: str
    capacity: int
    """The stamp lies behind it."""
    memory: bytes
    stamp: bytes


@dataclass
class _OwnBlock:
    """Holds one of this worker's slots."""

    allocation: Allocation
    handle: bytes


@dataclass
class _OpenBlock:
    """Holds another worker's slot that this one has opened."""

    address: int
    handle: _Handle


class CudaIpcConnector(Connector):
    """Copies a payload into an exported block, and out of it in the consumer."""

    name = "cuda_ipc"

    def __init__(self, owner: str, slot_bytes: int, driver: CudaDriver) -> None:
        super().__init__(owner, slot_bytes)
        self._driver = driver
        self._own: dict[int, _OwnBlock] = {}
        self._attached: dict[str, dict[int, _OpenBlock]] = {}

    @classmethod
    def open(cls, context: ConnectorContext) -> Self:
        return cls(context.owner, context.slot_bytes, _driver_for(context.device))

    def forget(self, producer: str) -> None:
        for block in self._attached.pop(producer, {}).values():
            self._driver.close(block.address)

    def close(self) -> None:
        for producer in list(self._attached):
            self.forget(producer)
        while self._own:
            self._driver.recycle(self._own.popitem()[1].allocation)

    def _write(self, slot: int, pieces: packing.Pieces, nbytes: int) -> bytes:
        if slot not in self._own:
            self._own[slot] = self._allocate(nbytes if slot == TRIAL_SLOT else self.slot_bytes)
        block = self._own[slot]
        self._copy(pieces, block.allocation)
        return block.handle

    def _read(self, ref: PayloadRef) -> torch.Tensor:
        blocks = self._attached.setdefault(ref.producer, {})
        if ref.slot not in blocks:
            blocks[ref.slot] = self._open(ref.handle)
        address, handle = blocks[ref.slot].address, blocks[ref.slot].handle
        if ref.manifest.nbytes > handle.capacity:
            raise PayloadError(f"the payload lies outside the device pool of {ref.producer}")
        # Copied out, and waited for, because the block dies with its owner and may be on another card.
        buffer, stamp = self._driver.read(address, ref.manifest.nbytes, address + handle.capacity, _STAMP_BYTES)
        if stamp != handle.stamp:
            raise OSError(f"{ref.producer} has left the pipeline, and its slot is in other use")
        return buffer

    def _copy(self, pieces: packing.Pieces, block: Allocation) -> None:
        for offset, piece in pieces:
            source = piece.to(self._driver.device)
            self._driver.copy(block.address + offset, source.data_ptr(), source.numel())
        # Not a ready event: if this process died before the copy had run, the consumer would wait on it for ever.
        self._driver.synchronize()

    def _allocate(self, nbytes: int) -> _OwnBlock:
        block = self._driver.allocate(-(-(nbytes + _STAMP_BYTES) // _GRANULE) * _GRANULE)
        handle = _Handle(self._driver.card, block.nbytes - _STAMP_BYTES, block.handle, os.urandom(_STAMP_BYTES))
        self._copy([(handle.capacity, torch.tensor(list(handle.stamp), dtype=torch.uint8))], block)
        return _OwnBlock(block, msgspec.msgpack.encode(handle))

    def _open(self, encoded: bytes) -> _OpenBlock:
        handle = msgspec.msgpack.decode(encoded, type=_Handle)
        if handle.card not in self._driver.visible_cards:
            raise OSError(f"the producer's GPU {handle.card} is not visible to this worker")
        return _OpenBlock(self._driver.open(handle.memory), handle)
