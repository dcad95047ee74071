"""One rule each, on the virtual clock. The simulator's audit runs after every event here too."""

import random
from dataclasses import replace

import pytest

from stagepipe.protocol.from_worker import Checkpointed, Failed, Finished, Progress
from stagepipe.protocol.manifest import PayloadRef
from stagepipe.protocol.to_worker import Assign, Stop
from stagepipe.scheduler import commands, events
from stagepipe.scheduler.scheduler import Scheduler
from stagepipe.scheduler.state import PoolSpec
from tests.scheduler.model_worker import MANIFEST
from tests.scheduler.scenario import HEARTBEAT_S, POLICY, Flaw, Order, Scenario, Stage
from tests.scheduler.world import World, submit_event

ENCODER, DENOISER, DECODER = Stage("encoder", 0.01), Stage("denoiser", 0.25, steps=4), Stage("decoder", 0.01)
STREAMER = replace(DENOISER, streams_from=0)


def start(*stages, jobs=0, **policy):
    world = World(Scenario(stages, replace(POLICY, **policy)), random.Random(0))
    for number in range(jobs):
        world.submit(Order(f"job{number}"))
    return world


def said(world, kind):
    return [(at, entry) for at, entry in world.log if isinstance(entry, kind)]


def messages(world, kind, pool=""):
    """(time, worker, message), in either direction."""
    carried = said(world, commands.Send | events.Report)
    return [(at, e.worker, e.message) for at, e in carried if isinstance(e.message, kind) and e.worker.startswith(pool)]


def outcomes(world):
    world.finish()
    return {
        job: end.failure.code if isinstance(end, commands.JobFailed) else "completed" for job, end in world.ends.items()
    }


def all_complete(world):
    return set(outcomes(world).values()) == {"completed"}


def bytes_in_flight(world):
    outputs = [output for worker in world.scheduler.workers.values() for output in worker.outputs]
    return sum(ref.manifest.nbytes for output in outputs for ref in output.refs)


# Credits


def test_a_stalled_decoder_bounds_bytes_in_flight_and_backs_up_to_the_first_queue():
    world = start(ENCODER, DENOISER, DECODER, jobs=50, heartbeat_limit_s=1000)
    world.freeze("decoder-0", 9)
    world.run_for(8)
    # Two in the decoder's hands, four that wait for it, and four that wait for the denoiser.
    assert bytes_in_flight(world) == 10 * MANIFEST.nbytes
    assert [len(pool.queue) for pool in world.scheduler.pools] == [40, 4, 4]
    assert not world.workers["encoder-0"].held and not world.workers["denoiser-0"].held
    assert all_complete(world)


def test_one_encoder_keeps_four_denoisers_busy_on_default_credits():
    world = start(ENCODER, replace(DENOISER, replicas=4), DECODER, jobs=40)
    assert all_complete(world)
    assert said(world, commands.JobCompleted)[-1][0] < 40 / 4 * 1.01


def test_an_input_that_comes_back_counts_against_its_producer_again():
    world = start(ENCODER, replace(DECODER, step_s=4.0), max_crashes=100, max_preempted=0)
    for round_ in range(10):
        for number in range(4):
            world.submit(Order(f"job{round_}-{number}", priority=-round_))
        world.run_for(0.5)
        world.crash(f"decoder-{round_}")
        world.run_for(0.1)
        assert bytes_in_flight(world) <= 6 * MANIFEST.nbytes
    assert all_complete(world)


@pytest.mark.parametrize("checkpoints", [0, 0.01])
def test_draining_repeats_no_step_and_ends_when_nothing_needs_the_worker(checkpoints):
    world = start(ENCODER, replace(DENOISER, replicas=2, checkpoints=checkpoints), DECODER, jobs=4)
    world.run_for(0.4)
    world.tell(events.Drain("denoiser-1"))
    assert all_complete(world)
    assert {count for (_, pool), count in world.steps.items() if pool == "denoiser"} == {DENOISER.steps}
    ((retired_at, _),) = said(world, commands.Drained)
    assert retired_at == pytest.approx(0.5 if checkpoints else 1.0, abs=0.1)


