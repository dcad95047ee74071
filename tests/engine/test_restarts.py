"""What the state folder carries from one run to the next."""

import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.server import Server, in_mount_namespace, is_gone, wait_for
from tests.support.steering import Steering, steered


@pytest.fixture
def own(tmp_path):
    """A server that the test may stop. Its checkpoints come by the default rule unless the test says otherwise."""
    server = Server(tmp_path, "synthetic", *steered("synthetic"))
    server.steering = Steering(tmp_path)
    yield server
    server.kill_all()


def submit_and_hold(server, step, seed=1):
    server.steering.hold("denoiser", seed, step)
    job = server.submit(seed=seed, num_inference_steps=20)
    server.steering.wait_until_at("denoiser", job, step)
    return job


def test_sigterm_finishes_what_it_can_saves_the_rest_and_the_next_start_carries_on(own):
    own.settings += ["timeouts.shutdown_grace_s=2", "scheduling.order=fifo"]
    expected = own.start().wait_healthy().generate(seed=2, num_inference_steps=20)
    quick = submit_and_hold(own, step=3)
    own.steering.hold("denoiser", seed=2, step=12)
    slow, queued = (own.submit(seed=2, num_inference_steps=20) for _ in range(2))
    workers = own.descendants()
    with ThreadPoolExecutor(1) as client:
        blocking = client.submit(own.sync, seed=3)
        wait_for(lambda: own.health()["in_flight"] == 4)
        own.process.terminate()
        wait_for(lambda: own.get("/ready").status_code == 503)
        assert own.sync().json()["error"]["code"] == "shutting_down"
        own.steering.plant("none", "denoiser", seed=1, step=3)
        finished = own.content(quick)
        assert (blocking.result().status_code, blocking.result().json()["error"]["code"]) == (503, "shutting_down")
    own.steering.clear()
    assert own.process.wait(30) == 0 and all(map(is_gone, workers))

    own.start().wait_healthy()
    assert [own.content(job) for job in (quick, slow, queued)] == [finished, expected, expected]
    assert own.steering.steps("denoiser", slow) == list(range(20))
    own.assert_at_rest()


def test_a_second_signal_exits_at_once(own):
    own.settings += ["timeouts.shutdown_grace_s=1000"]
    job = submit_and_hold(own.start().wait_healthy(), step=3)
    own.process.send_signal(signal.SIGINT)
    wait_for(lambda: own.health()["status"] == "stopping")
    own.process.send_signal(signal.SIGINT)
    assert own.process.wait(10) == 128 + signal.SIGINT
    own.steering.clear()
    assert own.start().wait_healthy().content(job) == own.generate(num_inference_steps=20)


def test_a_folder_in_format_1_opens_whole(own):
    """Never remake `state_v1`: it stands for what users have. Its unfinished job was saved after step 13 of 20."""
    shutil.copytree(Path(__file__).with_name("state_v1"), own.state)
    # A checkpoint belongs to the stages' names as they were then.
    own.settings += ["retention.max_age_s=1e9", *(one.replace("synthetic_", "") for one in steered("synthetic"))]
    finished, failed, unfinished = own.start().wait_healthy().get("/v1/videos?order=asc").json()["data"]
    assert own.get(f"/v1/videos/{finished['id']}/content?variant=1").content == own.generate(seed=6)
    again = {"prompt": "a red circle moving left", "seed": 5, "n": 2, "output_format": "npy"}
    assert own.post("/v1/videos", json=again, headers={"Idempotency-Key": "kept"}).json() == finished
    assert failed["error"]["code"] == "stage_error"
    assert own.content(unfinished["id"]) == own.generate(num_inference_steps=20)
    assert own.steering.steps("denoiser", unfinished["id"]) == list(range(13, 20))


def test_another_model_fails_unfinished_jobs_and_keeps_finished_ones(own):
    finished = own.start().wait_healthy().submit(seed=2)
    content = own.content(finished)
    unfinished = submit_and_hold(own, step=3)
    own.settings += ["revision=v2"]
    own.restart()
    assert own.finish(unfinished)["error"]["code"] == "model_changed"
    assert own.content(finished) == content
    own.assert_at_rest()


@pytest.mark.parametrize("damage", ["flipped bit", pytest.param("other settings", marks=pytest.mark.slow)])
def test_a_checkpoint_that_is_no_use_is_dropped_and_the_job_recomputed(own, damage):
    own.settings += ["recovery.checkpoint_interval_s=0"]
    own.steering.hold("decoder", seed=2)
    denoised = own.start().wait_healthy().submit(seed=2, num_inference_steps=20)
    denoising = submit_and_hold(own, step=10)
    own.kill_all()
    own.steering.clear()
    if damage == "flipped bit":
        for path in own.state.glob("checkpoints/*"):
            data = path.read_bytes()
            path.write_bytes(data[:-1024] + bytes([data[-1024] ^ 1]) + data[-1023:])
    else:
        own.settings += ["numerics=reference"]
    own.start().wait_healthy()
    assert [own.content(job) for job in (denoising, denoised)] == [
        own.generate(seed=s, num_inference_steps=20) for s in (1, 2)
    ]
    assert (
        own.steering.steps("denoiser", denoising)[11:]
        == own.steering.steps("denoiser", denoised)[20:]
        == list(range(20))
    )
    assert "dropped a checkpoint" in own.log
    own.assert_at_rest()


