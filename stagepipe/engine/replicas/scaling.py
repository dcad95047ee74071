"""Applies an operator's changes: replica counts, and which workers and cards are in use."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable

import msgspec

from stagepipe import schema
from stagepipe.config.devices import resolve_device
from stagepipe.config.plan import Plan, PoolPlan
from stagepipe.engine.replicas.manager import ReplicaManager
from stagepipe.engine.replicas.state import ReplicaSlot
from stagepipe.engine.storage.job_store import StorageUnavailableError
from stagepipe.engine.storage.sqlite_store import SqliteJobStore
from stagepipe.errors import RequestError
from stagepipe.scheduler.policy.autoscaler import Decision

logger = logging.getLogger(__name__)

_SETTING = "scaling"


class _Count(msgspec.Struct):
    """Pairs a pool's wanted size with the configured size that it overrides."""

    configured: int
    wanted: int


class _SavedScaling(msgspec.Struct):
    """Holds the changes as they are stored.

    Cards are known by UUID, because `cuda:N` can name another one after a restart.
    """

    counts: dict[str, _Count] = {}
    cordoned: set[str] = set()


class ScalingController:
    """Resizes pools and cordons cards. An operator's change is on disk before it is carried out."""

    def __init__(
        self, plan: Plan, store: SqliteJobStore, manager: ReplicaManager, on_autoscaling: Callable[[str, str], None]
    ) -> None:
        self._plan = plan
        self._store = store
        self._manager = manager
        self._on_autoscaling = on_autoscaling
        self._cards = {f"cuda:{index}": card.uuid or card.physical for index, card in enumerate(plan.cards)}
        self._saved = _SavedScaling()
        self._changing = asyncio.Lock()

    async def restore(self) -> None:
        """Restores counts only up to the config's, since a start fails if any worker does. The rest come after it."""
        if stored := await self._store.setting(_SETTING):
            try:
                saved = msgspec.json.decode(stored, type=_SavedScaling)
            except msgspec.DecodeError:
                logger.warning("the stored replica counts and cordons are damaged, so the config's are used")
                saved = _SavedScaling()
            configured = {pool.name: len(pool.devices) for pool in self._plan.pools}
            counts = {name: count for name, count in saved.counts.items() if count.configured == configured.get(name)}
            self._saved = _SavedScaling(counts, saved.cordoned)
            if counts != saved.counts:
                await self._save(self._saved)  # Or changing the config back would revive the old count.
        self._apply_cordons()
        for pool in self._plan.pools:
            self._resize(pool, min(max(self._wanted(pool), 1), len(pool.devices)))

    def apply_saved_counts(self) -> None:
        for pool in self._plan.pools:
            if (wanted := self._wanted(pool)) != len(pool.devices):
                self._set_size(pool, wanted, "as it was last scaled, or as its autoscale limits ask")

    async def scale(self, name: str, replicas: int) -> None:
        pools = {pool.name: pool for pool in self._plan.pools}
        if name not in pools:
            message = f"there is no stage {schema.show(name)}; {schema.suggest(name, pools)}"
            raise RequestError(message, param="name", code="stage_not_found")
        if replicas and not pools[name].devices and self._plan.config.launcher == "local":
            message = f"replicas: the config leaves '{name}' to outside workers; start more with `stagepipe worker`"
            raise RequestError(message, param="replicas")
        if (rule := pools[name].autoscale) and not rule.min <= replicas <= rule.max:
            message = f"replicas: '{name}' is autoscaled between {rule.min} and {rule.max}, got {replicas}"
            raise RequestError(message, param="replicas")
        async with self._changing:
            await self._save_count(pools[name], replicas)
            self._set_size(pools[name], replicas, "an operator asked")

    async def autoscale(self, decision: Decision) -> None:
        pool = next(pool for pool in self._plan.pools if pool.name == decision.pool)
        async with self._changing:
            direction = "up" if decision.replicas > len(self._manager.slots_of(pool.name)) else "down"
            self._on_autoscaling(pool.name, direction)
            self._set_size(pool, decision.replicas, decision.reason)
            with contextlib.suppress(StorageUnavailableError):  # After a restart it would decide the same again.
                await self._save_count(pool, decision.replicas)

    async def drain(self, worker: str, cordon: bool) -> None:
        """The pool keeps its count, so another worker starts once this one has gone."""
        if (replica := self._manager.replicas.get(worker)) is None:
            message = f"there is no worker {schema.show(worker)}; {schema.suggest(worker, self._manager.replicas)}"
            raise RequestError(message, param="id", code="worker_not_found")
        if cordon:
            if replica.device == "cpu":
                place = "was not placed by this server" if replica.is_remote else "runs on the CPU"
                raise RequestError(f"cordon: {worker} {place}; only a GPU can be cordoned", param="cordon")
            await self._set_cordon(replica.device, True)
        self._manager.drain(replica)

    async def cordon(self, name: str, is_cordoned: bool = True) -> None:
        try:
            device = resolve_device(name, self._plan.cards)
        except ValueError as error:
            raise RequestError(str(error), param="device", code="device_not_found") from None
        if device == "cpu":
            raise RequestError("device: only a GPU can be cordoned", param="device")
        if (device in self._manager.cordoned) != is_cordoned:
            await self._set_cordon(device, is_cordoned)
            self._manager.reconcile()

    async def _set_cordon(self, device: str, is_cordoned: bool) -> None:
        async with self._changing:
            card, before = {self._cards[device]}, self._saved.cordoned
            await self._save(_SavedScaling(self._saved.counts, before | card if is_cordoned else before - card))
            logger.info("%s is %s", device, "cordoned" if is_cordoned else "in use again")
            self._apply_cordons()

    async def _save_count(self, pool: PoolPlan, replicas: int) -> None:
        count = _Count(len(pool.devices), replicas)
        await self._save(_SavedScaling(self._saved.counts | {pool.name: count}, self._saved.cordoned))

    async def _save(self, saved: _SavedScaling) -> None:
        await self._store.save_setting(_SETTING, msgspec.json.encode(saved).decode())
        self._saved = saved

    def _apply_cordons(self) -> None:
        self._manager.cordoned = {device for device, card in self._cards.items() if card in self._saved.cordoned}

    def _wanted(self, pool: PoolPlan) -> int:
        count = self._saved.counts.get(pool.name)
        wanted, rule = count.wanted if count else len(pool.devices), pool.autoscale
        return min(max(wanted, rule.min), rule.max) if rule else wanted

    def _set_size(self, pool: PoolPlan, replicas: int, reason: str) -> None:
        before = len(self._manager.slots_of(pool.name))
        logger.info("scaling from %d to %d replicas: %s", before, replicas, reason, extra={"stage": pool.name})
        self._resize(pool, replicas)
        self._manager.reconcile()

    def _resize(self, pool: PoolPlan, replicas: int) -> None:
        sharing = Counter(replica.device for replica in self._manager.replicas.values())

        def keep_order(slot: ReplicaSlot) -> tuple[int, ...]:
            """The lowest is removed first: not ready, then alone on a card, then fewest tasks, then newest."""
            if not (slot.is_ready and slot.replica):
                return ()
            return sharing[slot.replica.device] > 1, self._manager.count_tasks(slot.replica)

        slots = sorted(self._manager.slots_of(pool.name), key=keep_order, reverse=True)
        for _ in range(replicas - len(slots)):
            self._manager.add_slot(pool)
        for slot in slots[replicas:]:
            self._manager.remove_slot(slot)
