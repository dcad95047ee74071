"""The demo with the front process and each worker on a host of its own."""

import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import stagepipe
from tests.support.events import joined_chunks, read_events
from tests.support.hosts import Network
from tests.support.outside import ALL_OUTSIDE, WITH_KEY, Worker
from tests.support.server import STAGEPIPE, Server, wait_for
from tests.support.steering import Steering, steered

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

PROMPT = "a red circle moving left"
SETTINGS = [*steered("wan"), *ALL_OUTSIDE, "recovery.checkpoint_interval_s=0", "timeouts.heartbeat_s=5"]
TRAJECTORY = {"return_trajectory_latents": True, "return_trajectory_decoded": True, "num_inference_steps": 3}


@pytest.fixture(scope="module")
def on_one_host():
    with stagepipe.Pipeline("demo") as pipe:
        return SimpleNamespace(
            npy=pipe.generate(PROMPT, seed=1, output_format="npy").data,
            mp4=pipe.generate(PROMPT, seed=1).data,
            chunks=b"".join(event.output.data for event in pipe.stream(PROMPT, seed=1) if event.type == "chunk"),
            trajectory=pipe.generate(PROMPT, seed=1, **TRAJECTORY).trajectory,
        )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Network() as network:
        private, steering = Path(tempfile.mkdtemp()), Steering(tmp_path_factory.mktemp("steering"))
        network.callback(shutil.rmtree, private)
        env, address = WITH_KEY | {"TMPDIR": str(private)}, f"{network.front.address}:7000"
        server = Server(private, "demo", *SETTINGS, "cluster.listen=0.0.0.0:7000", env=env)
        server.command = [*network.front.prefix, *STAGEPIPE]
        network.callback(server.start().kill_all)
        workers = {}
        for name in ("encoder", "denoiser1", "denoiser2", "decoder"):
            host = network.add(name, hidden=[private])
            workers[name] = Worker(steering.folder, address, name.rstrip("12"), env=env, prefix=host.prefix)
            network.enter_context(workers[name]).host = host
        for worker in workers.values():
            worker.wait_joined(server)
        yield SimpleNamespace(server=server.wait_healthy(), network=network, workers=workers, steering=steering)


def files_of(worker, server):
    return [path for path in Path(f"/proc/{worker.host.pid}/root{server.folder}").rglob("*") if path.is_file()]


def test_separate_hosts_give_the_same_bytes_as_one(on_one_host, cluster):
    server = cluster.server
    assert [edge["connector"] for edge in server.status()["edges"]] == ["tcp", "tcp"]
    assert {worker["host"] for worker in server.workers("denoiser")} == {"denoiser1", "denoiser2"}
    assert server.generate(PROMPT) == on_one_host.npy
    assert server.content(server.submit(PROMPT, output_format="mp4")) == on_one_host.mp4
    assert server.metric("cache_hits_total", stage="encoder") == 1
    server.finish(job := server.submit(PROMPT, **TRAJECTORY))
    assert server.get(f"/v1/videos/{job}/content?variant=trajectory").content == on_one_host.trajectory
    stream = server.post("/v1/videos", json={"prompt": PROMPT, "seed": 1, "stream": True}, stream=True)
    assert joined_chunks(read_events(stream)) == on_one_host.chunks
    server.assert_at_rest()
    wait_for(lambda: not any(files_of(worker, server) for worker in cluster.workers.values()))


def test_a_job_resumes_elsewhere_when_its_host_is_cut_off_and_the_worker_rejoins(on_one_host, cluster):
    server, steering = cluster.server, cluster.steering
    steering.hold("denoiser", seed=1, step=8)
    steering.wait_until_at("denoiser", job := server.submit(PROMPT), 8)
    victim = next(w for w in cluster.workers.values() if w.stage == "denoiser" and job in w.entry(server)["jobs"])
    old_id = victim.entry(server)["id"]
    cluster.network.cut(victim.host)
    steering.clear()

    assert server.content(job) == on_one_host.npy
    assert server.job(job)["metrics"]["attempts"] == 2 and server.metric("resumes_total", stage="denoiser") == 1
    assert steering.steps("denoiser", job).count(5) == 1 and not victim.entry(server)

    cluster.network.heal(victim.host)
    assert victim.wait_joined(server)["id"] != old_id
    assert server.content(job) == on_one_host.npy and len(steering.steps("decoder", job)) == 5
    for other in [one for one in server.workers("denoiser") if one["pid"] != victim.process.pid]:
        server.post(f"/admin/workers/{other['id']}/drain", json={})
    assert server.generate(PROMPT) == on_one_host.npy and victim.entry(server)["steps_run"] == 20
    server.assert_at_rest()
