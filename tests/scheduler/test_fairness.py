"""How tenants share the devices."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from stagepipe.protocol.tenants import Tenant
from stagepipe.scheduler import commands
from stagepipe.scheduler.policy import forecast
from tests.scheduler.scenario import Order
from tests.scheduler.test_ordering import DENOISER, STEP_S, ended_at, no_step_was_repeated, pipeline
from tests.scheduler.test_policy import DECODER, ENCODER, said, start

A, B = Tenant(name="a"), Tenant(name="b")


def flood(world, tenant, count, steps=lambda: 20, **fields):
    """The audit visits every job after every event. The seeded simulator has it, with tenants, on fewer jobs."""
    world.audit.after = lambda scheduler: None
    for number in range(count):
        world.submit(Order(f"{tenant.name}{number}", steps=steps(), tenant=tenant, **fields))


def first_step_at(world, job):
    return next(at for at, start in said(world, commands.JobStarted) if (start.job, start.pool) == (job, "denoiser"))


def shares(world, since=0):
    seconds = Counter()
    for at, step in said(world, commands.JobProgressed):
        seconds[step.job[0]] += step.device_s * (at >= since)
    return {name: used / seconds.total() for name, used in seconds.items()}


@pytest.mark.parametrize(("replicas", "after_steps"), [(1, 0), (1, 33.3), (3, 47.9)])
def test_a_first_job_starts_within_two_steps_of_a_flood_of_a_thousand(replicas, after_steps):
    world = pipeline(replicas=replicas)
    flood(world, A, 1000)
    world.run_for(after_steps * STEP_S)
    world.submit(Order("b0", steps=100, tenant=B))
    world.run_for(4 * STEP_S)
    assert first_step_at(world, "b0") <= (after_steps + 2) * STEP_S


def test_deadlines_do_not_get_a_flood_past_another_tenant():
    world = pipeline()
    flood(world, A, 50, deadline=10)
    world.run_for(1)
    world.submit(Order("b0", steps=100, tenant=B))
    world.run_for(1)
    assert first_step_at(world, "b0") <= 1 + 2 * STEP_S


@pytest.mark.parametrize(("replicas", "credits", "seed"), [(1, 2, 0), (4, 2, 1), (2, 1, 2)])
def test_shares_of_device_time_follow_the_weights_whatever_the_lengths(replicas, credits, seed):
    rng, world = random.Random(seed), pipeline(credits, replicas=replicas)
    world.scenario = replace(world.scenario, jitter=True)
    flood(world, A, 150, lambda: rng.randint(2, 8))
    world.run_for(10 / replicas)  # What it has had while alone is not held against it.
    flood(world, Tenant(name="b", weight=2), 60, lambda: rng.randint(20, 40))
    flood(world, Tenant(name="c", weight=5), 300, lambda: rng.randint(2, 30))
    world.run_for(600 / replicas)
    assert {job.id[0] for job in world.scheduler.jobs.values()} == set("abc"), "each had jobs waiting throughout"
    assert shares(world, 10 / replicas) == pytest.approx({"a": 1 / 8, "b": 2 / 8, "c": 5 / 8}, rel=0.05)
    assert world.counts["preempted"] <= 3 * replicas + 5


def test_a_tenant_that_sends_one_job_at_a_time_gets_its_share_and_no_more():
    world, sent = pipeline(), 0
    flood(world, A, 100)
    while world.now < 400:
        if f"b{sent}" in world.ends or not world.now:
            world.submit(Order(f"b{(sent := sent + 1)}", steps=20, tenant=B))
        world.run_for(0.05)
    assert shares(world)["b"] == pytest.approx(0.5, rel=0.05)


def test_time_that_was_not_used_is_not_saved_up():
    world = pipeline()
    flood(world, A, 100)
    world.submit(Order("b-early", steps=2, tenant=B))
    world.run_for(200)
    flood(world, B, 100)
    world.run_for(200)
    assert shares(world, 200)["a"] == pytest.approx(0.5, abs=0.05)


def test_a_tenant_alone_is_served_as_if_there_were_no_tenants():
    def ends(tenant):
        world, rng = pipeline(), random.Random(0)
        for number in range(30):
            world.after(number, world.submit, Order(f"j{number}", steps=rng.choice((2, 10, 40)), tenant=tenant))
        return ended_at(world)

    assert ends(A) == ends(None)


def test_a_tenant_at_its_limit_holds_up_nobody_and_follows_a_new_limit():
    world, limited = pipeline(replicas=3), Tenant(name="a", max_running_jobs=1)
    for number in range(4):
        world.submit(Order(f"a{number}", steps=40, tenant=limited))
    world.submit(Order("a0_1", steps=40, tenant=limited, group="a0"))
    world.submit(Order("b0", steps=40, tenant=B))
    world.run_for(2)
    assert {start.job for _, start in said(world, commands.JobStarted)} == {"a0", "a0_1", "b0"}
    world.change_terms(A)
    world.run_for(1)
    assert {"a1", "a2"} <= {start.job for _, start in said(world, commands.JobStarted)}
    assert len(ended_at(world)) == 6 and no_step_was_repeated(world)


def test_a_job_that_waits_for_a_pool_takes_no_place_among_the_running():
    world = start(ENCODER, DENOISER, replace(DECODER, name="extra", replicas=0, is_optional=True), DECODER)
    limited, skips = Tenant(name="a", max_running_jobs=1), frozenset({"extra"})
    world.submit(Order("first", tenant=limited, skips=skips))
    world.submit(Order("stuck", tenant=limited))
    world.submit(Order("plain", tenant=limited, skips=skips))
    world.run_for(30)
    assert world.ends.keys() == {"first", "plain"}


def test_a_forecast_counts_only_a_fair_share_of_a_flood():
    world = pipeline()
    flood(world, A, 100)
    world.run_for(12)
    flood(world, B, 5)
    predicted = forecast.finish_times(world.scheduler.jobs.values(), world.scheduler.pools)["b4"]
    world.run_for(100)
    actual = next(at for at, end in said(world, commands.JobCompleted) if end.job == "b4") - 12
    assert predicted == pytest.approx(actual, abs=30 * STEP_S)
