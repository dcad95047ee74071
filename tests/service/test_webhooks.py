"""Webhooks, as the OpenAI SDK checks them."""

import json

import openai
import pytest

from stagepipe import ConfigError, RequestError
from stagepipe.config.plan import load_plan
from stagepipe.config.secrets import webhook_secret
from stagepipe.gateway.callers import origin_of
from tests.service.conftest import SECRET
from tests.support.server import wait_for


def event_of(post):
    with openai.OpenAI(api_key="unused", base_url="http://127.0.0.1:1") as sdk:
        sdk.webhooks.verify_signature(post.body, post.headers, secret=SECRET)
    return json.loads(post.body)


def posts_about(receiver, job, count=1):
    wait_for(lambda: len(receiver.about(job)) >= count, 40)
    return receiver.about(job)


def test_each_end_is_announced_and_signed(service):
    receiver, bob = service.receiver, service.bob
    done = bob.submit(webhook_url=f"{receiver.url}/hook?token=a%2Fb", metadata={"order": "7"})
    (post,) = posts_about(receiver, done)
    event = event_of(post)
    assert (post.path, event["object"], event["type"]) == ("/hook?token=a%2Fb", "event", "video.completed")
    assert event["data"] == bob.job(done) and event["id"] == post.headers["webhook-id"]
    service.steering.plant("raise", "denoiser", 2)
    failed = event_of(posts_about(receiver, bob.submit(seed=2, callback_url=receiver.url))[0])
    assert (failed["type"], failed["data"]["error"]["code"]) == ("video.failed", "stage_error")
    remix = bob.post(f"/v1/videos/{done}/remix", json={"prompt": "b", "callback_url": receiver.url}).json()["id"]
    assert event_of(posts_about(receiver, remix)[0])["data"]["remixed_from_video_id"] == done
    image = bob.post("/v1/jobs", json={"prompt": "a", "output_format": "png", "webhook_url": receiver.url}).json()["id"]
    event = event_of(posts_about(receiver, image)[0])
    assert (event["type"], event["data"]) == ("image.completed", bob.get(f"/v1/jobs/{image}").json())


def test_only_listed_hosts_are_taken(service):
    host = service.receiver.host
    for url in (service.collector.url, f"ftp://{host}", f"http://{host}@{service.collector.host}", "http://[", host):
        error = service.bob.post("/v1/videos", json={"prompt": "a", "webhook_url": url}).json()["error"]
        assert (error["param"], error["code"]) == ("webhook_url", "invalid_webhook_url")


@pytest.mark.parametrize("url", ["https://app.test./hook", "https://app.test/\udcff"])
def test_a_url_that_could_never_be_called_is_refused(url):
    config = load_plan("synthetic", overrides={"webhooks.hosts": ["app.test"]}).config
    assert origin_of(config, None, None, "https://APP.test:443/hook").webhook_url
    with pytest.raises(RequestError, match="does not call that host"):
        origin_of(config, None, None, url)


def test_a_repeated_key_does_not_drop_other_labels_in_silence(service):
    key = {"Idempotency-Key": "labelled"}
    asked = {"prompt": "a", "user": "u", "metadata": {"a": 1, "b": 2}, "webhook_url": service.receiver.url}

    def answer(**changes):
        reply = service.bob.post("/v1/videos", json=asked | changes, headers=key).json()
        return reply.get("id") or reply["error"]["code"]

    assert (job := answer()) == answer(metadata={"b": 2, "a": 1})
    changed = [answer(webhook_url=service.other_receiver.url), answer(user="v"), answer(metadata={"a": 2})]
    assert changed == ["idempotency_key_reused"] * 3 and posts_about(service.receiver, job)


def test_a_failing_receiver_is_tried_again_and_its_redirect_is_not_followed(service):
    receiver = service.receiver
    receiver.answers = [f"{service.collector.url}/elsewhere"]
    job = service.bob.submit(webhook_url=f"{receiver.url}/?token=hidden")
    posts_about(receiver, job)
    assert service.bob.delete(f"/v1/videos/{job}").ok
    first, second = posts_about(receiver, job, 2)
    assert event_of(first) == event_of(second) and second.at - first.at < 10
    assert "/elsewhere" not in [post.path for post in service.collector.posts]
    assert "was answered with 307" in service.log and "hidden" not in service.log


def test_a_receiver_that_hangs_slows_nothing_and_a_killed_server_sends_again(service):
    dead, alive = service.receiver, service.other_receiver
    dead.answers = ["hang"] * 40
    jobs = [service.bob.submit(webhook_url=dead.url, num_inference_steps=1) for _ in range(40)]
    service.bob.finish(jobs[-1])
    posts_about(alive, service.bob.submit(webhook_url=alive.url))
    service.kill_all()
    dead.answers.clear()
    dead.posts.clear()
    service.restart()
    assert all(event_of(posts_about(dead, job)[0])["type"] == "video.completed" for job in jobs)


@pytest.mark.parametrize("secret", [None, "hunter2", "whsec_not base64", "whsec_"])
def test_hosts_need_a_sound_secret(tmp_path, secret):
    (tmp_path / "secret").write_text(secret or "")
    settings = {"webhooks.hosts": ["127.0.0.1:1"], "webhooks.secret_file": secret and str(tmp_path / "secret")}
    with pytest.raises(ConfigError, match="must hold") as refusal:
        webhook_secret(load_plan("synthetic", overrides=settings))
    assert "hunter2" not in str(refusal.value)
