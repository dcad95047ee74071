"""Which job runs when, and where."""

from dataclasses import replace

import pytest

from stagepipe.protocol.from_worker import Finished
from stagepipe.protocol.to_worker import Assign, Stop
from stagepipe.scheduler import commands, events
from stagepipe.scheduler.policy import forecast
from tests.scheduler.scenario import Order, Stage
from tests.scheduler.test_policy import DECODER, ENCODER, all_complete, messages, outcomes, said, start

STEP_S = 0.25
DENOISER = Stage("denoiser", STEP_S, checkpoints=1e-9)


def pipeline(credits=2, policy=None, **denoiser):
    stages = (ENCODER, replace(DENOISER, **denoiser), DECODER)
    return start(*(replace(stage, credits=credits) for stage in stages), **policy or {})


def submit_long(world, count=5, **fields):
    for number in range(count):
        world.submit(Order(f"long{number}", steps=100, **fields))


def ended_at(world):
    world.finish()
    return {end.job: at for at, end in said(world, commands.JobCompleted)}


def denoisers(world):
    jobs = {assign.attempt: assign.job for _, _, assign in messages(world, Assign)}
    return {jobs[done.attempt]: worker for _, worker, done in messages(world, Finished, "denoiser")}


def no_step_was_repeated(world):
    return all(world.steps[order.id, "denoiser"] == order.steps for order in world.orders.values())


@pytest.mark.parametrize("credits", [1, 2])
@pytest.mark.parametrize("after_steps", [0, 0.5, 3.3, 90.5, 250.1, 480.7])
def test_a_short_job_passes_five_long_ones_within_seven_steps(credits, after_steps):
    world = pipeline(credits)
    submit_long(world)
    world.run_for(after_steps * STEP_S)
    world.submit(Order("short", steps=4))
    assert ended_at(world)["short"] <= (after_steps + 7) * STEP_S
    assert [job for job in world.ends if job != "short"] == [f"long{number}" for number in range(5)]
    assert no_step_was_repeated(world)


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_long_job_ends_under_a_flood_of_short_ones(replicas):
    world = pipeline(replicas=replicas)
    for number in range(500 * replicas):  # A quarter more than can be served.
        world.after(number * 0.4 / replicas, world.submit, Order(f"short{number}", steps=2))
    world.after(1, submit_long, world, 1)
    length_s = 100 * STEP_S
    assert 2 * length_s < ended_at(world)["long0"] < (1.25 / world.scheduler.policy.ageing + 2) * length_s


def test_a_job_ages_also_while_an_older_one_runs():
    world = pipeline(replicas=2)
    world.submit(Order("oldest", steps=4000, priority=-1))
    for number in range(500):
        world.after(number * 0.4, world.submit, Order(f"short{number}", steps=2))
    world.after(1, world.submit, Order("long", steps=40))
    assert ended_at(world)["long"] < 7 * 40 * STEP_S


def test_inputs_that_a_scale_down_gave_back_do_not_block_an_urgent_job():
    world = pipeline(replicas=16)
    world.respawns = False
    submit_long(world, 40)
    world.run_for(2)
    for number in range(14):
        world.tell(events.Drain(f"denoiser-{number}"))
    world.run_for(2)
    world.submit(Order("urgent", steps=4, priority=-1))
    assert ended_at(world)["urgent"] < 4 + 7 * STEP_S


def test_an_encoder_whose_outputs_would_die_with_it_is_drained_without_waiting_for_them():
    world = start(replace(ENCODER, connector="cuda_ipc"), DENOISER, DECODER)
    submit_long(world)
    world.run_for(1)
    world.tell(events.Drain("encoder-0"))
    assert all_complete(world) and no_step_was_repeated(world)
    assert said(world, commands.Drained)[0][0] == 1


def test_fifo_lets_only_priority_pass():
    world = pipeline(policy={"order": "fifo"})
    submit_long(world, 2)
    world.run_for(1)
    world.submit(Order("short", steps=2))
    world.submit(Order("urgent", steps=200, priority=-1))
    assert list(outcomes(world)) == ["urgent", "long0", "long1", "short"]


def test_jobs_of_about_the_same_length_do_not_displace_each_other():
    world = pipeline()
    for steps in (100, 95, 90):
        world.submit(Order(f"job{steps}", steps=steps))
        world.run_for(0.3)
    assert all_complete(world) and not messages(world, Stop)


@pytest.mark.parametrize("credits", [1, 2])
def test_urgent_jobs_displace_as_many_workers_as_they_need_all_at_once(credits):
    world = pipeline(credits, replicas=4)
    submit_long(world, 12)
    world.run_for(1.1)
    for number in range(3):
        world.submit(Order(f"urgent{number}", steps=100, priority=-1))
    ends = ended_at(world)
    assert max(ends[f"urgent{number}"] for number in range(3)) < 1.1 + 102 * STEP_S
    assert world.counts["preempted"] == 3 and no_step_was_repeated(world)


@pytest.mark.parametrize(("running", "is_full"), [(2, False), (3, True)])
def test_a_job_that_can_join_the_batch_displaces_nothing(running, is_full):
    world = pipeline(credits=4, max_batch=3)
    submit_long(world, running)
    world.run_for(1)
    world.submit(Order("urgent", steps=2, priority=-1))
    world.run_for(0.1)
    assert bool(messages(world, Stop)) == is_full


def test_a_job_that_runs_alone_after_a_crash_is_paused_rather_than_joined():
    world = pipeline(credits=4, max_batch=3)
    submit_long(world, 1)
    world.run_for(1)
    world.crash("denoiser-0")
    world.run_for(1)
    world.submit(Order("urgent", steps=2, priority=-1))
    assert list(outcomes(world)) == ["urgent", "long0"]


