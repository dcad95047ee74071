"""The autoscaler over the real scheduler, on the planner's virtual clock."""

from functools import partial

import pytest

from stagepipe.planner.advice import advise
from stagepipe.planner.sizing import replicas_for
from stagepipe.planner.workload import JobShape, Workload
from stagepipe.protocol.policies import Autoscale
from tests.scheduler.cluster import LOAD_S, PROFILE, STAGES, Cluster


@pytest.fixture
def make_cluster(monkeypatch):
    return partial(Cluster, monkeypatch)


@pytest.mark.parametrize("seed", range(3))
def test_after_a_tenfold_jump_it_settles_on_the_planners_counts_without_oscillating(make_cluster, seed):
    cluster = make_cluster(cards=64)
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
def test_long_jobs_that_arrive_at_random_do_not_make_it_flap(make_cluster, per_minute):
    cluster, shapes, hours = make_cluster(cards=64), (JobShape(steps=25),), 3
    cluster.simulation.play(Workload(jobs=70 * hours * per_minute, rate=per_minute / 60, shapes=shapes))
    cluster.simulation.run(3600 * hours)
    assert cluster.turns("denoiser", since=0) <= hours, cluster.history
    assert cluster.counts == pytest.approx(replicas_for(PROFILE, per_minute / 60, shapes), abs=2)


def test_with_too_few_cards_it_moves_them_until_it_has_the_planners_split(make_cluster):
    cluster = make_cluster(cards=13, replicas={"encoder": 10, "denoiser": 2})
    cluster.serve(1.2, 900)
    best = advise(PROFILE, Workload(jobs=100, clients=50), gpus=13, card_gb=24).choice.placement
    assert cluster.counts == pytest.approx({pool.name: len(pool.cards) for pool in best}, abs=1)
    assert all(cluster.turns(name, since=0) == 0 for name in STAGES), cluster.history
    assert any("no device is free" in reason for reason in cluster.reasons)


def test_it_goes_to_zero_and_wakes_every_pool_at_once_for_one_job(make_cluster):
    cluster = make_cluster(cards=8, rules=dict.fromkeys(STAGES, Autoscale(min=0, max=4)))
    cluster.simulation.run(301)
    assert set(cluster.counts.values()) == {0}
    cluster.simulation.submit(JobShape(steps=100))
    cluster.simulation.run(303)
    assert set(cluster.counts.values()) == {1}
    (outcome,) = cluster.simulation.run(1500)
    assert outcome.ended_at == pytest.approx(302 + LOAD_S + 405, abs=1)
    assert [[change for _, change in changes] for changes in cluster.history.values()] == [[-1, 1, -1]] * 3


def test_no_pool_grows_beyond_what_the_slowest_can_feed(make_cluster):
    cluster = make_cluster(cards=64, rules={"denoiser": Autoscale(max=2), "decoder": Autoscale(max=20)})
    cluster.serve(2, 300)
    assert cluster.counts == {"encoder": 1, "denoiser": 2, "decoder": 1}


def test_a_pool_of_outside_workers_lets_the_others_grow_as_far_as_it_can_keep_up(make_cluster):
    cluster = make_cluster(cards=64, rules={"denoiser": Autoscale(max=30)}, outside={"decoder": 2})
    cluster.serve(2, 300)
    # Two decoders finish a job every 1.75 s, and a denoiser takes 8 s.
    assert cluster.counts == {"encoder": 1, "denoiser": 5, "decoder": 0}


def test_outside_workers_count_towards_what_their_own_pool_needs(make_cluster):
    rules = dict.fromkeys(STAGES, Autoscale(min=0, max=30))
    alone = make_cluster(cards=64, rules=rules)
    alone.serve(0.9, 1500)
    helped = make_cluster(cards=64, rules=rules, outside={"denoiser": 4})
    helped.serve(0.9, 1500)
    assert helped.counts["denoiser"] == pytest.approx(alone.counts["denoiser"] - 4, abs=1)


@pytest.mark.parametrize(("rule", "expected"), [(None, [1, 1, 0]), (Autoscale(min=0, max=1), [1, 6, 1])])
def test_jobs_that_wait_for_an_empty_optional_pool_count_only_if_it_can_be_filled(make_cluster, rule, expected):
    rules = {"denoiser": Autoscale(max=30)} | ({"decoder": rule} if rule else {})
    cluster = make_cluster(cards=64, replicas={"decoder": 0}, rules=rules)
    cluster.scheduler.pools[-1].is_optional = True
    cluster.serve(2, 300)
    assert list(cluster.counts.values()) == expected
