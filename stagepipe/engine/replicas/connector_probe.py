"""Picks each producer's connector by real trial transfers to every worker of the next pool."""

import logging
from collections.abc import Callable

from stagepipe.engine.replicas.manager import Replica
from stagepipe.protocol.from_worker import TrialResult
from stagepipe.protocol.manifest import ConnectorName, Parcel
from stagepipe.protocol.to_worker import ToWorker, Trial, UseConnector

logger = logging.getLogger(__name__)


class Trials:
    """A job meets its consumer only after its output is written, so one connector must suit them all."""

    def __init__(self, send: Callable[[str, ToWorker], None], reject: Callable[[Replica, str], None]) -> None:
        self.chosen: dict[str, ConnectorName] = {}
        self._send = send
        self._reject = reject
        self._members: dict[str, tuple[Replica, tuple[Parcel, ...]]] = {}
        self._failures: dict[tuple[str, str], dict[ConnectorName, str] | None] = {}

    @property
    def pending(self) -> bool:
        return None in self._failures.values()

    def add(self, replica: Replica, parcels: tuple[Parcel, ...]) -> None:
        for other, its_parcels in self._members.values():
            if other.pool.name == replica.pool.settings.next:
                self._begin(replica, parcels, other)
            elif other.pool.name == replica.pool.settings.previous:
                self._begin(other, its_parcels, replica)
        self._members[replica.id] = replica, parcels
        if parcels:
            self.chosen[replica.id] = parcels[-1].connector

    def remove(self, worker: str) -> None:
        self._members.pop(worker, None)
        self.chosen.pop(worker, None)
        self._failures = {pair: failures for pair, failures in self._failures.items() if worker not in pair}

    def record(self, consumer: str, result: TrialResult) -> None:
        pair = (result.producer, consumer)
        if pair not in self._failures:
            return
        self._failures[pair] = result.failures
        producer, parcels = self._members[result.producer]
        for name, reason in result.failures.items():
            logger.warning("%s to %s failed its trial: %s", name, consumer, reason, extra=producer.tags)
        failed = {name for (source, _), names in self._failures.items() if source == pair[0] for name in names or ()}
        best = next((parcel.connector for parcel in parcels if parcel.connector not in failed), None)
        if best is None:
            newest_first = (self._members[worker][0] for worker in reversed(self._members) if worker in pair)
            blamed = max(newest_first, key=lambda replica: replica.is_guest)
            reasons = "; ".join(f"{name}: {reason}" for name, reason in result.failures.items())
            self._reject(blamed, f"no connector works from {pair[0]} to {consumer} ({reasons})")
        elif best != self.chosen[producer.id]:
            self.chosen[producer.id] = best
            self._send(producer.id, UseConnector(best))

    def _begin(self, producer: Replica, parcels: tuple[Parcel, ...], consumer: Replica) -> None:
        if parcels:
            self._failures[producer.id, consumer.id] = None
            self._send(consumer.id, Trial(producer.id, parcels))
