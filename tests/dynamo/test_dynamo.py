"""Pipelines behind the real Dynamo runtime and its front end. Discovery is a folder, and all else is on loopback."""

import base64
import contextlib
import importlib.util
import io
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import av
import openai
import psutil
import pytest
import requests
from PIL import Image

from tests.gateway.test_several_models import write_config
from tests.support.server import ROOT, Server, free_port, wait_for
from tests.support.steering import Steering

FRONT_END = [sys.executable, "-m", "tests.dynamo.front_end"]
HOSTS = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST", "DYN_SYSTEM_HOST")
SETTINGS = dict.fromkeys(HOSTS, "127.0.0.1") | {
    "DYN_DISCOVERY_BACKEND": "file",
    "DYN_REQUEST_PLANE": "tcp",
    "DYN_EVENT_PLANE": "zmq",
    "DYN_SYSTEM_PORT": "-1",
}
CLIPS, STILLS = "acme/Clips-1.3B", "stills"


def test_without_the_extra_the_error_says_how_to_get_it():
    script = "import sys; sys.modules['dynamo'] = None; from stagepipe.cli import main; main(['dynamo', 'synthetic'])"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 1 and done.stderr.startswith("Error: this needs the 'dynamo' extra")


class Pipeline(Server):
    """`stagepipe dynamo`, with its gateway open so that a test can look inside."""

    def __init__(self, folder, env, **keys):
        folder.mkdir()
        script = "import sys; from stagepipe.cli import main; main(['dynamo', *sys.argv[2:]])"
        super().__init__(
            folder, write_config(folder, "config", **keys), env=env, command=[sys.executable, "-c", script]
        )
        self.steering = Steering(folder)

    @property
    def completed(self):
        return self.metric("jobs_total", outcome="completed")


class Cluster:
    def __init__(self, folder, stack):
        self.env = SETTINGS | {"DYN_FILE_KV": str(folder / "discovery")}
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        log = stack.enter_context((folder / "log").open("wb"))
        self.front = psutil.Popen([*FRONT_END, str(port)], env=os.environ | self.env, cwd=ROOT, stdout=log, stderr=log)
        stack.callback(self.front.wait)
        stack.callback(self.front.kill)
        self.clips = [Pipeline(folder / name, self.env, served_name=CLIPS) for name in "ab"]
        self.stills = Pipeline(folder / "c", self.env, served_name=STILLS, aliases=["dall-e-3"])
        self.pipelines = [*self.clips, self.stills]
        for pipeline in self.pipelines:
            stack.callback(pipeline.start().kill_all)
        for pipeline in self.pipelines:
            pipeline.wait_healthy()
        wait_for(lambda: self.video().ok and all(one.completed for one in self.clips), what="both to be routed to")
        wait_for(lambda: self.post("images/generations", model=STILLS).ok)

    def post(self, route, **fields):
        return requests.post(f"{self.url}/v1/{route}", json={"prompt": "a", **fields}, timeout=120)

    def video(self, model=CLIPS, seed=1, **fields):
        return self.post("videos", model=model, nvext={"seed": seed}, **fields)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not importlib.util.find_spec("dynamo"):
        pytest.skip("needs the 'dynamo' extra")
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("dynamo"), stack)


def file_in(reply):
    assert reply.ok, reply.text
    return base64.b64decode(reply.json()["data"][0]["b64_json"])


