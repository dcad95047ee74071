"""Asks the autoscaler once a second while there is anything to decide, and carries out what it says."""

import asyncio
from collections import Counter, defaultdict
from dataclasses import replace

from stagepipe.config.devices import least_used
from stagepipe.config.plan import Plan, PoolPlan
from stagepipe.engine.notifier import Notifier
from stagepipe.engine.replicas.manager import ReplicaManager
from stagepipe.engine.replicas.scaling import ScalingController
from stagepipe.engine.replicas.state import Replica
from stagepipe.scheduler.policy.autoscaler import Autoscaler, PoolCapacity
from stagepipe.scheduler.scheduler import Scheduler

_PERIOD_S = 1.0


class AutoscalingLoop:
    """Tells the pure autoscaler which replicas and cards there are, and applies its decisions."""

    def __init__(self, plan: Plan, manager: ReplicaManager, scheduler: Scheduler, scaling: ScalingController) -> None:
        self._pools = plan.pools
        self._rules = {pool.name: pool.autoscale for pool in plan.pools if pool.autoscale}
        self._manager = manager
        self._scheduler = scheduler
        self._scaling = scaling
        self._loop = asyncio.get_running_loop()
        self._autoscaler = Autoscaler(scheduler.pools, self._rules, self._loop.time())
        self._counts = self._current_counts()

    async def run(self, changes: Notifier) -> None:
        while True:
            await changes.wait_until(self._has_something_to_decide)
            await self.decide()
            await asyncio.sleep(_PERIOD_S)

    async def decide(self) -> None:
        now = self._loop.time()
        for name, count in self._current_counts().items():
            if count != self._counts[name]:  # An operator has set it.
                self._autoscaler.reset_cooldown(name, now)
        on_card: defaultdict[str, list[Replica]] = defaultdict(list)
        for replica in self._manager.replicas.values():
            for card in replica.cards:
                on_card[card].append(replica)
        cards = [on_card[card] for card in self._manager.usable_gpus]
        capacities = {
            pool.name: PoolCapacity(
                replicas=len(self._manager.slots_of(pool.name)),
                load_s=self._manager.load_s.get(pool.name, 0.0),
                needs_device=pool.settings.device != "cpu",
                own_devices=sum(len(held) == 1 and held[0].pool is pool and not held[0].is_retiring for held in cards),
                outside=len(self._manager.unmanaged_of(pool.name)),
            )
            for pool in self._pools
        }
        # A slot whose worker is being replaced will want its card back.
        waiting = [slot.pool.settings for slot in self._manager.slots if slot.replica is None]
        vacant = sum(settings.ranks for settings in waiting if settings.device != "cpu")
        free = max(sum(not held for held in cards) - vacant, 0)
        freeing = sum(bool(held) and all(replica.is_retiring for replica in held) for held in cards)
        for decision in self._autoscaler.decide(now, capacities, free, freeing):
            pool = next(pool for pool in self._pools if pool.name == decision.pool)
            if (replicas := self._as_many_as_fit(pool, decision.replicas)) != capacities[pool.name].replicas:
                await self._scaling.autoscale(replace(decision, replicas=replicas))
        self._counts = self._current_counts()

    def _as_many_as_fit(self, pool: PoolPlan, wanted: int) -> int:
        """The autoscaler counts one card for a replica, but one with several ranks needs them in a row."""
        if pool.settings.ranks == 1 or pool.settings.device == "cpu":
            return wanted
        held = {card for replica in self._manager.replicas.values() for card in replica.cards}
        free = [card for card in self._manager.usable_gpus if card not in held]
        fitting = sum(slot.replica is not None for slot in self._manager.slots_of(pool.name))
        while first := least_used(free, pool.settings.ranks, Counter()):
            free, fitting = [card for card in free if card not in pool.span(first)], fitting + 1
        return min(wanted, max(fitting, len(self._manager.slots_of(pool.name)), 1))

    def _current_counts(self) -> dict[str, int]:
        return {name: len(self._manager.slots_of(name)) for name in self._rules}

    def _has_something_to_decide(self) -> bool:
        return bool(self._scheduler.jobs) or any(
            count > self._rules[name].min for name, count in self._current_counts().items()
        )
