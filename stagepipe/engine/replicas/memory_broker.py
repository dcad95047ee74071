"""Has the workers that may share a card give their cached memory to one that needs it."""

from collections.abc import Callable, Mapping

from stagepipe.engine.replicas.state import Replica, ReplicaState
from stagepipe.protocol.to_worker import NeighboursReleased, ReleaseMemory, ToWorker

_LISTENING = (ReplicaState.READY, ReplicaState.DRAINING)


class MemoryBroker:
    """Passes requests for GPU memory between workers.

    Torch keeps freed blocks for its own process, so one large job could otherwise starve the others for good.
    """

    def __init__(self, replicas: Mapping[str, Replica], send: Callable[[str, ToWorker], None]) -> None:
        self._replicas = replicas
        self._send = send
        self._awaited: dict[str, set[str]] = {}
        """By worker that has run out: the neighbours that have not answered yet."""

    def on_loading(self, replica: Replica) -> None:
        self._ask_for(replica)

    def on_out_of_memory(self, replica: Replica) -> None:
        self._awaited[replica.id] = self._ask_for(replica)
        self._answer()

    def on_released(self, neighbour: str, asker: str) -> None:
        self._awaited.get(asker, set()).discard(neighbour)
        self._answer()

    def on_exit(self, worker: str) -> None:
        self._awaited.pop(worker, None)
        for neighbours in self._awaited.values():
            neighbours.discard(worker)
        self._answer()

    def _ask_for(self, asker: Replica) -> set[str]:
        listening = [other for other in self._replicas.values() if other.state in _LISTENING]
        asked = {other.id for other in listening if other is not asker and _may_share_a_card(asker, other)}
        for neighbour in asked:
            self._send(neighbour, ReleaseMemory(asker.id))
        return asked

    def _answer(self) -> None:
        for asker in [asker for asker, neighbours in self._awaited.items() if not neighbours]:
            del self._awaited[asker]
            self._send(asker, NeighboursReleased())


def _may_share_a_card(one: Replica, other: Replica) -> bool:
    if "cpu" in (one.compute_device, other.compute_device):
        return False
    # A worker that joined over the network numbers its cards itself, and a container has a host name of its own.
    return one.is_remote or other.is_remote or not set(one.cards).isdisjoint(other.cards)