def test_a_drained_denoiser_stays_until_its_latents_are_read_also_if_it_is_the_first_pool():
    world = start(replace(DENOISER, connector="cuda_ipc"), replace(DECODER, step_s=2.0))
    world.workers["denoiser-0"]._save = lambda job, pool, position: None  # As with checkpoints off.
    world.submit(Order("job", steps=1))
    world.run_for(0.1)
    world.tell(events.Drain("denoiser-0"))
    assert all_complete(world) and no_step_was_repeated(world)
    assert said(world, commands.Drained)[0][0] > 2


def test_an_urgent_job_is_next_at_a_stage_that_cannot_pause():
    world = start(ENCODER, replace(DECODER, step_s=1.0), jobs=10)
    world.run_for(0.5)
    world.submit(Order("urgent", priority=-1))
    assert list(outcomes(world))[:3] == ["job0", "urgent", "job1"]


@pytest.mark.parametrize("max_preempted", [0, 3])
def test_paused_jobs_are_bounded(max_preempted):
    world = pipeline(policy={"max_preempted": max_preempted})
    for number in range(8):
        world.submit(Order(f"job{number}", steps=100, priority=-number))
        world.run_for(1)
    assert world.counts["preempted"] == len(world.checkpoints) == max_preempted
    assert all_complete(world) and no_step_was_repeated(world)


@pytest.mark.parametrize(("deadline_steps", "place"), [(150, 0), (350, 1), (5000, 5)])
def test_a_deadline_moves_a_job_ahead_only_when_it_is_near(deadline_steps, place):
    world = pipeline()
    submit_long(world)
    world.run_for(1)
    world.submit(Order("due", steps=100, deadline=deadline_steps * STEP_S))
    assert all_complete(world) and list(world.ends).index("due") == place


def test_routing_by_cost_waits_for_the_fast_worker_when_that_is_sooner():
    def latencies(routing):
        world = pipeline(replicas=2, routing=routing)
        world.workers["denoiser-0"].slowness = 4
        for number in range(20):
            world.after(20 * (number // 2), world.submit, Order(f"job{number}", steps=10))
        ends = ended_at(world)
        return [ends[f"job{number}"] - 20 * (number // 2) for number in range(4, 20)]

    assert max(latencies("cost")) == pytest.approx(20 * STEP_S, abs=0.1)
    assert max(latencies("least_loaded")) == pytest.approx(40 * STEP_S, abs=0.1)


def test_affinity_keeps_a_key_on_its_worker_until_that_is_full_or_gone():
    world = pipeline(replicas=3, routing="affinity")
    for number, key in enumerate("abbaab"):
        world.submit(Order(f"{key}{number}", steps=2, affinity_key=key))
        world.run_for(0.3)
    world.run_for(1)
    home = denoisers(world)["a0"]
    assert {job for job, worker in denoisers(world).items() if worker == home} == {"a0", "a3", "a4"}
    assert len(set(denoisers(world).values())) == 2

    for number in range(3):
        world.submit(Order(f"burst{number}", steps=2, affinity_key="a"))
    world.run_for(2)
    assert [denoisers(world)[f"burst{number}"] == home for number in range(3)] == [True, True, False]

    world.crash(home)
    for number in range(3):
        world.after(1 + number, world.submit, Order(f"later{number}", steps=2, affinity_key="a"))
    assert all_complete(world) and len({denoisers(world)[f"later{number}"] for number in range(3)}) == 1


def test_the_forecast_comes_true():
    world = pipeline(replicas=2)
    world.submit(Order("first", steps=3))
    assert forecast.finish_times(world.scheduler.jobs.values(), world.scheduler.pools) == {}
    world.run_for(2)
    for number, steps in enumerate((40, 40, 40, 40, 10, 80)):
        world.submit(Order(f"job{number}", steps=steps))
    world.run_for(1)
    pools, now = world.scheduler.pools, world.now
    expected = forecast.finish_times(world.scheduler.jobs.values(), pools)
    assert forecast.bottleneck(pools, world.now).name == "denoiser"
    assert forecast.departure_gap_s(pools) == pytest.approx(250 * STEP_S / 6 / 2, rel=0.1)
    ends = ended_at(world)
    actual = {f"job{number}": ends[f"job{number}"] - now for number in range(6)}
    actual["job1"], actual["job2"] = sorted((actual["job1"], actual["job2"]))  # Equal jobs may swap places.
    assert expected == pytest.approx(actual, abs=2 * STEP_S)
    assert forecast.bottleneck(pools, world.now) is None


@pytest.mark.parametrize("slow", ["encoder", "denoiser", "decoder"])
def test_the_bottleneck_is_the_slow_pool_whatever_queues_behind_it(slow):
    stages = [Stage(name, 1.0 if name == slow else 0.4, replicas=2) for name in ("encoder", "denoiser", "decoder")]
    world = start(*stages, jobs=100)
    world.run_for(15)
    for _ in range(50):
        world.run_for(0.13)
        assert forecast.bottleneck(world.scheduler.pools, world.now).name == slow


def test_jobs_that_are_handed_over_are_saved_and_parked_and_others_go_on():
    world = pipeline()
    submit_long(world, 4)
    world.submit(Order("stays", steps=200))
    world.run_for(10.5 * STEP_S)
    for number in range(4):
        world.tell(events.HandOver(f"long{number}", "denoiser"))
    world.run_for(205 * STEP_S)
    assert list(world.ends) == ["stays"] and world.steps["long0", "denoiser"] == 11
    assert all(job.parked_for and not job.tasks for job in world.scheduler.jobs.values())
    assert list(world.checkpoints) == [("long0", "denoiser")]
