"""`stagepipe worker` on loopback, beside a server that starts only its encoder and decoder."""

import re
import secrets
import shutil

import numpy as np
import pytest

from tests.support.checkpoints import edit_json, tiny
from tests.support.clips import load_npy
from tests.support.editing import STAGES, encode_clip, png, ramp
from tests.support.outside import KEY, WITH_KEY, Worker, probe
from tests.support.server import Server, free_port, run_cli, wait_for
from tests.support.steering import Steering, steered
from tests.support.stock import save_picture

pytestmark = pytest.mark.timeout(900)
slow = pytest.mark.slow
STEPS = {"num_inference_steps": 10}


def listening(folder, config, *settings, flags=()):
    address = f"127.0.0.1:{free_port()}"
    server = Server(folder, config, *settings, f"cluster.listen={address}", env=WITH_KEY, flags=flags)
    server.address, server.steering = address, Steering(server.folder)
    server.outside = lambda stage, *flags, **options: Worker(server.folder, address, stage, *flags, **options)
    return server


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """Its one denoiser, `resident`, lasts through all the tests."""
    settings = [*steered("synthetic"), "stages.denoiser.replicas=0", "recovery.checkpoint_interval_s=0"]
    server = listening(tmp_path_factory.mktemp("outside"), "synthetic", *settings, "timeouts.heartbeat_s=5")
    server.probe_port = free_port()
    with server.outside("denoiser", "--probe", f"127.0.0.1:{server.probe_port}") as server.resident:
        wait_for(lambda: probe(server.probe_port, "liveness") == 200)
        assert probe(server.probe_port, "ready") == 503
        with server:
            server.undisturbed = server.generate(**STEPS)
            yield server


@slow
def test_a_worker_on_the_same_host_passes_the_trial_for_shared_memory(pipeline):
    assert [edge["connector"] for edge in pipeline.status()["edges"]] == ["shm", "shm"]
    assert probe(pipeline.probe_port, "ready") == 200
    assert "outside workers" in pipeline.post("/admin/stages/denoiser/scale", json={"replicas": 1}).text
    assert pipeline.health()["stages"][1] == {"name": "denoiser", "status": "ready", "ready": 1, "replicas": 1}


@slow
def test_sigterm_hands_the_job_over_with_no_step_repeated(pipeline):
    steering = pipeline.steering
    with pipeline.outside("denoiser") as leaver:
        leaver.wait_joined(pipeline)
        steering.hold("denoiser", seed=1, step=4)
        jobs = [pipeline.submit(**STEPS) for _ in range(2)]
        for job in jobs:
            steering.wait_until_at("denoiser", job, 4)
        leaver.process.terminate()
        wait_for(lambda: "draining" in [worker["state"] for worker in pipeline.workers("denoiser")])
        steering.clear()
        assert leaver.exit_status() == 0, leaver.log
    for job in jobs:
        assert pipeline.content(job) == pipeline.undisturbed
        assert steering.steps("denoiser", job) == list(range(10))
    pipeline.assert_at_rest()


@slow
def test_a_worker_that_was_given_up_has_its_late_work_dropped_and_rejoins(pipeline):
    worker, dropped = pipeline.resident, pipeline.status()["dropped_control_messages"]
    pipeline.steering.hold("denoiser", seed=1, step=9)
    pipeline.steering.wait_until_at("denoiser", job := pipeline.submit(**STEPS), 9)
    worker.process.suspend()
    pipeline.steering.clear()
    wait_for(lambda: not pipeline.workers("denoiser"))
    assert pipeline.health()["status"] == "degraded"
    worker.process.resume()
    assert pipeline.content(job) == pipeline.undisturbed
    assert pipeline.steering.steps("denoiser", job).count(9) == 2
    assert pipeline.steering.steps("decoder", job) == [0] and pipeline.status()["dropped_control_messages"] >= dropped
    pipeline.assert_at_rest()


@slow
def test_a_worker_with_no_key_or_another_gets_nothing(pipeline):
    for env in ({}, {"STAGEPIPE_CLUSTER_KEY": secrets.token_hex(32)}):
        with pipeline.outside("denoiser", env=env) as stranger:
            wait_for(lambda: "same key?" in stranger.log, 180)
            assert pipeline.generate(**STEPS) == pipeline.undisturbed
            assert [worker["pid"] for worker in pipeline.workers("denoiser")] == [pipeline.resident.process.pid]
            assert "joined" not in stranger.log


