from functools import partial
from statistics import fmean

import pytest

from stagepipe.planner.advice import predict
from stagepipe.planner.placements import PlacedPool, monolith, one_pool_each, splits
from stagepipe.planner.simulation import Simulation
from stagepipe.planner.sizing import mean_seconds, replicas_for
from stagepipe.planner.summary import Percentiles
from stagepipe.planner.workload import JobShape, Workload
from tests.planner.profiles import profile_with

SHORT, LONG = JobShape(steps=2, weight=3), JobShape(steps=40)


def test_a_seed_fixes_the_arrivals_and_the_mix_does_not_depend_on_the_loop():
    make = partial(Workload, jobs=4000, shapes=(SHORT, LONG))
    arrivals = make(rate=5).arrivals()
    assert arrivals == make(rate=5).arrivals() != make(rate=5, seed=1).arrivals()
    assert [one.shape for one in arrivals] == [one.shape for one in make(clients=2).arrivals()]
    assert arrivals[-1].at == pytest.approx(800, rel=0.05)
    assert fmean(one.shape == SHORT for one in arrivals) == pytest.approx(0.75, abs=0.02)


def test_percentiles_are_by_nearest_rank():
    assert Percentiles.of(range(100, 0, -1)) == Percentiles(100, 50.5, 50, 95, 99, 100)
    assert Percentiles.of([7]) == Percentiles(1, 7, 7, 7, 7, 7)


def test_one_worker_waits_as_queueing_theory_says():
    profile = profile_with(steps=2)
    prediction = predict(profile, monolith(profile, 1), Workload(jobs=2000, rate=0.125))
    # M/D/1 at a load of one half waits for half a service time.
    assert prediction.summary.queue_wait_s.mean == pytest.approx(2, rel=0.15)
    assert prediction.utilisation == {"encoder_denoiser_decoder": pytest.approx(0.5, rel=0.05)}


def test_every_split_reaches_its_capacity_and_none_beats_the_monolith():
    profile = profile_with(encoder=1, step=1, decoder=3, steps=2)
    candidates = list(splits(profile, mean_seconds(profile, [JobShape()]), gpus=5))
    assert len(candidates) == 4
    for placement in candidates:
        prediction = predict(profile, placement, Workload(jobs=200, clients=20))
        assert 0.95 * prediction.capacity < prediction.summary.jobs_per_s <= prediction.capacity <= 5 / 6 + 1e-9


def test_workers_on_one_card_take_turns():
    profile = profile_with()
    together = tuple(PlacedPool((stage,), (0,)) for stage in profile.stages)
    assert predict(profile, together, Workload(jobs=10, clients=10)).summary.duration_s == 60
    assert predict(profile, one_pool_each(profile, {}), Workload(jobs=10, clients=10)).summary.duration_s == 42


@pytest.mark.parametrize(("order", "short_job_s"), [("shortest_first", 4.5), ("fifo", 33.5)])
def test_the_configs_order_decides_whether_a_long_job_is_paused(order, short_job_s):
    profile = profile_with(preset="synthetic", config={"scheduling": {"order": order}})
    simulation = Simulation(profile, one_pool_each(profile, {}))
    simulation.submit(LONG)
    simulation.clock.at(10.5, partial(simulation.submit, SHORT))
    latencies = {outcome.shape: outcome.ended_at - outcome.arrived_at for outcome in simulation.run()}
    assert latencies[SHORT] == short_job_s
    assert simulation.pools["denoiser"].busy_s == 42, "a step was lost or repeated"


def test_workers_come_and_go_during_a_run():
    profile = profile_with()
    simulation = Simulation(profile, one_pool_each(profile, {}))
    denoisers, counts = simulation.scheduler.pools[1].workers, []
    simulation.submit(LONG)
    simulation.clock.at(10.5, partial(simulation.drain, "denoiser-0"))
    simulation.clock.at(25, partial(simulation.add_worker, "denoiser"))
    simulation.clock.every(10, lambda: counts.append(len(denoisers)))
    assert simulation.run(until=22) == [] and simulation.clock.now == 22
    assert [outcome.ended_at for outcome in simulation.run()] == [25 + 30 + 1]
    assert counts == [1, 0, 1, 1, 1] and "denoiser-0" not in simulation.scheduler.workers


def test_replicas_for_a_rate():
    profile = profile_with(encoder=0.1, step=0.2, decoder=0)
    assert replicas_for(profile, 3) == {"encoder": 1, "denoiser": 3, "decoder": 1}
    assert replicas_for(profile, 3.01)["denoiser"] == 4
    assert replicas_for(profile, 2, [SHORT, LONG], utilisation=0.5)["denoiser"] == 10
