"""The connectors of one worker."""

import logging
from collections.abc import Sequence
from functools import cache

import torch
from msgspec.structs import replace

from stagepipe.errors import StartupError
from stagepipe.payload.flat import Flat
from stagepipe.protocol.manifest import ConnectorName, PayloadRef
from stagepipe.transport.connectors.base import Connector
from stagepipe.transport.connectors.cuda_driver import CudaDriver
from stagepipe.transport.connectors.cuda_ipc import CudaIpcConnector
from stagepipe.transport.connectors.shm import ShmConnector
from stagepipe.transport.connectors.tcp import TcpConnector

logger = logging.getLogger(__name__)

_TRIAL_ERRORS = (OSError, RuntimeError, MemoryError)
_driver_for = cache(CudaDriver)
"""A driver holds the blocks of the worker's earlier memberships."""


class ConnectorSet:
    def __init__(
        self,
        owner: str,
        device: torch.device,
        slot_bytes: int,
        slots: int,
        descriptor_socket: str,
        tcp: TcpConnector | None = None,
    ) -> None:
        self._shm = ShmConnector(owner, slot_bytes, slots, descriptor_socket)
        self._tcp = tcp
        self._all: dict[ConnectorName, Connector] = {"shm": self._shm, **({"tcp": tcp} if tcp else {})}
        if device.type == "cuda":
            try:
                self._all["cuda_ipc"] = CudaIpcConnector(owner, slot_bytes, _driver_for(device))
            except _TRIAL_ERRORS as error:
                logger.warning("cuda_ipc is not available: %s", error)
        self.output: Connector = self._shm

    def __getitem__(self, name: ConnectorName) -> Connector:
        if name not in self._all:
            raise OSError(f"{name} is not available on this worker's device")
        return self._all[name]

    def send(self, slot: int, values: Flat, index: int, last: bool, had_trials: bool) -> PayloadRef:
        """Trials are held only with the next pool. A job that skips it takes the connector that always works."""
        ref = (self.output if had_trials else self._tcp or self._shm).send(slot, values, index, last)
        if ref.connector == "shm" and self._tcp:  # A worker on another host may join before this is read.
            return replace(ref, address=self._tcp.offer(slot, self._shm.own_bytes(ref)))
        return ref

    def receive(self, ref: PayloadRef) -> Flat:
        try:
            return self[ref.connector].receive(ref)
        except OSError:
            if ref.connector != "shm" or ref.address is None:
                raise
        return self["tcp"].receive(ref)

    def is_mapped(self, ref: PayloadRef) -> bool:
        return ref.connector == "shm" and self._shm.is_mapped(ref)

    def send_trials(self, candidates: Sequence[ConnectorName]) -> tuple[PayloadRef, ...]:
        """Until the trials have been judged, output goes through the last candidate, which is the safest."""
        refs = []
        for name in candidates:
            try:
                refs.append(self[name].send_trial())
                self.output = self[name]
            except _TRIAL_ERRORS as error:
                if name == candidates[-1] and not refs:
                    raise StartupError(f"cannot write to the {name} connector: {error}") from None
                level = logging.INFO if "tcp" in candidates else logging.WARNING  # Between hosts, it is to be expected.
                logger.log(level, "not using %s: %s", name, error)
        return tuple(refs)

    def forget(self, producer: str) -> None:
        for connector in self._all.values():
            connector.forget(producer)

    def close(self) -> None:
        for connector in self._all.values():
            connector.close()
