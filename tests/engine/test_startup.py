"""Starting, failing to start, and what a killed front process leaves behind."""

import contextlib
import json
import shutil
import socket
from pathlib import Path

import psutil
import pytest
import requests

from stagepipe.config.presets import DEMO_MODEL
from tests.support.server import Server, arenas_of, in_mount_namespace, is_gone, wait_for
from tests.support.steering import Steering, steered


def worker_states(server):
    with contextlib.suppress(requests.ConnectionError):
        return [worker["state"] for stage in server.status()["stages"] for worker in stage["workers"]]
    return []


def test_nothing_is_ready_until_a_warm_up_has_crossed_every_stage(tmp_path):
    steering = Steering(tmp_path)
    steering.hold("decoder", "load")
    server = Server(tmp_path, "synthetic", *steered("synthetic"), flags=["--log-format", "json"], cold=True).start()
    try:
        wait_for(lambda: worker_states(server) == ["ready", "ready", "starting"])
        assert server.get("/liveness").status_code == 200
        for reply in (
            server.get("/health"),
            server.get("/ready"),
            server.sync(),
            server.post("/v1/videos", json={"prompt": "a"}),
        ):
            assert reply.status_code == 503 and 0 < int(reply.headers["Retry-After"]) <= 120
        steering.clear()
        assert server.wait_healthy().get("/ready").status_code == 200
        assert [worker["steps_run"] for worker in server.workers("denoiser")] == [0]

        steering.plant("raise", "denoiser", seed=1)
        job = server.finish(server.submit())["id"]
        lines = [json.loads(line) for line in server.log.splitlines()]
        assert any(line.get("job") == "warm-up" and line.get("stage") == "decoder" for line in lines)
        failure = next(line for line in lines if "traceback" in line)
        assert (failure["job"], failure["stage"], failure["level"]) == (job, "denoiser", "warning")
    finally:
        server.kill_all()


@pytest.mark.parametrize(("damage", "cause"), [("truncate", "truncated or corrupt"), ("delete", "weights are missing")])
def test_damaged_weights_end_the_launch(tmp_path, damage, cause):
    model = shutil.copytree(DEMO_MODEL, tmp_path / "model")
    weights = model / "transformer/diffusion_pytorch_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000]) if damage == "truncate" else weights.unlink()
    Server(tmp_path, "demo", flags=["--model", model]).assert_fails_to_start("denoiser", cause, str(weights.parent))


@pytest.mark.parametrize(
    ("settings", "causes"),
    [
        (["stages.decoder.options.step_sm=1"], ["stages.decoder.options.step_sm", "did you mean 'step_ms'"]),
        (["stages.denoiser.input.max_bytes=100"], ["needs 1024 bytes", "only 100 are available"]),
        (["stages.decoder.options.load_ms=1e9", "timeouts.load_s=3"], ["was not done", "timeouts.load_s"]),
        (
            ["stages.encoder.uses=[synthetic.encoder, 'tests.support.stages:Marker']"],
            ["edge encoder -> denoiser", "mark: unknown key"],
        ),
    ],
)
def test_a_pipeline_that_cannot_work_ends_the_launch(tmp_path, settings, causes):
    Server(tmp_path, "synthetic", *settings).assert_fails_to_start(*causes)


def test_a_taken_port_ends_the_launch(tmp_path):
    server = Server(tmp_path)
    with socket.create_server(("127.0.0.1", server.port)):
        server.assert_fails_to_start(f"port {server.port}", "already in use")


def test_a_state_folder_has_one_server(synthetic, tmp_path):
    second = Server(tmp_path)
    second.state = synthetic.state
    second.assert_fails_to_start("another server is using the state folder")
    assert synthetic.sync().status_code == 200


@pytest.mark.parametrize("moment", ["idle", "mid-step", "mid-load"])
def test_a_killed_front_process_leaves_nothing(tmp_path, moment):
    steering = Steering(tmp_path)
    steering.hold("denoiser", "load" if moment == "mid-load" else 1)
    in_dev_shm = set(Path("/dev/shm").iterdir())
    server = Server(tmp_path, "synthetic", *steered("synthetic"), cold=True).start()
    try:
        if moment == "mid-load":
            wait_for(lambda: worker_states(server) == ["ready", "starting", "ready"])
        elif moment == "mid-step":
            steering.wait_until_at("denoiser", server.wait_healthy().submit())
        else:
            server.wait_healthy().worker("decoder").suspend()
        descendants = server.descendants()
        run_folder = Path((server.state / "lock").read_text().strip())
        assert len(server.worker_processes()) == 3 and arenas_of(server.process) and run_folder.is_dir()
        server.process.kill()
        wait_for(lambda: all(map(is_gone, descendants)), 5)
    finally:
        server.kill_all()
    assert not run_folder.exists()
    assert set(Path("/dev/shm").iterdir()) <= in_dev_shm


def test_a_small_dev_shm_does_not_matter(tmp_path):
    big = "stages.denoiser.options.output_bytes=100000000"
    with Server(tmp_path, "synthetic", big, command=in_mount_namespace("/dev/shm", "64m")) as server:
        assert server.frames().shape == (5, 32, 32, 3)


def test_every_key_reaches_its_worker(tmp_path):
    decoder = {"uses": "tests.support.stages:Report", "threads": 3, "dtype": "bfloat16", "replicas": 2}
    decoder |= {"input.credits": 3, "input.connector": "shm"}
    decoder |= {"options.word": "no", "options.number": "1e-3", "options.flag": "yes"}
    settings = [f"stages.decoder.{key}={value}" for key, value in decoder.items()]
    settings += ["numerics=reference", "served_name=mine", "defaults.num_frames=3", "limits.max_steps=9"]
    with Server(tmp_path, "synthetic", *settings) as server:
        video = server.finish(server.submit())
        seen = {"threads": 3, "device": "cpu", "dtype": "bfloat16", "numerics": "reference"}
        assert json.loads(video["warnings"][0]) == seen | {"options": ["no", 0.001, True]}
        assert (video["model"], video["num_frames"]) == ("mine", 3)
        assert server.sync(num_inference_steps=10).status_code == 400
        assert len(server.workers("decoder")) == 2
        assert [(edge["credits"], edge["connector"]) for edge in server.status()["edges"]] == [(2, "shm"), (6, "shm")]


def test_the_front_process_is_small_and_has_no_torch(demo):
    demo.generate(size="128x128")
    assert "torch" not in Path(f"/proc/{demo.process.pid}/maps").read_text()
    assert "torch" in Path(f"/proc/{demo.worker('denoiser').pid}/maps").read_text()
    assert demo.process.memory_info().rss < 150e6


def test_control_addresses_are_private_unix_sockets(synthetic):
    processes = [synthetic.process, *synthetic.descendants()]
    listening = [c.laddr.port for p in processes for c in p.net_connections("inet") if c.status == psutil.CONN_LISTEN]
    assert listening == [synthetic.port]
    assert Path((synthetic.state / "lock").read_text().strip()).stat().st_mode & 0o077 == 0
