"""Hand-off from GPU to GPU. Each slot is a device block that is allocated and exported once."""

from dataclasses import dataclass

import msgspec
import torch

from stagepipe.errors import PayloadError
from stagepipe.payload import packing
from stagepipe.protocol.manifest import Parcel
from stagepipe.transport.connector import TRIAL_SLOT, Connector
from stagepipe.transport.cuda_driver import CudaDriver

# The driver packs smaller blocks together, and exporting one would export its neighbours.
_GRANULE = 2 * 2**20


class _Handle(msgspec.Struct, array_like=True):
    card: str
    nbytes: int
    memory: bytes


@dataclass
class _Block:
    address: int
    nbytes: int
    handle: bytes


class CudaIpcConnector(Connector):
    name = "cuda_ipc"

    def __init__(self, owner: str, slot_bytes: int, driver: CudaDriver) -> None:
        super().__init__(owner, slot_bytes)
        self._driver = driver
        self._own: dict[int, _Block] = {}
        self._attached: dict[str, dict[int, _Block]] = {}

    def forget(self, producer: str) -> None:
        for block in self._attached.pop(producer, {}).values():
            self._driver.close(block.address)

    def close(self) -> None:
        for producer in list(self._attached):
            self.forget(producer)
        while self._own:
            self._driver.free(self._own.popitem()[1].address)

    def _write(self, slot: int, pieces: packing.Pieces, nbytes: int) -> bytes:
        if slot not in self._own:
            self._own[slot] = self._allocate(nbytes if slot == TRIAL_SLOT else self.slot_bytes)
        block = self._own[slot]
        for offset, piece in pieces:
            source = piece.to(self._driver.device)
            self._driver.copy(block.address + offset, source.data_ptr(), source.numel())
        # Not a ready event: if this process died before the copy had run, the consumer would wait on it for ever.
        self._driver.synchronize()
        return block.handle

    def _read(self, parcel: Parcel) -> torch.Tensor:
        blocks = self._attached.setdefault(parcel.producer, {})
        if parcel.slot not in blocks:
            blocks[parcel.slot] = self._open(parcel.handle)
        block, nbytes = blocks[parcel.slot], parcel.manifest.nbytes
        if nbytes > block.nbytes:
            raise PayloadError(f"the payload lies outside the device pool of {parcel.producer}")
        # Copied out, and waited for, because the pool dies with its owner and may be on another card.
        buffer = torch.empty(nbytes, dtype=torch.uint8, device=self._driver.device)
        self._driver.copy(buffer.data_ptr(), block.address, nbytes)
        self._driver.synchronize()
        return buffer

    def _allocate(self, nbytes: int) -> _Block:
        nbytes = -(-nbytes // _GRANULE) * _GRANULE
        address, memory = self._driver.allocate(nbytes)
        return _Block(address, nbytes, msgspec.msgpack.encode(_Handle(self._driver.card, nbytes, memory)))

    def _open(self, encoded: bytes) -> _Block:
        handle = msgspec.msgpack.decode(encoded, type=_Handle)
        if handle.card not in self._driver.visible_cards:
            raise OSError(f"the producer's GPU {handle.card} is not visible to this worker")
        return _Block(self._driver.open(handle.memory), handle.nbytes, encoded)
