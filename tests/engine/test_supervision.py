"""Workers that die, freeze, hang or fail, and what happens to the jobs around them."""

import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
import zmq

from stagepipe.protocol.from_worker import Fatal
from tests.support.clips import load_npy
from tests.support.server import Server, is_gone, wait_for
from tests.support.steering import Steering, steered
from tests.support.stock import levels_apart


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_denoiser_is_replaced_and_the_job_resumes(synthetic, number):
    expected = [synthetic.generate(seed=seed, num_inference_steps=20) for seed in (1, 2, 3)]
    synthetic.steering.hold("denoiser", seed=1, step=10)
    with ThreadPoolExecutor(1) as client:
        blocking = client.submit(synthetic.generate, seed=1, num_inference_steps=20)
        job = wait_for(lambda: synthetic.workers("denoiser")[0]["jobs"])[0]
        synthetic.steering.wait_until_at("denoiser", job, 10)
        neighbour = synthetic.submit(seed=2, num_inference_steps=20)
        victim = synthetic.worker("denoiser")
        synthetic.steering.hold("denoiser", "load")  # Or the pool could be whole again between two looks.
        victim.send_signal(number)
        health = wait_for(lambda: (health := synthetic.health())["status"] == "degraded" and health)
        assert "denoiser" in health["detail"] and synthetic.get("/ready").status_code == 200
        during = synthetic.submit(seed=3, num_inference_steps=20)
        synthetic.steering.clear()
        assert [blocking.result(), synthetic.content(neighbour), synthetic.content(during)] == expected
    assert is_gone(victim)
    assert len(synthetic.steering.steps("denoiser", job)) <= 22
    assert len(synthetic.steering.steps("denoiser", neighbour)) == 20


def test_a_consumer_paused_past_its_time_out_cannot_read_a_reused_slot(synthetic):
    expected = [synthetic.generate(seed=seed) for seed in range(8)]
    paused = synthetic.worker("decoder")
    paused.suspend()
    jobs = [synthetic.submit(seed=seed) for seed in range(8)]
    assert [synthetic.content(job) for job in jobs] == expected
    assert is_gone(paused)


def test_a_long_busy_step_is_left_alone(synthetic):
    """The shared server's heartbeat limit is 2 s, which is five periods."""
    worker = synthetic.worker("denoiser")
    synthetic.steering.plant("spin 3", "denoiser", seed=1, step=1)
    video = synthetic.finish(synthetic.submit())
    assert (video["status"], video["metrics"]["attempts"]) == ("completed", 1)
    assert synthetic.worker("denoiser") == worker


def test_a_step_that_never_ends_gets_its_worker_replaced(tmp_path):
    steering = Steering(tmp_path)
    with Server(tmp_path, "synthetic", *steered("synthetic"), "timeouts.step_s=1") as server:
        steering.plant("spin 1.5", "denoiser", seed=2)
        larger = server.finish(server.submit(seed=2, size="128x128"))
        assert (larger["status"], larger["metrics"]["attempts"]) == ("completed", 1)
        steering.plant("spin 1000 once", "denoiser", seed=1, step=2)
        assert server.content(server.submit()) == server.generate()
        assert "timeouts.step_s" in server.log


def test_a_stages_exception_fails_that_job_alone(synthetic):
    worker = synthetic.worker("denoiser")
    synthetic.steering.plant("raise", "denoiser", seed=2, step=1)
    videos = [synthetic.finish(job) for job in [synthetic.submit(seed=seed) for seed in (1, 2, 3)]]
    assert [video["status"] for video in videos] == ["completed", "failed", "completed"]
    assert videos[1]["error"] == {
        "code": "stage_error",
        "message": "stage 'denoiser' failed: ValueError: planted failure",
    }
    reply = synthetic.sync(seed=2)
    assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
    assert synthetic.worker("denoiser") == worker