@pytest.mark.cluster
class TestBehindDynamo:
    def test_every_listener_is_on_loopback(self, cluster):
        processes = [cluster.front, *(pipeline.process for pipeline in cluster.pipelines)]
        listeners = [one for process in processes for one in process.net_connections() if not one.raddr]
        assert {one.laddr.ip for one in listeners} == {"127.0.0.1"}

    def test_an_image_and_a_video_come_from_two_pipelines(self, cluster):
        sdk = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="any", max_retries=0)
        assert {CLIPS, STILLS} <= {model.id for model in sdk.models.list()}
        before = cluster.stills.completed
        images = sdk.images.generate(model=STILLS, prompt="a", size="48x32", n=2, extra_body={"nvext": {"seed": 4}})
        pictures = [base64.b64decode(image.b64_json) for image in images.data]
        assert [Image.open(io.BytesIO(picture)).size for picture in pictures] == [(48, 32)] * 2
        own = cluster.stills.post("/v1/images/generations", json={"prompt": "a", "size": "48x32", "seed": 5})
        assert pictures[1] == file_in(own)

        sampling = {"seed": 3, "num_inference_steps": 7, "num_frames": 9}
        clip = file_in(cluster.post("videos", model=CLIPS, size="64x32", nvext=sampling))
        assert [frame.width for frame in av.open(io.BytesIO(clip)).decode(video=0)] == [64] * 9
        assert clip == cluster.clips[0].generate("a", size="64x32", output_format="mp4", **sampling)
        assert cluster.stills.completed == before + 2

    def test_an_alias_and_a_field_that_dynamo_does_not_know_get_through(self, cluster):
        clip = file_in(cluster.video("dall-e-3", width=16, height=48, output_format="npy"))
        assert clip == cluster.stills.generate("a", size="16x48")

    def test_a_bad_request_is_a_400_that_names_the_cause(self, cluster):
        for fields, cause in (
            ({"size": "9000x9000"}, "9000x9000 is too large"),
            ({"response_format": "url"}, "b64_json"),
        ):
            for route in ("videos", "images/generations"):
                reply = cluster.post(route, model=STILLS, **fields)
                assert reply.status_code == 400 and cause in reply.text, reply.text

    def test_the_card_is_in_discovery_and_behind_an_endpoint(self, cluster):
        files = [path for path in Path(cluster.env["DYN_FILE_KV"]).rglob("*") if path.is_file()]
        entries = [path.read_text() for path in files if "mdc" in str(path)]
        assert sum('"cost_model"' in entry and f'"name":"{STILLS}"' in entry for entry in entries) >= 2
        asked = subprocess.run(
            [*FRONT_END, "card", STILLS], env=os.environ | cluster.env, cwd=ROOT, capture_output=True, timeout=60
        )
        assert json.loads(asked.stdout) == cluster.stills.get("/admin/card").json()

    def test_a_client_that_leaves_cancels_its_job(self, cluster):
        stills = cluster.stills
        stills.steering.hold("denoiser", 8)
        body = json.dumps({"model": STILLS, "prompt": "a", "nvext": {"seed": 8}})
        with contextlib.closing(HTTPConnection(cluster.url.removeprefix("http://"))) as connection:
            connection.request("POST", "/v1/videos", body, {"Content-Type": "application/json"})
            wait_for(lambda: stills.health()["in_flight"])
        wait_for(lambda: stills.metric("jobs_total", outcome="cancelled") == 1, 30)
        stills.steering.clear()
        stills.assert_at_rest()

    def test_a_pipeline_in_a_crash_loop_is_routed_around_until_it_recovers(self, cluster):
        sick = cluster.clips[0]
        sick.steering.plant("raise", "denoiser", "load")
        sick.kill_worker("all")
        wait_for(lambda: "out of Dynamo's routing" in sick.log, 200)
        wait_for(lambda: all(cluster.video().ok for _ in range(4)), 5)
        sick.steering.clear()
        before = sick.wait_healthy().completed
        wait_for(lambda: cluster.video().ok and sick.completed > before)

    def test_it_goes_on_when_one_pipeline_drains(self, cluster):
        expected = file_in(cluster.video(seed=9))
        for pipeline in cluster.clips:
            pipeline.steering.hold("denoiser", 9)
        with ThreadPoolExecutor() as threads:
            held = threads.submit(cluster.video, seed=9)
            leaving = wait_for(lambda: next((one for one in cluster.clips if one.health()["in_flight"]), None))
            leaving.process.terminate()
            wait_for(lambda: leaving.health()["status"] == "stopping")
            assert [cluster.video().status_code for _ in range(6)] == [200] * 6
            leaving.steering.clear()
            assert file_in(held.result()) == expected
        assert leaving.process.wait(60) == 0, leaving.log
        assert [cluster.video().status_code for _ in range(4)] == [200] * 4
        assert cluster.post("images/generations", model=STILLS).ok
