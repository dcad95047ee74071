"""Defines the connector interface, and the bookkeeping that every connector shares.

A producer's output space is a row of equal slots. The scheduler says which slot to write and when it is free again;
a connector only moves the bytes.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

from stagepipe.errors import PayloadError
from stagepipe.payload import packing
from stagepipe.payload.flat import Flat
from stagepipe.protocol.connectors import ConnectorName
from stagepipe.protocol.manifest import Manifest, PayloadRef
from stagepipe.protocol.to_worker import Network

TRIAL_SLOT = 0
"""The scheduler hands out slots from 1."""
_TRIAL_BYTES = 251


@dataclass(frozen=True)
class ConnectorContext:
    """Gives a connector what it may need to know about its worker."""

    owner: str
    device: torch.device
    slot_bytes: int
    slots: int
    """The usual number. More are used when urgent jobs pass others."""
    descriptor_socket: str
    network: Network | None = None
    max_input_bytes: int = 0


class Connector(ABC):
    """Writes payloads to its own slots, and reads them from other workers'.

    One thread sends. Only one at a time receives anything that is not mapped yet.
    """

    name: ClassVar[ConnectorName]

    def __init__(self, owner: str, slot_bytes: int) -> None:
        self.owner = owner
        self.slot_bytes = slot_bytes
        self.address: tuple[str, int] | None = None

    @classmethod
    @abstractmethod
    def open(cls, context: ConnectorContext) -> Self:
        """It is called only where the connector's spec allows. An OSError means that this worker cannot use it."""

    def send(self, slot: int, values: Mapping[str, Any], index: int = 0, last: bool = True) -> PayloadRef:
        manifest, pieces = packing.lay_out(values)
        if manifest.nbytes > self.slot_bytes:
            raise PayloadError(
                f"the payload needs {manifest.nbytes} bytes but only {self.slot_bytes} are available; "
                "raise input.max_bytes of the next stage"
            )
        return self._fill(slot, manifest, pieces, index, last)

    def receive(self, ref: PayloadRef) -> Flat:
        """The tensors may be views of the slot: they are valid until the slot is let go."""
        buffer = self._read(ref) if ref.manifest.nbytes else torch.empty(0, dtype=torch.uint8)
        return packing.views(ref.manifest, buffer)

    def send_trial(self) -> PayloadRef:
        return self._fill(TRIAL_SLOT, *packing.lay_out({"trial": _trial_pattern(self.owner)}))

    def check_trial(self, ref: PayloadRef) -> None:
        trial = self.receive(ref).get("trial")
        if not (isinstance(trial, torch.Tensor) and torch.equal(trial.cpu(), _trial_pattern(ref.producer))):
            raise PayloadError("the trial payload arrived changed")

    @abstractmethod
    def forget(self, producer: str) -> None:
        """Let go of a producer's memory."""

    @abstractmethod
    def close(self) -> None:
        """Let go of everything, its own slots too."""

    def _fill(
        self, slot: int, manifest: Manifest, pieces: packing.Pieces, index: int = 0, last: bool = True
    ) -> PayloadRef:
        return PayloadRef(
            producer=self.owner,
            connector=self.name,
            slot=slot,
            handle=self._write(slot, pieces, manifest.nbytes),
            manifest=manifest,
            index=index,
            last=last,
            address=self.address,
        )

    @abstractmethod
    def _write(self, slot: int, pieces: packing.Pieces, nbytes: int) -> bytes:
        """Fill a slot, and return the handle by which a consumer finds it."""

    @abstractmethod
    def _read(self, ref: PayloadRef) -> torch.Tensor:
        """Returns the payload's bytes."""


def _trial_pattern(producer: str) -> torch.Tensor:
    return torch.tensor(list((producer.encode() * _TRIAL_BYTES)[:_TRIAL_BYTES]), dtype=torch.uint8)