def test_an_output_that_is_reported_together_with_its_siblings_failure_is_deleted(synthetic):
    chat = {"messages": [{"role": "user", "content": "a"}], "seed": 1, "n": 2}
    synthetic.steering.hold("decoder", seed=1)
    with ThreadPoolExecutor(1) as client:
        reply = client.submit(synthetic.post, "/v1/chat/completions", json=chat)
        wait_for(lambda: len(synthetic.workers("decoder")[0]["jobs"]) == 2)
        # A later job's step shows that both parts' assignments have left the front process.
        synthetic.steering.wait_until_at("denoiser", neighbour := synthetic.submit(seed=9))
        synthetic.process.suspend()  # It then finds both reports in one read.
        try:
            synthetic.steering.plant("raise", "decoder", seed=1)
            wait_for(lambda: any(path.stat().st_size for path in synthetic.state.glob("unfinished/*/*.output")), 15)
        finally:
            synthetic.process.resume()
        assert reply.result().status_code == 500 and synthetic.content(neighbour)
    synthetic.assert_at_rest()


def test_a_job_that_kills_every_worker_fails_and_its_neighbours_do_not(synthetic):
    synthetic.steering.plant("exit", "denoiser", seed=2)
    jobs = [synthetic.submit(seed=seed) for seed in (1, 2, 3, 4)]
    videos = [synthetic.finish(job) for job in jobs]
    assert [video["status"] for video in videos] == ["completed", "failed", "completed", "completed"]
    assert videos[1]["error"]["code"] == "worker_crashed" and "'denoiser'" in videos[1]["error"]["message"]
    assert len(synthetic.steering.steps("denoiser", jobs[1])) in (3, 4)


def test_a_broken_cuda_context_replaces_the_worker(synthetic):
    expected, worker = synthetic.generate(), synthetic.worker("denoiser")
    synthetic.steering.plant("cuda once", "denoiser", seed=1, step=2)
    assert synthetic.generate() == expected
    assert is_gone(worker)


def test_out_of_memory_is_retried_and_then_fails_clearly(synthetic):
    expected, worker = synthetic.generate(), synthetic.worker("denoiser")
    synthetic.steering.plant("oom once", "denoiser", seed=1, step=2)
    assert synthetic.generate() == expected
    synthetic.steering.plant("oom", "denoiser", seed=1, step=2)
    error = synthetic.finish(synthetic.submit())["error"]
    assert error["code"] == "out_of_memory" and "'denoiser'" in error["message"] and "2.00 GiB" in error["message"]
    assert synthetic.worker("denoiser") == worker


def test_out_of_memory_in_the_vae_keeps_the_latents_and_decodes_in_tiles(demo):
    expected = demo.frames()
    (demo.folder / "fault.vae").write_text("4")
    job = demo.submit()
    tiled = load_npy(demo.content(job))
    assert len(demo.steering.steps("denoiser", job)) == 20
    assert "decoded in tiles" in demo.job(job)["warnings"][0]
    assert levels_apart(tiled, expected) > 0 and abs(tiled.astype(int) - expected).mean() < 2

    (demo.folder / "fault.vae").write_text("1")
    assert demo.finish(demo.submit())["error"]["code"] == "out_of_memory"
    demo.steering.clear()
    assert levels_apart(demo.frames(), expected) == 0


def test_a_crash_loop_shows_in_health_while_stored_jobs_wait(synthetic):
    expected = synthetic.generate()
    synthetic.steering.plant("raise", "decoder", "load")
    synthetic.kill_worker("decoder")
    job = synthetic.submit()
    blocked = synthetic.sync()
    assert (blocked.status_code, blocked.json()["error"]["code"]) == (503, "stage_unavailable")
    health = synthetic.get("/health")
    assert health.status_code == 503 and "planted failure" in health.json()["stages"][2]["last_error"]
    assert synthetic.get("/liveness").status_code == 200
    synthetic.steering.clear()
    assert synthetic.content(job) == expected


def test_junk_on_the_control_socket_is_dropped_and_counted(synthetic, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    junk = [[b""], [b"\xff" * 100], [pickle.dumps(Trap())], [b"a", b"b"], [msgspec.msgpack.encode(Fatal("not yours"))]]
    before = synthetic.status()["dropped_control_messages"]
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.identity = b"stranger"
        stranger.connect(f"ipc://{(synthetic.state / 'lock').read_text().strip()}/control")
        for frames in junk:
            stranger.send_multipart(frames)
        wait_for(lambda: synthetic.status()["dropped_control_messages"] == before + len(junk))
    assert not (tmp_path / "unpickled").exists()
    assert synthetic.sync().status_code == 200
