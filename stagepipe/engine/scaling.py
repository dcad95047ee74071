"""What an operator can change while the pipeline runs: replica counts, and which workers and cards are in use."""

import asyncio
import logging

import msgspec

from stagepipe import schema
from stagepipe.config.devices import resolve_device
from stagepipe.config.plan import Plan, Pool
from stagepipe.engine.orchestrator import Orchestrator
from stagepipe.engine.store import JobStore
from stagepipe.errors import RequestError

logger = logging.getLogger(__name__)

_SETTING = "scaling"


class _Count(msgspec.Struct):
    configured: int
    wanted: int


class _Wishes(msgspec.Struct):
    """Stored. Cards are known by UUID, because `cuda:N` can name another one after a restart."""

    counts: dict[str, _Count] = {}
    cordoned: set[str] = set()


class Scaling:
    """Each change is on disk before it is carried out."""

    def __init__(self, plan: Plan, store: JobStore, orchestrator: Orchestrator) -> None:
        self._plan = plan
        self._store = store
        self._orchestrator = orchestrator
        self._fleet = orchestrator.fleet
        self._cards = {f"cuda:{index}": card.uuid or card.physical for index, card in enumerate(plan.cards)}
        self._wishes = _Wishes()
        self._changing = asyncio.Lock()

    async def restore(self) -> None:
        """Before the start, which needs a worker in every pool. `settle` then removes those that are not wanted."""
        if stored := await self._store.setting(_SETTING):
            wishes = msgspec.json.decode(stored, type=_Wishes)
            configured = {pool.name: len(pool.devices) for pool in self._plan.pools}
            counts = {name: count for name, count in wishes.counts.items() if count.configured == configured.get(name)}
            self._wishes = _Wishes(counts, wishes.cordoned)
            if counts != wishes.counts:
                await self._save(self._wishes)  # Or changing the config back would revive the old count.
        self._apply_cordons()
        for pool in self._plan.pools:
            self._resize(pool, max(self._wanted(pool), 1))

    def settle(self) -> None:
        for pool in self._plan.pools:
            self._resize(pool, self._wanted(pool))

    async def scale(self, name: str, replicas: int) -> None:
        pools = {pool.name: pool for pool in self._plan.pools}
        if name not in pools:
            message = f"there is no stage {schema.show(name)}; {schema.suggest(name, pools)}"
            raise RequestError(message, param="name", code="stage_not_found")
        async with self._changing:
            count = _Count(len(pools[name].devices), replicas)
            await self._save(_Wishes(self._wishes.counts | {name: count}, self._wishes.cordoned))
            logger.info("scaling to %d replicas", replicas, extra={"stage": name})
            self._resize(pools[name], replicas)
            self._fleet.reconcile()

    async def drain(self, worker: str, cordon: bool) -> None:
        """The pool keeps its count, so another worker starts once this one has gone."""
        if (replica := self._fleet.replicas.get(worker)) is None:
            message = f"there is no worker {schema.show(worker)}; {schema.suggest(worker, self._fleet.replicas)}"
            raise RequestError(message, param="id", code="worker_not_found")
        if cordon:
            if replica.device == "cpu":
                raise RequestError(f"cordon: {worker} runs on the CPU; only a GPU can be cordoned", param="cordon")
            await self._set_cordon(replica.device, True)
        self._orchestrator.drain(replica)

    async def uncordon(self, name: str) -> None:
        try:
            device = resolve_device(name, self._plan.cards)
        except ValueError as error:
            raise RequestError(str(error), param="device", code="device_not_found") from None
        if device in self._fleet.cordoned:
            await self._set_cordon(device, False)
            self._fleet.reconcile()

    async def _set_cordon(self, device: str, is_cordoned: bool) -> None:
        async with self._changing:
            card, before = {self._cards[device]}, self._wishes.cordoned
            await self._save(_Wishes(self._wishes.counts, before | card if is_cordoned else before - card))
            logger.info("%s is %s", device, "cordoned" if is_cordoned else "in use again")
            self._apply_cordons()

    async def _save(self, wishes: _Wishes) -> None:
        await self._store.save_setting(_SETTING, msgspec.json.encode(wishes).decode())
        self._wishes = wishes

    def _apply_cordons(self) -> None:
        self._fleet.cordoned = {device for device, card in self._cards.items() if card in self._wishes.cordoned}

    def _wanted(self, pool: Pool) -> int:
        count = self._wishes.counts.get(pool.name)
        return count.wanted if count else len(pool.devices)

    def _resize(self, pool: Pool, replicas: int) -> None:
        """Seats with no working replica go first, then the idle, then the newest."""
        workers = self._orchestrator.scheduler.workers
        seats = self._fleet.seats_of(pool.name)
        seats.sort(key=lambda seat: -1 - len(workers[seat.replica.id].tasks) if seat.is_ready and seat.replica else 0)
        for _ in range(replicas - len(seats)):
            self._fleet.add_seat(pool)
        for seat in seats[replicas:]:
            self._fleet.remove_seat(seat)
            if seat.replica:
                self._orchestrator.drain(seat.replica)
