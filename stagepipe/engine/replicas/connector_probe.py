"""Picks each producer's connector by real trial transfers to every worker of the next pool."""

import logging
from collections.abc import Callable

from stagepipe.engine.replicas.state import Replica
from stagepipe.protocol.connectors import ConnectorName
from stagepipe.protocol.from_worker import TrialResult
from stagepipe.protocol.manifest import PayloadRef
from stagepipe.protocol.to_worker import ToWorker, Trial, UseConnector

logger = logging.getLogger(__name__)


class ConnectorProbe:
    """Tracks the trial transfers between neighbouring pools.

    A job meets its consumer only after its output is written, so one connector must suit them all.
    """

    def __init__(self, send: Callable[[str, ToWorker], None], reject: Callable[[Replica, str], None]) -> None:
        self.chosen: dict[str, ConnectorName] = {}
        self._send = send
        self._reject = reject
        self._members: dict[str, tuple[Replica, tuple[PayloadRef, ...]]] = {}
        self._failures: dict[tuple[str, str], dict[ConnectorName, str] | None] = {}

    @property
    def pending(self) -> bool:
        return None in self._failures.values()

    def add(self, replica: Replica, refs: tuple[PayloadRef, ...]) -> None:
        for other, its_refs in self._members.values():
            if other.pool.name == replica.pool.settings.next:
                self._begin(replica, refs, other)
            elif other.pool.name == replica.pool.settings.previous:
                self._begin(other, its_refs, replica)
        self._members[replica.id] = replica, refs
        if refs:
            self.chosen[replica.id] = refs[-1].connector

    def remove(self, worker: str) -> None:
        self._members.pop(worker, None)
        self.chosen.pop(worker, None)
        self._failures = {pair: failures for pair, failures in self._failures.items() if worker not in pair}

    def record(self, consumer: str, result: TrialResult) -> None:
        pair = (result.producer, consumer)
        if pair not in self._failures:
            return
        self._failures[pair] = result.failures
        producer, refs = self._members[result.producer]
        for name, reason in result.failures.items():
            logger.warning("%s to %s failed its trial: %s", name, consumer, reason, extra=producer.tags)
        failed = {name for (source, _), names in self._failures.items() if source == pair[0] for name in names or ()}
        best = next((ref.connector for ref in refs if ref.connector not in failed), None)
        if best is None:
            newest_first = (self._members[worker][0] for worker in reversed(self._members) if worker in pair)
            blamed = max(newest_first, key=lambda replica: replica.is_unmanaged)
            reasons = "; ".join(f"{name}: {reason}" for name, reason in result.failures.items())
            self._reject(blamed, f"no connector works from {pair[0]} to {consumer} ({reasons})")
        elif best != self.chosen[producer.id]:
            self.chosen[producer.id] = best
            self._send(producer.id, UseConnector(best))

    def _begin(self, producer: Replica, refs: tuple[PayloadRef, ...], consumer: Replica) -> None:
        if refs:
            self._failures[producer.id, consumer.id] = None
            self._send(consumer.id, Trial(producer.id, refs))
