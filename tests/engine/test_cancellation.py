"""Every way to stop a job, in every state."""

import http.client
import json

import pytest

from tests.support.server import Server, wait_for
from tests.support.steering import POOLS


def cancel(server, job):
    video = server.post(f"/v1/videos/{job}/cancel").json()
    assert (video["status"], video["error"]["code"]) == ("failed", "cancelled")
    assert server.job(job) == video


def delete(server, job):
    assert server.delete(f"/v1/videos/{job}").json() == {"id": job, "object": "video.deleted", "deleted": True}
    assert server.get(f"/v1/videos/{job}").status_code == 404


def assert_nothing_more_was_done(server, job, steps):
    server.steering.clear()
    server.assert_at_rest()
    assert {pool: server.steering.steps(pool, job) for pool in POOLS} == steps
    assert not any(server.state.glob(f"*/{job}*"))


@pytest.mark.parametrize("stop", [cancel, delete])
def test_at_step_2_of_100(synthetic, stop):
    synthetic.steering.hold("denoiser", seed=1, step=2)
    job = synthetic.submit(num_inference_steps=100)
    synthetic.steering.wait_until_at("denoiser", job, 2)
    stop(synthetic, job)
    assert_nothing_more_was_done(synthetic, job, {"encoder": [0], "denoiser": [0, 1, 2], "decoder": []})


@pytest.mark.parametrize("stop", [cancel, delete])
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("place", ["running", "prefetched", "waiting"])
def test_at_each_hand_off(synthetic, stop, pool, place):
    expected = synthetic.generate(seed=2)
    synthetic.steering.hold(pool, seed=1)
    jobs = dict(
        zip(["running", "prefetched", "waiting"], [synthetic.submit(seed=seed) for seed in (1, 2, 2)], strict=True)
    )
    synthetic.steering.wait_until_at(pool, jobs["running"])
    wait_for(lambda: synthetic.status()["stages"][POOLS.index(pool)]["queued"] == 1)
    job = jobs.pop(place)
    steps = {name: synthetic.steering.steps(name, job) for name in POOLS}
    stop(synthetic, job)
    assert_nothing_more_was_done(synthetic, job, steps)
    assert synthetic.content([*jobs.values()][-1]) == expected


def test_cancelling_a_finished_job_changes_nothing_and_deleting_it_removes_its_file(synthetic):
    job = synthetic.submit()
    video = synthetic.finish(job)
    assert synthetic.post(f"/v1/videos/{job}/cancel").json() == video
    assert any(synthetic.state.glob(f"results/{job}*"))
    delete(synthetic, job)
    assert not any(synthetic.state.glob(f"results/{job}*"))


def test_a_client_that_leaves_cancels_its_blocking_job(synthetic):
    synthetic.steering.hold("denoiser", seed=1, step=2)
    connection = http.client.HTTPConnection("127.0.0.1", synthetic.port)
    connection.request("POST", "/v1/videos/sync", json.dumps({"prompt": "a", "seed": 1, "num_inference_steps": 100}))
    job = wait_for(lambda: synthetic.workers("denoiser")[0]["jobs"])[0]
    synthetic.steering.wait_until_at("denoiser", job, 2)
    connection.close()
    wait_for(lambda: synthetic.health()["in_flight"] == 0)
    assert_nothing_more_was_done(synthetic, job, {"encoder": [0], "denoiser": [0, 1, 2], "decoder": []})


def test_a_deadline_stops_the_work(synthetic):
    synthetic.steering.hold("denoiser", seed=1, step=2)
    job = synthetic.submit(num_inference_steps=100, deadline_s=1.5)
    assert synthetic.finish(job)["error"]["code"] == "deadline_exceeded"
    reply = synthetic.sync(seed=2, deadline_s=0.5)
    assert reply.status_code == 504 and "'denoiser'" in reply.json()["error"]["message"]
    assert_nothing_more_was_done(synthetic, job, {"encoder": [0], "denoiser": [0, 1, 2], "decoder": []})


def test_time_in_a_queue_does_not_count_against_the_run_limit(tmp_path):
    with Server(tmp_path, "synthetic", "stages.denoiser.options.step_ms=250", "limits.max_run_s=3") as server:
        videos = [server.finish(job) for job in [server.submit() for _ in range(7)]]
        assert {video["status"] for video in videos} == {"completed"}
        assert videos[-1]["metrics"]["queue_wait_s"] > 3
        assert server.finish(server.submit(num_inference_steps=100))["error"]["code"] == "run_timeout"
        server.assert_at_rest()
        assert server.workers("denoiser")[0]["steps_run"] < 7 * 4 + 100
