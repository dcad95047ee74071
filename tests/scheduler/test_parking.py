"""Jobs that cannot move wait outside the queues."""

from dataclasses import replace

from stagepipe.protocol.jobs import CrashHistory
from tests.scheduler.scenario import Flaw, Order, Stage
from tests.scheduler.test_policy import DENOISER, ENCODER, STREAMER, outcomes, start

EXTRA = Stage("extra", 0.01, is_optional=True)
PLAIN = frozenset({"extra"})


def test_waiting_for_an_empty_pool_is_queue_time_and_names_that_pool():
    world = start(ENCODER, STREAMER, EXTRA, max_run_s=2, max_queue_s=50)
    world.submit(Order("smooth"))
    world.run_for(0.1)
    world.scale_to_zero(2)
    world.submit(Order("plain", skips=PLAIN))
    assert outcomes(world) == {"plain": "completed", "smooth": "queue_timeout"}
    assert world.ends["smooth"].failure.stage == "extra" and world.ends["smooth"].usage.inference_time_s < 0.5


def test_outputs_for_an_empty_optional_pool_are_kept_and_do_not_stop_their_producer():
    world = start(DENOISER, replace(EXTRA, step_s=8, credits=1), jobs=8)
    world.run_for(7)
    world.crash("extra-0")
    world.down[1] = []
    world.submit(Order("plain", skips=PLAIN))
    world.run_for(5)
    assert world.ends.keys() == {"plain"}
    assert set(outcomes(world).values()) == {"completed"}
    assert {world.steps[f"job{number}", "denoiser"] for number in range(8)} == {4}


def test_a_stream_that_a_busy_pool_has_not_begun_to_read_gives_way_and_that_wait_is_no_run_time():
    world = start(STREAMER, replace(EXTRA, step_s=100), max_run_s=450)
    world.submit(Order("first", step_limit_s=200, skips=frozenset({"denoiser"})))
    world.submit(Order("second", step_limit_s=200))
    world.submit(Order("plain", skips=PLAIN))
    world.run_for(15)
    assert world.ends.keys() == {"plain"}
    assert set(outcomes(world).values()) == {"completed"}


def test_a_job_that_kills_the_server_fails_after_three_starts_and_its_slow_neighbour_does_not():
    world = start(replace(DENOISER, replicas=2, step_s=1))
    world.workers["denoiser-0"].slowness = 2
    world.submit(Order("neighbour"))
    world.submit(Order("killer", flaw=Flaw("kills_server", "denoiser")))
    assert outcomes(world) == {"neighbour": "completed", "killer": "worker_crashed"}
    assert world.counts["front restart"] == 3


def test_deaths_of_workers_are_counted_across_restarts():
    world = start(DENOISER)
    world.histories["poison"] = CrashHistory(worker_deaths=2)
    world.worker_deaths["poison"] = 2
    world.submit(Order("poison", flaw=Flaw("crash", "denoiser")))
    assert outcomes(world) == {"poison": "worker_crashed"} and world.counts["poison crash"] == 1


def test_restarts_are_not_held_against_a_job_that_only_waits_or_that_gets_further():
    world = start(ENCODER, replace(DENOISER, steps=40, checkpoints=1), jobs=4)
    for _ in range(8):
        world.run_for(1)
        world.restart()
    assert set(outcomes(world).values()) == {"completed"}
