"""Every client gets an answer when the server stops, and a repeated request finds its job when it is back."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import ROOT, Server, wait_for
from tests.support.steering import Steering, steered


@pytest.fixture
def own(tmp_path):
    server = Server(tmp_path, "synthetic", *steered("synthetic"))
    server.steering = Steering(tmp_path)
    yield server
    server.kill_all()


def test_after_a_hang_up_it_stays_for_the_last_download_and_no_longer(own):
    own.settings += ["timeouts.shutdown_grace_s=1000"]
    own.steering.hold("denoiser", seed=1)
    job = own.start().wait_healthy().submit()
    own.process.send_signal(signal.SIGHUP)
    wait_for(lambda: own.health()["status"] == "stopping")
    own.steering.clear()
    wait_for(lambda: "completed in" in own.log.partition("shutting down on SIGHUP")[2])
    assert own.content(job)
    assert own.process.wait(60) == 0


def test_those_who_wait_for_a_stored_job_are_told_and_a_repeat_finds_it_even_while_loading(own):
    own.config = str(own.folder / "tinted.yaml")
    text = (ROOT / "stage_configs/synthetic.yaml").read_text()
    (own.folder / "tinted.yaml").write_text(
        text + "\n  - {name: tint, uses: 'tests.support.stages:Tint', devices: cpu}\n"
    )
    own.settings += ["timeouts={shutdown_grace_s: 0.5, shutdown_checkpoint_s: 0.5}"]

    def post(path, red="7"):
        body = {"prompt": "a", "seed": 1, "extra_params": {"red": red, "tint": True}}
        return own.post(path, json=body, headers={"Idempotency-Key": "one"})

    own.steering.hold("denoiser", seed=1)
    own.start().wait_healthy()
    with ThreadPoolExecutor() as clients:
        waiting = clients.submit(post, "/v1/videos/sync")
        job = wait_for(lambda: own.get("/v1/videos").json()["first_id"])
        events = own.get(f"/v1/videos/{job}/events", stream=True)
        own.process.terminate()
        assert (waiting.result().status_code, waiting.result().json()["error"]["code"]) == (503, "shutting_down")
    *_, last, done = (line.removeprefix("data: ") for line in events.text.splitlines() if line.startswith("data"))
    assert (json.loads(last)["error"]["code"], done) == ("shutting_down", "[DONE]")
    assert own.process.wait(60) == 0

    own.steering.hold("denoiser", "describe")
    own.start()
    wait_for(lambda: own.health()["status"] == "starting")
    assert own.get("/v1/models").json()["data"][0]["arguments"] == {}
    assert post("/v1/videos").json()["id"] == job
    assert post("/v1/videos", red="8").json()["error"]["code"] == "idempotency_key_reused"
    own.steering.clear()
    assert post("/v1/videos/sync").content == own.content(job)


def test_a_keyed_remix_finds_its_job_after_the_source_is_deleted(synthetic):
    source = synthetic.finish(synthetic.submit())["id"]

    def remix(prompt="b", key=source):
        return synthetic.post(f"/v1/videos/{source}/remix", json={"prompt": prompt}, headers={"Idempotency-Key": key})

    job = remix().json()["id"]
    assert synthetic.delete(f"/v1/videos/{source}").ok
    assert remix().json()["id"] == job
    assert (remix("c").status_code, remix(key="another").status_code) == (400, 404)
