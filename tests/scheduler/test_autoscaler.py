"""The autoscaler over the real scheduler, on the planner's virtual clock."""

from collections import defaultdict
from functools import partial
from itertools import pairwise

import pytest

from stagepipe.planner.advice import advise
from stagepipe.planner.placements import one_pool_each
from stagepipe.planner.simulation import Simulation
from stagepipe.planner.sizing import replicas_for
from stagepipe.planner.sources import parse_profile
from stagepipe.planner.workload import JobShape, Workload
from stagepipe.protocol.policies import Autoscale
from stagepipe.scheduler.policy.autoscaler import Autoscaler, PoolCapacity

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


class Cluster:
    def __init__(self, cards, replicas=None, rules=None):
        self.simulation = Simulation(PROFILE, one_pool_each(PROFILE, replicas or {}))
        self.scheduler, self.clock, self.cards = self.simulation.scheduler, self.simulation.clock, cards
        self.loading = {name: [] for name in STAGES}
        self.history = defaultdict(list)
        self.reasons = []
        rules = dict.fromkeys(STAGES, Autoscale(max=64)) if rules is None else rules
        self.autoscaler = Autoscaler(self.scheduler.pools, rules, 0.0)
        self.clock.every(1, self.decide)

    @property
    def counts(self):
        return {pool.name: len(pool.workers) + len(self.loading[pool.name]) for pool in self.scheduler.pools}

    def decide(self):
        counts = self.counts
        leaving = sum(w.state == "ready" and w not in w.pool.workers for w in self.scheduler.workers.values())
        free = self.cards - sum(counts.values()) - leaving
        assert free >= 0
        capacities = {name: PoolCapacity(count, LOAD_S, True, count) for name, count in counts.items()}
        for decision in self.autoscaler.decide(self.clock.now, capacities, free, leaving):
            name, pool = decision.pool, self.scheduler.pools[list(STAGES).index(decision.pool)]
            self.history[name].append((self.clock.now, decision.replicas - counts[name]))
            self.reasons.append(decision.reason)
            while self.counts[name] < decision.replicas:
                self.loading[name].append(ticket := object())
                self.clock.after(LOAD_S, partial(self.loaded, name, ticket))
            while self.counts[name] > decision.replicas:
                self.loading[name].pop() if self.loading[name] else self.simulation.drain([*pool.workers][-1].id)

    def loaded(self, name, ticket):
        if ticket in self.loading[name]:
            self.loading[name].remove(ticket)
            self.simulation.add_worker(name)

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


@pytest.mark.parametrize("seed", range(3))
def test_after_a_tenfold_jump_it_settles_on_the_planners_counts_without_oscillating(seed):
    cluster = Cluster(cards=64)
    cluster.serve(0.09, 600, seed)
    assert cluster.counts == pytest.approx(replicas_for(PROFILE, 0.09), abs=1)
    cluster.serve(0.9, 1200, seed)
    for _ in range(4):
        assert cluster.counts == pytest.approx(replicas_for(PROFILE, 0.9), abs=1)
        cluster.serve(0.9, 150, seed := seed + 100)
    # Up to clear the backlog that built while replicas loaded, and then down.
    assert all(cluster.turns(name, since=600) <= 1 for name in STAGES), cluster.history
    assert len(cluster.scheduler.jobs) < 40


@pytest.mark.parametrize("per_minute", [1, 3])
def test_long_jobs_that_arrive_at_random_do_not_make_it_flap(per_minute):
    cluster, shapes, hours = Cluster(cards=64), (JobShape(steps=25),), 3
    cluster.simulation.play(Workload(jobs=70 * hours * per_minute, rate=per_minute / 60, shapes=shapes))
    cluster.simulation.run(3600 * hours)
    assert cluster.turns("denoiser", since=0) <= hours, cluster.history
    assert cluster.counts == pytest.approx(replicas_for(PROFILE, per_minute / 60, shapes), abs=2)


def test_with_too_few_cards_it_moves_them_until_it_has_the_planners_split():
    cluster = Cluster(cards=13, replicas={"encoder": 10, "denoiser": 2})
    cluster.serve(1.2, 900)
    best = advise(PROFILE, Workload(jobs=100, clients=50), gpus=13, card_gb=24).choice.placement
    assert cluster.counts == pytest.approx({pool.name: len(pool.cards) for pool in best}, abs=1)
    assert all(cluster.turns(name, since=0) == 0 for name in STAGES), cluster.history
    assert any("no device is free" in reason for reason in cluster.reasons)


def test_it_goes_to_zero_and_wakes_every_pool_at_once_for_one_job():
    cluster = Cluster(cards=8, rules=dict.fromkeys(STAGES, Autoscale(min=0, max=4)))
    cluster.simulation.run(301)
    assert set(cluster.counts.values()) == {0}
    cluster.simulation.submit(JobShape(steps=100))
    cluster.simulation.run(303)
    assert set(cluster.counts.values()) == {1}
    (outcome,) = cluster.simulation.run(1500)
    assert outcome.ended_at == pytest.approx(302 + LOAD_S + 405, abs=1)
    assert [[change for _, change in changes] for changes in cluster.history.values()] == [[-1, 1, -1]] * 3


def test_no_pool_grows_beyond_what_the_slowest_can_feed():
    cluster = Cluster(cards=64, rules={"denoiser": Autoscale(max=2), "decoder": Autoscale(max=20)})
    cluster.serve(2, 300)
    assert cluster.counts == {"encoder": 1, "denoiser": 2, "decoder": 1}