def test_the_next_input_arrives_before_the_current_job_ends():
    world = start(ENCODER, DENOISER, DECODER, jobs=3)
    assert all_complete(world)
    assigned = [at for at, _, _ in messages(world, Assign, "denoiser")]
    finished = [at for at, _, _ in messages(world, Finished, "denoiser")]
    assert assigned[1] < finished[0] - 0.9 and assigned[2] < finished[1] - 0.9


def test_a_prefetch_is_recalled_to_an_idle_worker():
    world = start(ENCODER, DENOISER, DECODER, jobs=2)
    world.run_for(0.2)
    world.spawn(1)
    assert all_complete(world)
    assert [(worker, stop.mode) for _, worker, stop in messages(world, Stop)] == [("denoiser-0", "recall")]
    assert [worker for _, worker, _ in messages(world, Finished, "denoiser")] == ["denoiser-0", "denoiser-1"]
    assert world.ends["job1"].usage.attempts == 1


@pytest.mark.parametrize("slow", range(3))
def test_priority_applies_at_every_stage(slow):
    stages = [Stage(f"pool{index}", 1.0 if index == slow else 0.01, credits=1) for index in range(3)]
    world = start(*stages, jobs=2)
    world.run_for(0.5)
    world.submit(Order("urgent", priority=-1))
    assert list(outcomes(world)) == ["job0", "urgent", "job1"]


# Streams


@pytest.mark.parametrize(
    "middle",
    [Stage("middle", 0.01), Stage("middle", 0.01, gathers=True), Stage("middle", 0.01, steps=2, streams_from=0)],
    ids=["a chunk for each chunk", "one output at the end", "a stream of its own"],
)
def test_a_stream_may_feed_any_kind_of_stage(middle):
    world = start(STREAMER, middle, DECODER, jobs=3)
    assert all_complete(world)
    assert not said(world, commands.JobRetried)


def test_a_broken_stream_restarts_both_ends_from_the_kept_input():
    world = start(ENCODER, STREAMER, DECODER, jobs=1)
    world.run_for(0.6)
    world.crash("decoder-0")
    assert all_complete(world)
    assert [len(messages(world, Assign, pool)) for pool in ("encoder", "denoiser", "decoder")] == [1, 2, 2]


# Time limits


def test_waiting_does_not_count_against_the_run_limit():
    assert all_complete(start(ENCODER, DENOISER, DECODER, jobs=10, max_run_s=3))


def test_running_does_not_count_against_the_queue_limit():
    world = start(replace(DENOISER, steps=20), jobs=2, max_queue_s=3)
    assert outcomes(world) == {"job0": "completed", "job1": "queue_timeout"}
    assert world.steps["job1", "denoiser"] == 0


@pytest.mark.parametrize(
    ("policy", "deadline", "code"), [({"max_run_s": 3.1}, None, "run_timeout"), ({}, 3.1, "deadline_exceeded")]
)
def test_an_expiry_stops_the_work(policy, deadline, code):
    world = start(replace(DENOISER, steps=100), DECODER, **policy)
    world.submit(Order("long", deadline=deadline))
    assert outcomes(world) == {"long": code}
    assert [(round(at, 1), stop.mode) for at, _, stop in messages(world, Stop)] == [(3.1, "abort")]
    assert world.steps == {("long", "denoiser"): 13}


def test_no_timer_is_set_when_idle():
    world = start(ENCODER, DENOISER, DECODER)
    assert world.scheduler.next_deadline is None
    world.submit(Order("job"))
    assert world.scheduler.next_deadline is not None
    world.run_for(1.1)
    assert "job" in world.ends and world.scheduler.next_deadline is None


# Supervision


def test_a_long_step_with_heartbeats_is_left_alone():
    world = start(Stage("denoiser", 6 * HEARTBEAT_S, steps=3), jobs=2)
    assert all_complete(world)
    assert not said(world, commands.Kill)


def test_a_silent_worker_is_replaced_and_its_job_resumes():
    world = start(replace(DENOISER, checkpoints=1), jobs=1)
    world.run_for(0.6)
    world.freeze("denoiser-0", 100)
    assert all_complete(world)
    [(at, kill)] = said(world, commands.Kill)
    assert "heartbeat" in kill.reason and at == pytest.approx(0.5 + POLICY.heartbeat_limit_s, abs=0.01)
    assert world.steps["job0", "denoiser"] == 4


