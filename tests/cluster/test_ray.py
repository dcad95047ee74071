"""The demo on a real Ray cluster of two nodes. Each is a host of its own, so Ray's open ports lead nowhere."""

import contextlib
import importlib.util
import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import stagepipe
from tests.support.hosts import Network
from tests.support.pretend_gpu import pretend_environment
from tests.support.server import ROOT, STAGEPIPE, Server, is_gone, wait_for
from tests.support.steering import POOLS, Steering, steered

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray, from the extra 'ray'"),
]

PROMPT = "a red circle moving left"
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
SMALL_NODE = ["--block", "--num-cpus=0", "--object-store-memory=80000000", "--disable-usage-stats"]


@contextlib.contextmanager
def node(host, env, *flags):
    """Yields a function that ends all its processes at once."""

    def lose():
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()

    command = [*host.prefix, *RAY, "start", f"--node-ip-address={host.address}", *SMALL_NODE, *flags]
    log = Path(env["STAGEPIPE_TEST_FOLDER"], f"ray-{host.name}.log")
    with log.open("wb") as file:
        process = psutil.Popen(command, env=os.environ | env, stdout=file, stderr=file, cwd=ROOT)
    try:
        wait_for(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None, 300)
        assert process.poll() is None, log.read_text()
        yield lose
    finally:
        lose()


def hosts_of(server, stage):
    return sorted(worker["host"] for worker in server.workers(stage) if worker["state"] == "ready")


def test_the_demo_runs_on_two_nodes_scales_and_survives_the_loss_of_one(tmp_path):
    with stagepipe.Pipeline("demo") as pipe:
        expected = pipe.generate(PROMPT, seed=1, output_format="npy").data
    with Network() as network:
        private, steering = Path(tempfile.mkdtemp()), Steering(tmp_path)
        network.callback(shutil.rmtree, private)
        env = {"TMPDIR": str(private), "STAGEPIPE_TEST_FOLDER": str(tmp_path), "PYTHONUNBUFFERED": "1"}
        env |= {"RAY_worker_niceness": "0", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        head, other, address = network.front, network.add("other", hidden=[private]), f"{network.front.address}:6379"
        resources = '--resources={"light": 2, "heavy": 1}'
        network.enter_context(node(head, env, "--head", "--include-dashboard=false", resources))
        lose_other = network.enter_context(node(other, env, f"--address={address}", '--resources={"heavy": 1}'))
        settings = [
            *steered("wan"),
            *("launcher=ray", f"cluster.ray_address={address}", "recovery.checkpoint_interval_s=0"),
            *(f"stages.{stage}.resources={{light: 1}}" for stage in ("encoder", "decoder")),
            "stages.denoiser.resources={heavy: 1}",
        ]
        server = network.enter_context(Server(private, "demo", *settings, env=env, command=[*head.prefix, *STAGEPIPE]))
        assert server.generate(PROMPT) == expected

        server.post("/admin/stages/denoiser/scale", json={"replicas": 2})
        wait_for(lambda: hosts_of(server, "denoiser") == ["front", "other"], 300)
        wait_for(lambda: [edge["connector"] for edge in server.status()["edges"]] == ["tcp", "shm,tcp"])
        steering.hold("denoiser", seed=1, step=8)
        jobs = [server.submit(PROMPT) for _ in range(2)]
        for job in jobs:
            steering.wait_until_at("denoiser", job, 8)
        lose_other()
        steering.clear()
        assert [server.content(job) for job in jobs] == [expected] * 2
        assert sorted(server.job(job)["metrics"]["attempts"] for job in jobs) == [1, 2]
        assert all(steering.steps("denoiser", job).count(5) == 1 for job in jobs)

        server.post("/admin/stages/denoiser/scale", json={"replicas": 1})
        server.assert_at_rest()
        workers = [server.worker(stage) for stage in ("encoder", "denoiser", "decoder")]
        server.process.terminate()
        assert server.process.wait(120) == 0
        wait_for(lambda: all(map(is_gone, workers)))


def test_a_preset_moves_to_the_first_gpu_that_comes_and_two_cards_keep_the_denoiser_apart(tmp_path):
    """Ray takes a node's word for its GPUs, and the workers have pretend ones."""
    with Network() as network:
        private, steering = Path(tempfile.mkdtemp()), Steering(tmp_path)
        network.callback(shutil.rmtree, private)
        env = {"TMPDIR": str(private), "STAGEPIPE_TEST_FOLDER": str(tmp_path), "PYTHONUNBUFFERED": "1"}
        env |= {"RAY_worker_niceness": "0", "RAY_AUTH_TOKEN": secrets.token_hex(32)} | pretend_environment()
        head, address = network.front, f"{network.front.address}:6379"
        network.enter_context(node(head, env, "--head", "--include-dashboard=false", "--num-gpus=0"))
        settings = [*steered("synthetic"), "launcher=ray", f"cluster.ray_address={address}"]
        settings += [f"stages.{pool}.devices=auto" for pool in POOLS]
        server = Server(private, "synthetic", *settings, env=env, command=[*head.prefix, *STAGEPIPE])

        def add_a_card(name):
            host = network.add(name, hidden=[private])
            network.enter_context(node(host, env, f"--address={address}", "--num-gpus=1"))

        def devices():
            return [worker["device"] for pool in POOLS for worker in server.workers(pool) if worker["state"] == "ready"]

        with server:
            expected = server.generate()
            assert devices() == ["cpu"] * 3 and "run on CPUs until it gets one" in server.log
            steering.hold("denoiser", seed=1, step=2)
            steering.wait_until_at("denoiser", job := server.submit(), 2)
            add_a_card("one")
            wait_for(lambda: "now has a GPU" in server.log, 300)
            steering.clear()
            wait_for(lambda: devices() == ["cuda:0"] * 3, 300)
            assert server.content(job) == server.generate() == expected
            assert steering.steps("denoiser", job) == [0, 1, 2, 3]
            assert "ERROR" not in server.log, server.log
            server.process.terminate()
            assert server.process.wait(120) == 0

        add_a_card("two")
        with server:
            encoder, denoiser, decoder = (hosts_of(server, pool) for pool in POOLS)
            assert encoder == decoder != denoiser and devices() == ["cuda:0"] * 3
            assert server.generate() == expected
