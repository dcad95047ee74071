"""Opens the connectors that one worker can use, and picks among them for each payload."""

import logging
import pkgutil
from collections.abc import Sequence

from msgspec.structs import replace

from stagepipe.errors import StartupError
from stagepipe.payload.flat import Flat
from stagepipe.protocol.connectors import CONNECTORS, ConnectorName
from stagepipe.protocol.manifest import PayloadRef
from stagepipe.transport.connectors.base import Connector, ConnectorContext
from stagepipe.transport.connectors.shm import ShmConnector
from stagepipe.transport.connectors.tcp import TcpConnector

logger = logging.getLogger(__name__)

_UNAVAILABLE = (OSError, RuntimeError, MemoryError)


class ConnectorSet:
    """Holds one worker's connectors. shm always works on one host and tcp between hosts, so they are the fallbacks."""

    def __init__(self, context: ConnectorContext) -> None:
        self._open: dict[ConnectorName, Connector] = {}
        for name, spec in CONNECTORS.items():
            if (spec.on_gpu and context.device.type != "cuda") or (spec.crosses_hosts and not context.network):
                continue
            try:
                self._open[name] = pkgutil.resolve_name(spec.implementation).open(context)
            except _UNAVAILABLE as error:
                logger.warning("%s is not available: %s", name, error)
        shm, tcp = self._open["shm"], self._open.get("tcp")
        assert isinstance(shm, ShmConnector) and isinstance(tcp, TcpConnector | None)
        self._shm, self._tcp = shm, tcp
        self.output: Connector = shm

    def __getitem__(self, name: ConnectorName) -> Connector:
        if name not in self._open:
            raise OSError(f"{name} is not available on this worker's device")
        return self._open[name]

    def send(self, slot: int, values: Flat, index: int, last: bool, to_adjacent_pool: bool) -> PayloadRef:
        """Trials are held only with the next pool. A job that skips it takes the connector that always works."""
        ref = (self.output if to_adjacent_pool else self._tcp or self._shm).send(slot, values, index, last)
        if ref.connector == self._shm.name and self._tcp:  # A worker on another host may join before this is read.
            return replace(ref, address=self._tcp.offer(slot, self._shm.own_bytes(ref)))
        return ref

    def receive(self, ref: PayloadRef) -> Flat:
        try:
            return self[ref.connector].receive(ref)
        except OSError:
            if ref.connector != self._shm.name or ref.address is None:
                raise
        return self["tcp"].receive(ref)

    def is_mapped(self, ref: PayloadRef) -> bool:
        return ref.connector == self._shm.name and self._shm.is_mapped(ref)

    def send_trials(self, candidates: Sequence[ConnectorName]) -> tuple[PayloadRef, ...]:
        """Until the trials have been judged, output goes through the last candidate, which is the safest."""
        refs = []
        for name in candidates:
            try:
                refs.append(self[name].send_trial())
                self.output = self[name]
            except _UNAVAILABLE as error:
                if name == candidates[-1] and not refs:
                    raise StartupError(f"cannot write to the {name} connector: {error}") from None
                is_expected = any(CONNECTORS[other].crosses_hosts for other in candidates)
                logger.log(logging.INFO if is_expected else logging.WARNING, "not using %s: %s", name, error)
        return tuple(refs)

    def forget(self, producer: str) -> None:
        for connector in self._open.values():
            connector.forget(producer)

    def close(self) -> None:
        for connector in self._open.values():
            connector.close()
