"""Declares what each connector can do. The front process chooses among connectors by this table alone."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal


@dataclass(frozen=True, kw_only=True)
class ConnectorSpec:
    """Describes one way of moving tensors between workers."""

    implementation: str
    """Its subclass of `Connector`, as module:Class. Only workers import it."""
    on_gpu: bool = False
    """Both ends must be on GPUs, and its slots take the producer's GPU memory."""
    crosses_hosts: bool = False
    """It works over the network. `auto` tries it only where workers may be on other hosts."""
    outlives_producer: bool = False
    """A payload can still be read after its producer has died."""


CONNECTORS = {
    "cuda_ipc": ConnectorSpec(implementation="stagepipe.transport.connectors.cuda_ipc:CudaIpcConnector", on_gpu=True),
    "shm": ConnectorSpec(implementation="stagepipe.transport.connectors.shm:ShmConnector", outlives_producer=True),
    "tcp": ConnectorSpec(implementation="stagepipe.transport.connectors.tcp:TcpConnector", crosses_hosts=True),
}
"""They are listed in the order in which `auto` prefers them."""

if TYPE_CHECKING:
    ConnectorName = str
    ConnectorChoice = str
else:
    # Messages and configs are checked against these, so an unknown name is refused as it is read.
    ConnectorName = Literal[*CONNECTORS]
    ConnectorChoice = Literal["auto", *CONNECTORS]
