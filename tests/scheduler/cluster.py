"""The engine's own autoscaling loop and replica manager, over the planner's virtual workers and clock."""

import asyncio
import contextlib
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import pairwise
from unittest import mock

from stagepipe.config.devices import Gpu
from stagepipe.config.plan import load_plan
from stagepipe.engine.replicas.autoscaling import AutoscalingLoop
from stagepipe.engine.replicas.launcher import Launcher, WorkerProcess
from stagepipe.engine.replicas.manager import ReplicaManager
from stagepipe.engine.replicas.scaling import ScalingController
from stagepipe.engine.replicas.state import ReplicaEvent, ReplicaState
from stagepipe.engine.supervisor import TaskSupervisor
from stagepipe.planner.placements import one_pool_each
from stagepipe.planner.simulation import Simulation
from stagepipe.planner.sources import parse_profile
from stagepipe.planner.workload import Workload
from stagepipe.protocol.policies import Autoscale

LOAD_S = 45
STAGES = {"encoder": {"once_s": 1.5}, "denoiser": {"step_s": 4.0}, "decoder": {"once_s": 3.5}}
# No two stages fit on one card of 24 GB, as the autoscaler assumes when it counts cards.
PROFILE = parse_profile(
    {
        "version": 1,
        "defaults": {"steps": 2},
        "stages": [{"name": name, "memory_gb": 20, "times": [times]} for name, times in STAGES.items()],
    },
    "the test",
)
_START_UP = ("DESCRIBE", "APPROVE", "DOWNLOAD", "LOAD", "WARM_UP", "BECOME_READY")


class VirtualLoop:
    """Has as much of an event loop as replicas need."""

    def __init__(self, clock):
        self.clock = clock

    def time(self):
        return self.clock.now

    def call_later(self, delay, work, *args):
        handle = mock.Mock(spec=["cancel"])
        self.clock.after(delay, lambda: handle.cancel.called or work(*args))
        return handle

    def call_soon(self, work, *args):
        return self.call_later(0, work, *args)


class Cluster(Launcher):
    """`outside` gives the pools that have outside workers in place of replicas."""

    def __init__(self, monkeypatch, cards, replicas=None, rules=None, outside=None):
        outside = outside or {}
        self.simulation = Simulation(PROFILE, [replace(pool, cards=()) for pool in one_pool_each(PROFILE, {})])
        self.scheduler, self.clock = self.simulation.scheduler, self.simulation.clock
        self.history, self.reasons, self.cards = defaultdict(list), [], cards
        loop = VirtualLoop(self.clock)
        monkeypatch.setattr(asyncio, "get_running_loop", lambda: loop)
        counts = dict.fromkeys(STAGES, 1) | (replicas or {}) | dict.fromkeys(outside, 0)
        plan = _plan(cards, counts, dict.fromkeys(STAGES, Autoscale(max=64)) if rules is None else rules)
        self._names = {}
        self.manager = ReplicaManager(plan, self, TaskSupervisor(_fail), self.scheduler.workers, self._on_state)
        self.scaling = ScalingController(plan, mock.AsyncMock(), self.manager, lambda pool, direction: None)
        self.manager.reconcile()
        for pool in plan.pools:
            for number in range(outside.get(pool.name, 0)):
                self.manager.add_unmanaged(f"outside-{pool.name}-{number}", pool)
        for replica in list(self.manager.replicas.values()):
            self._become_ready(replica)
        self.manager.load_s = dict.fromkeys(STAGES, LOAD_S)
        self.clock.every(1, partial(self._decide, AutoscalingLoop(plan, self.manager, self.scheduler, self)))

    @property
    def counts(self):
        return {name: len(self.manager.slots_of(name)) for name in STAGES}

    def launch(self, worker, pool, device, on_exit):
        return WorkerProcess(on_exit)

    async def autoscale(self, decision):
        self.history[decision.pool].append((self.clock.now, decision.replicas - self.counts[decision.pool]))
        self.reasons.append(decision.reason)
        await self.scaling.autoscale(decision)

    def serve(self, rate, seconds, seed=0):
        end = self.clock.now + seconds
        for arrival in Workload(jobs=int(2 * rate * seconds), rate=rate, seed=seed).arrivals():
            if arrival.at < seconds:
                self.clock.after(arrival.at, partial(self.simulation.submit, arrival.shape))
        self.simulation.run(end)

    def turns(self, name, since):
        """How often the count changed direction."""
        changes = [change for at, change in self.history[name] if at >= since]
        return sum((first > 0) != (second > 0) for first, second in pairwise(changes))

    def _decide(self, autoscaling):
        for replica in list(self.manager.replicas.values()):
            if replica.state is ReplicaState.DRAINING and self._names[replica] not in self.scheduler.workers:
                self.manager.kill(replica)
        with contextlib.suppress(StopIteration):
            autoscaling.decide().send(None)
            raise AssertionError("nothing here should have to be waited for")
        assert sum(self.counts.values()) <= self.cards

    def _become_ready(self, replica):
        if replica.state is ReplicaState.IMPORTING:
            for event in _START_UP:
                self.manager.apply(replica, ReplicaEvent[event])

    def _on_state(self, replica, reason):
        if replica.state is ReplicaState.IMPORTING:
            self.clock.after(LOAD_S, partial(self._become_ready, replica))
        elif replica.state is ReplicaState.READY:
            self._names[replica] = self.simulation.add_worker(replica.pool.name)
        elif replica.state is ReplicaState.DRAINING:
            self.simulation.drain(self._names[replica])


def _plan(cards, counts, rules):
    free, overrides = (f"cuda:{index}" for index in range(cards)), {"cluster.listen": "127.0.0.1:0"}
    for name, count in counts.items():
        overrides |= {
            f"stages.{name}.replicas": count,
            f"stages.{name}.devices": [next(free) for _ in range(count)] or "auto",
        }
    plan = load_plan("synthetic", overrides=overrides, cards=[Gpu(str(index)) for index in range(cards)])
    return replace(plan, pools=tuple(replace(pool, autoscale=rules.get(pool.name)) for pool in plan.pools))


def _fail(reason):
    raise AssertionError(reason)
