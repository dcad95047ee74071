"""The connectors of one worker."""

import logging
from collections.abc import Sequence

import torch

from stagepipe.errors import StartupError
from stagepipe.protocol.manifest import ConnectorName, Parcel
from stagepipe.transport.connector import Connector
from stagepipe.transport.cuda_driver import CudaDriver
from stagepipe.transport.cuda_ipc import CudaIpcConnector
from stagepipe.transport.shm import ShmConnector

logger = logging.getLogger(__name__)

_TRIAL_ERRORS = (OSError, RuntimeError, MemoryError)


class Connectors:
    def __init__(self, owner: str, device: torch.device, slot_bytes: int, slots: int, descriptor_socket: str) -> None:
        self._shm = ShmConnector(owner, slot_bytes, slots, descriptor_socket)
        self._all: dict[ConnectorName, Connector] = {"shm": self._shm}
        if device.type == "cuda":
            try:
                self._all["cuda_ipc"] = CudaIpcConnector(owner, slot_bytes, CudaDriver(device))
            except _TRIAL_ERRORS as error:
                logger.warning("cuda_ipc is not available: %s", error)
        self.output = self._all["shm"]

    def __getitem__(self, name: ConnectorName) -> Connector:
        if name not in self._all:
            raise OSError(f"{name} is not available on this worker's device")
        return self._all[name]

    def is_mapped(self, parcel: Parcel) -> bool:
        return parcel.connector == "shm" and self._shm.is_mapped(parcel)

    def send_trials(self, candidates: Sequence[ConnectorName]) -> tuple[Parcel, ...]:
        """Until the trials have been judged, output goes through the last candidate, which is the safest."""
        parcels = []
        for name in candidates:
            try:
                parcels.append(self[name].send_trial())
                self.output = self[name]
            except _TRIAL_ERRORS as error:
                if name == candidates[-1] and not parcels:
                    raise StartupError(f"cannot write to the {name} connector: {error}") from None
                logger.warning("not using %s: %s", name, error)
        return tuple(parcels)

    def forget(self, producer: str) -> None:
        for connector in self._all.values():
            connector.forget(producer)