def test_by_default_a_checkpoint_comes_after_two_seconds_of_work(own):
    own.steering.plant("spin 2.1 once", "denoiser", seed=1, step=4)
    job = submit_and_hold(own.start().wait_healthy(), step=10)
    wait_for(lambda: any(own.state.glob("checkpoints/*")))
    own.kill_worker("denoiser")
    own.steering.clear()
    own.finish(job)
    assert own.steering.steps("denoiser", job) == [*range(11), *range(5, 20)]


def test_an_idempotency_key_makes_one_job_also_across_a_restart(own):
    def post(path="/v1/videos", prompt="a"):
        return own.post(path, json={"prompt": prompt}, headers={"Idempotency-Key": "key-é"})

    own.start().wait_healthy()
    with ThreadPoolExecutor(8) as clients:
        (job,) = {reply.json()["id"] for reply in clients.map(lambda _: post(), range(8))}
    own.restart()
    assert post().json()["id"] == job
    assert post("/v1/videos/sync").content == own.content(job)
    too_large = own.post("/v1/videos", json={"prompt": "a", "seed": 2**64}, headers={"Idempotency-Key": "other"})
    assert too_large.json()["error"]["param"] == "seed"
    assert post(prompt="b").json()["error"]["code"] == "idempotency_key_reused"
    assert len(own.get("/v1/videos").json()["data"]) == 1


def test_retention_by_size_and_age_keeps_list_status_and_content_agreed(own):
    def kept(jobs):
        listed = [video["id"] for video in own.get("/v1/videos?order=asc").json()["data"]]
        found = [[job for job in jobs if own.get(f"/v1/videos/{job}{tail}").ok] for tail in ("", "/content")]
        return [listed, *found, sorted(path.stem for path in own.state.glob("results/*"))]

    own.settings += ["retention.max_bytes=55000"]
    own.start().wait_healthy()
    jobs = [own.finish(own.submit())["id"] for _ in range(5)]
    assert wait_for(lambda: kept(jobs) == [jobs[2:]] * 4)
    own.settings += ["retention.max_age_s=1"]
    jobs.append(own.restart().submit())
    assert wait_for(lambda: kept(jobs) == [[]] * 4)


def test_a_full_disk_refuses_new_jobs_and_loses_none(own):
    own.state.mkdir()
    own.command = in_mount_namespace(own.state, "8m")
    own.settings += ["recovery.checkpoint_interval_s=0"]
    expected = own.start().wait_healthy().generate(num_inference_steps=20)
    earlier = own.finish(own.submit(seed=2))["id"]
    job = submit_and_hold(own, step=3)
    own.state = Path(f"/proc/{own.process.pid}/root") / own.state.relative_to("/")
    with pytest.raises(OSError, match="No space"), (own.state / "filler").open("wb", 0) as filler:
        while True:
            filler.write(os.urandom(4096))
    own.steering.clear()

    for refused in (own.post("/v1/videos", json={"prompt": "a"}), own.sync(seed=2)):
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "storage_unavailable")
    assert own.job(job)["status"] == "in_progress" and own.content(earlier)
    (own.state / "filler").unlink()
    assert own.content(job) == expected
    assert len(own.steering.steps("denoiser", job)) == 20
    own.assert_at_rest()


@pytest.mark.slow
def test_results_that_do_not_fit_hold_up_no_smaller_one(synthetic):
    decoder = synthetic.worker("decoder")
    decoder.rlimit(resource.RLIMIT_FSIZE, (10**6, resource.RLIM_INFINITY))
    large = [synthetic.submit(size="512x512") for _ in range(2)]
    assert "cannot write" in wait_for(lambda: synthetic.health().get("detail"))
    assert synthetic.content(synthetic.submit())
    decoder.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert all(synthetic.content(job) for job in large)


def test_a_result_that_someone_removes_fails_its_job_rather_than_hanging_it(synthetic):
    synthetic.steering.hold("decoder", seed=2)
    job = synthetic.submit(seed=1, n=2)
    synthetic.steering.wait_until_at("decoder", f"{job}_1")
    wait_for(lambda: synthetic.workers("decoder")[0]["jobs"] == [f"{job}_1"])
    next(synthetic.state.glob("unfinished/*/*.output")).unlink()
    synthetic.steering.clear()
    assert synthetic.finish(job)["error"]["code"] == "result_lost"


def test_a_store_that_cannot_be_written_refuses_new_jobs_and_loses_none(own):
    """A file size limit of zero makes every write of the front process fail, also for root."""
    expected = own.start().wait_healthy().generate(num_inference_steps=20)
    job = submit_and_hold(own, step=3)
    own.process.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    refused = own.post("/v1/videos", json={"prompt": "a"})
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "storage_unavailable")
    own.steering.clear()
    wait_for(lambda: any(own.state.glob("results/*")))
    assert own.job(job)["status"] == "in_progress"
    own.process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert own.content(job) == expected
    assert [video["id"] for video in own.get("/v1/videos").json()["data"]] == [job]