@slow
def test_a_restart_of_the_front_process_resumes_the_job_with_no_new_load(pipeline):
    steering, worker = pipeline.steering, pipeline.resident
    steering.hold("denoiser", seed=1, step=6)
    steering.wait_until_at("denoiser", job := pipeline.submit(**STEPS), 6)
    pipeline.kill_all()
    wait_for(lambda: probe(pipeline.probe_port, "ready") == 503)
    steering.clear()
    steering.plant("raise", "denoiser", "load")
    pipeline.start().wait_healthy()
    steering.clear()
    assert pipeline.content(job) == pipeline.undisturbed and steering.steps("denoiser", job).count(3) == 1
    assert worker.entry(pipeline) and probe(pipeline.probe_port, "liveness") == 200


@slow
def test_a_worker_that_was_loaded_with_other_settings_is_refused(pipeline):
    pipeline.kill_all()
    pipeline.settings.append("stages.denoiser.threads=2")
    pipeline.start()
    assert pipeline.resident.exit_status() == 1
    for log in (pipeline.resident.log, pipeline.log):
        assert "it was loaded with threads 1, but the pipeline has 2" in log
    assert pipeline.health()["status"] == "starting"


@slow
def test_an_outside_worker_gets_the_reference_image_and_one_with_other_weights_is_refused(tmp_path, tmp_path_factory):
    model = tiny(tmp_path_factory, "wan22_i2v")
    shutil.copytree(model, other := tmp_path / "other")
    edit_json(other / "transformer" / "config.json", eps=1e-3)
    (config := tmp_path / "one.yaml").write_text(
        "stages: [{name: all, uses: [wan.encoder, wan.denoiser, wan.decoder]}]"
    )
    server = listening(tmp_path, config, flags=["--model", str(model)])
    fields = {"prompt": "a fox", "seed": 1, "size": "32x32", "num_frames": 5, "num_inference_steps": 2}
    picture = {"input_reference": save_picture(tmp_path / "picture.png").read_bytes()}
    with server.outside("all") as twin, server.outside("all", "--model", other) as stranger, server:
        twin.wait_joined(server)
        first, second = (server.post("/v1/videos/sync", data=fields, files=picture) for _ in range(2))
        assert first.status_code == 200 and first.content == second.content
        assert twin.entry(server)["steps_run"] > 0
        assert stranger.exit_status() == 1 and "its model's weights are not the pipeline's" in stranger.log


@slow
def test_a_stored_extension_outlasts_a_restart_and_is_joined_by_an_outside_worker(tmp_path):
    (config := tmp_path / "one.yaml").write_text(
        f"model: editing\nstages: [{{name: all, uses: {STAGES}, replicas: 0}}]"
    )
    server = listening(tmp_path, config, "stages.all.options.step_ms=20")
    fields = {"prompt": "a", "seed": 1, "output_format": "npy", "num_inference_steps": 100}
    files = {"video": encode_clip(ramp(6)), "last_frame": png("white")}
    with server.outside("all"), server:
        job = server.post("/v1/videos/extensions", data=fields, files=files).json()["id"]
        frames = load_npy(server.restart().content(job))
    assert len(frames) == 6 + 8 and np.abs(frames[:6].astype(int) - ramp(6)).max() <= 2 and frames[-1].min() == 255


def test_listening_beyond_loopback_needs_a_key(tmp_path):
    Server(tmp_path, "synthetic", "cluster.listen=0.0.0.0:0").assert_fails_to_start("beyond loopback", "keygen")


def test_keygen_writes_a_private_key_once(tmp_path):
    assert run_cli("keygen", key := tmp_path / "key").returncode == 0
    assert re.fullmatch("[0-9a-f]{64}\n", text := key.read_text()) and key.stat().st_mode & 0o077 == 0
    assert "File exists" in run_cli("keygen", key).stderr and key.read_text() == text


@pytest.mark.parametrize(
    ("flags", "key", "cause"),
    [
        (["--connect", "127.0.0.1"], KEY, "--connect: expected HOST:PORT"),
        (["--connect", "127.0.0.1:1"], "short", "does not hold a cluster key"),
        (["--connect", "127.0.0.1:1", "--data-address", "0.0.0.0"], KEY, "other workers cannot reach 0.0.0.0"),
        (["--connect", "127.0.0.1:1", "--data-address", "0.0.0.0"], None, "needs the cluster's key"),
    ],
    ids=["no port", "bad key", "wildcard", "no key"],
)
def test_a_worker_names_a_bad_flag(flags, key, cause):
    done = run_cli("worker", "--stage", "denoiser", *flags, env={"STAGEPIPE_CLUSTER_KEY": key} if key else {})
    assert done.returncode == 2 and cause in done.stderr