def test_a_stuck_step_is_noticed_despite_heartbeats_and_recalls():
    world = start(replace(DENOISER, replicas=2))
    world.submit(Order("stuck", step_limit_s=10, flaw=Flaw("hang", "denoiser")))
    for number in range(10):
        world.after(3 * (number // 2) + 1, world.submit, Order(f"job{number}"))
    world.run_for(11)
    [(at, kill)] = said(world, commands.Kill)
    assert kill.worker == "denoiser-0" and "no step" in kill.reason and at == pytest.approx(10, abs=0.01)
    assert any(stop.mode == "recall" for _, _, stop in messages(world, Stop, "denoiser-0"))


def test_waiting_for_the_other_end_of_a_stream_is_no_stuck_step():
    world = start(STREAMER, DECODER, jobs=1)
    world.respawns = False
    world.crash("decoder-0")
    world.run_for(15)
    # A Stop that is on its way when the step limit would have run out.
    world.run_for(world.scheduler.workers["denoiser-0"].progress_at + 10 - 0.0005 - world.now)
    world.cancel("job0")
    assert outcomes(world) == {"job0": "cancelled"}
    assert not said(world, commands.Kill)


def test_a_paused_consumers_slot_is_kept_until_it_exits_and_reclaimed_once():
    def slots_of_new_jobs(*names):
        for name in names:
            world.submit(Order(name))
        world.run_for(2)
        return [assign.slots for _, _, assign in messages(world, Assign, "encoder") if assign.job in names]

    world = start(ENCODER, replace(DECODER, replicas=2), jobs=1)
    world.exit_s = 10
    world.freeze("decoder-0", 9)
    world.run_for(6)
    assert [kill.worker for _, kill in said(world, commands.Kill)] == ["decoder-0"] and "job0" in world.ends
    assert slots_of_new_jobs("while paused") == [(2,)]
    assert slots_of_new_jobs("while it goes on") == [(2,)]
    assert messages(world, Progress, "decoder-0")
    world.run_for(6)
    assert slots_of_new_jobs("a", "b") == [(1,), (2,)]
    assert world.scheduler.handle(events.WorkerExited("decoder-0", "again"), world.now) == []
    assert all_complete(world)


# Setbacks


@pytest.mark.parametrize("connector", ["shm", "cuda_ipc"])
def test_a_dead_decoder_costs_no_denoising(connector):
    world = start(ENCODER, replace(DENOISER, connector=connector), replace(DECODER, step_s=1.0), jobs=1)
    world.run_for(1.5)
    world.crash("decoder-0")
    assert all_complete(world)
    assert (world.steps["job0", "denoiser"], world.ends["job0"].usage.attempts) == (4, 2)


@pytest.mark.parametrize(
    ("connector", "checkpoints", "steps"), [("shm", 0, 4), ("cuda_ipc", 0.01, 4), ("cuda_ipc", 0, 8)]
)
def test_latents_outlive_both_ends_in_shm_or_in_a_checkpoint(connector, checkpoints, steps):
    denoiser = replace(DENOISER, connector=connector, checkpoints=checkpoints)
    world = start(ENCODER, denoiser, replace(DECODER, step_s=1.0), jobs=1)
    world.run_for(1.5)
    world.crash("denoiser-0")
    world.crash("decoder-0")
    assert all_complete(world)
    assert world.steps["job0", "denoiser"] == steps


@pytest.mark.parametrize("kind", ["crash", "hang"])
@pytest.mark.parametrize("max_crashes", [1, 3])
def test_a_poison_job_fails_after_bounded_tries_and_its_neighbours_do_not(kind, max_crashes):
    world = start(ENCODER, replace(DENOISER, credits=3), DECODER, max_crashes=max_crashes)
    for name in ("before", "poison", "after", "later"):
        world.submit(Order(name, flaw=Flaw(kind, "denoiser", 2) if name == "poison" else None))
    assert {job: code for job, code in outcomes(world).items() if code != "completed"} == {"poison": "worker_crashed"}
    assert world.ends["poison"].failure.stage == "denoiser"
    assert world.counts[f"poison {kind}"] == 1 + max_crashes  # The first time it was not alone, so not blamed.


def test_a_suspect_that_starts_again_from_an_earlier_pool_still_runs_alone():
    world = start(replace(ENCODER, connector="cuda_ipc"), replace(DENOISER, credits=3), DECODER, jobs=2)
    world.run_for(0.3)
    world.crash("encoder-0")
    world.crash("denoiser-0")
    assert all_complete(world)
    assert len(messages(world, Assign, "encoder")) == 4
    order = [type(message) for _, _, message in messages(world, Assign | Finished, "denoiser-1")]
    assert order == [Assign, Finished] * 2


def test_the_time_on_a_worker_that_died_counts_as_time_in_its_pool():
    world = start(DENOISER, jobs=1)
    world.run_for(0.6)
    world.crash("denoiser-0")
    assert all_complete(world)
    [(_, _, finished)] = messages(world, Finished)
    assert world.ends["job0"].usage.stage_durations["denoiser"] == pytest.approx(0.6 + finished.seconds, abs=0.05)


@pytest.mark.parametrize(("kind", "outcome"), [("needs_low_memory", "completed"), ("out_of_memory", "out_of_memory")])
def test_out_of_memory_is_retried_as_it_was_and_then_in_low_memory(kind, outcome):
    world = start(ENCODER, DENOISER, DECODER)
    world.submit(Order("big", flaw=Flaw(kind, "decoder")))
    world.submit(Order("next"))
    assert outcomes(world) == {"big": outcome, "next": "completed"}
    tries = [(assign.job, assign.low_memory) for _, _, assign in messages(world, Assign, "decoder")]
    assert tries == [("big", False), ("big", False), ("big", True), ("next", False)]
    assert world.steps["big", "denoiser"] == 4


def test_a_checkpoint_reported_after_its_writers_exit_is_dropped():
    world = start(DENOISER)
    late = events.Report("a worker that is forgotten", Checkpointed("ended", "denoiser"))
    assert world.scheduler.handle(late, 0) == [commands.DropCheckpoint("ended", "denoiser")]


def test_suspend_saves_the_work_and_the_next_start_carries_on():
    world = start(ENCODER, replace(DENOISER, checkpoints=1e-9), DECODER, jobs=2)
    world.run_for(0.6)
    world.shut_down()
    world.run_for(0.5)
    assert not world.scheduler.is_working and list(world.checkpoints) == [("job0", "denoiser")]
    assert all_complete(world)
    assert world.steps["job0", "denoiser"] == 4


def test_stuck_is_reported_only_when_no_event_can_help():
    scheduler = Scheduler([PoolSpec("denoiser", credits=1, max_waiting_outputs=0)], replace(POLICY, max_preempted=0))
    assert scheduler.handle(submit_event(Order("job")), 0) == []  # A worker may yet come.
    assert [type(command) for command in scheduler.handle(events.WorkerReady("w", "denoiser", False), 0)] == [
        commands.Stuck
    ]


def test_final_latents_that_were_saved_during_a_failed_fetch_are_used():
    scheduler = Scheduler([PoolSpec(name, 2, 4) for name in ("denoiser", "decoder")], POLICY)

    def assigned(event):
        sent = [command.message for command in scheduler.handle(event, 0) if isinstance(command, commands.Send)]
        return next((message for message in sent if isinstance(message, Assign)), None)

    for pool in ("denoiser", "decoder"):
        assigned(events.WorkerReady(f"{pool}-0", pool, streams=False))
    denoising = assigned(submit_event(Order("job")))
    ref = PayloadRef(producer="denoiser-0", connector="tcp", slot=1, handle=b"", manifest=MANIFEST)
    decoding = assigned(events.Report("denoiser-0", Finished(attempt=denoising.attempt, output=ref)))
    assigned(events.Report("denoiser-0", Checkpointed("job", "decoder")))
    assigned(events.WorkerExited("denoiser-0", "left"))
    again = assigned(events.Report("decoder-0", Failed(decoding.attempt, "input_lost", "it hung up")))
    assert (decoding.resume, again.resume, again.next) == (False, True, None)
