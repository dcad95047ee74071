"""Prompt rewriting through real pools, with real language-model weights in front of the synthetic stages."""

import json

import openai
import pytest

from tests.support.events import read_events, read_until
from tests.support.language import SMOL, stock_rewrite
from tests.support.server import Server, wait_for
from tests.support.steering import Steering

pytestmark = pytest.mark.slow

PROMPT, TOKENS = "a red circle moving left", 10
STAGES = [
    {
        "name": "rewriter",
        "uses": "tests.support.omni_stages:Rewriter",
        "options": {"model": SMOL, "max_tokens": TOKENS},
    },
    {"name": "encoder", "uses": "tests.support.omni_stages:CachingEncoder"},
    {"name": "rest", "uses": ["tests.support.stages:SyntheticDenoiser", "synthetic.decoder"]},
]
TEXT = {"model": "synthetic", "messages": [{"role": "user", "content": PROMPT}], "modalities": ["text"]}


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    stages = [stage | {"devices": "cpu", "threads": 1} for stage in STAGES]
    settings = [f"stages={stages}", "recovery.checkpoint_interval_s=0"]
    with Server(tmp_path_factory.mktemp("rewriting"), "synthetic", *settings) as server:
        server.steering = Steering(server.folder)
        server.sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0)
        yield server


@pytest.fixture
def server(_server):
    yield _server
    _server.steering.clear()
    _server.assert_at_rest()


@pytest.fixture(scope="module")
def revised():
    return stock_rewrite(PROMPT, TOKENS)[0]


def job_id(completion):
    return completion.id.removeprefix("chatcmpl-")


def test_chat_text_honours_max_tokens_and_ends_at_the_rewriter(server):
    completion = server.sdk.chat.completions.create(**TEXT, max_tokens=4)
    usage, (choice,) = completion.usage, completion.choices
    assert (choice.message.content, usage.prompt_tokens, usage.completion_tokens) == stock_rewrite(PROMPT, 4)
    assert (choice.finish_reason, list(completion.stage_durations), completion.warnings) == ("length", ["rewriter"], [])
    assert server.steering.steps("rewriter", job_id(completion)) == [0, 1, 2, 3]
    again = server.sdk.chat.completions.create(**TEXT, max_completion_tokens=4, n=2)
    assert [each.message.content for each in again.choices] == [choice.message.content] * 2
    assert again.usage.prompt_tokens_details.cached_tokens > 0


def test_tokens_stream_before_the_end_and_a_second_replica_goes_on_from_the_shared_cache(server, revised):
    server.sdk.chat.completions.create(**TEXT, max_tokens=1)
    first_replica = server.worker("rewriter").pid
    server.steering.hold("rewriter", seed=2, step=5)
    chunks, text = iter(server.sdk.chat.completions.create(**TEXT, seed=2, stream=True)), ""
    while text != stock_rewrite(PROMPT, 5)[0]:
        text += next(chunks).choices[0].delta.content or ""
    wait_for(lambda: list(server.state.glob("checkpoints/*.rewriter")))
    server.kill_worker("rewriter")
    server.steering.clear()
    *rest, last = chunks
    assert text + "".join(chunk.choices[0].delta.content or "" for chunk in rest) == revised
    assert (last.choices[0].finish_reason, last.metrics["attempts"]) == ("length", 2)
    assert server.steering.steps("rewriter", job_id(last)).count(0) == 1

    log = server.folder / "tokens"
    log.write_text("")
    fresh = server.sdk.chat.completions.create(**TEXT)
    pids, fed = zip(*(map(int, line.split()) for line in log.read_text().splitlines()), strict=True)
    cached = fresh.usage.prompt_tokens_details.cached_tokens
    assert fresh.choices[0].message.content == revised
    assert first_replica not in pids and cached > 60 and last.usage.prompt_tokens_details.cached_tokens == cached
    assert list(fed) == [fresh.usage.prompt_tokens - cached] + [1] * (TOKENS - 1)


def test_later_stages_get_the_revised_prompt_and_the_prompt_cache_stays_right(server, revised):
    plain = server.content(server.submit())
    events = list(
        read_events(server.post("/v1/videos", json={"prompt": PROMPT, "enhance_prompt": True, "stream": True}))
    )
    assert "".join(event["delta"] for event in events if event["type"] == "text") == revised
    enhanced = server.submit(enhance_prompt=True)
    assert server.content(enhanced) == server.generate(revised) != plain
    assert (server.job(enhanced)["prompt"], server.job(enhanced)["revised_prompt"]) == (PROMPT, revised)
    hit = server.submit()
    assert (server.content(hit), server.job(hit)["revised_prompt"]) == (plain, None)
    assert server.steering.steps("rewriter", hit) == server.steering.steps("encoder", hit) == []


def test_images_chat_and_raw_replies_report_it(server):
    extra = {"enhance_prompt": True, "max_tokens": 2}
    short = stock_rewrite(PROMPT, 2)[0]
    image = server.sdk.images.generate(prompt=PROMPT, extra_body=extra)
    assert (image.data[0].revised_prompt, image.warnings) == (short, ["revised_prompt was cut at 2 tokens"])
    chat = server.sdk.chat.completions.create(**TEXT | {"modalities": ["text", "image"]}, extra_body=extra)
    assert (chat.revised_prompt, chat.choices[0].message.content[0]["type"]) == (short, "image_url")
    assert json.loads(server.sync(**extra).headers["X-Revised-Prompt"]) == short
    refused = server.post("/v1/audio/generate", json={"input": PROMPT}).json()["error"]["message"]
    assert refused.endswith("text (txt)")


def test_an_urgent_job_pauses_the_text_and_a_client_that_leaves_stops_it(server, revised):
    server.steering.hold("rewriter", seed=3, step=3)
    slow = server.submit(enhance_prompt=True, seed=3)
    server.steering.wait_until_at("rewriter", slow, 3)
    urgent = server.submit("a cat", enhance_prompt=True, max_tokens=2, priority=-1)
    wait_for(lambda: server.status()["stages"][0]["paused"] == 1)
    server.steering.clear()
    assert server.finish(slow)["revised_prompt"] == revised
    assert server.steering.steps("rewriter", slow) == list(range(TOKENS))
    order = [line.split()[1] for line in (server.folder / "steps").read_text().splitlines() if "rewriter" in line]
    assert order[-TOKENS - 2 :] == [slow] * 4 + [urgent] * 2 + [slow] * (TOKENS - 4)

    server.steering.hold("rewriter", seed=4, step=2)
    with server.sdk.chat.completions.create(**TEXT, seed=4, stream=True) as stream:
        server.steering.wait_until_at("rewriter", left := job_id(next(stream)), 2)
    wait_for(lambda: not any(server.status()["jobs"].values()))
    server.steering.clear()
    assert server.sdk.chat.completions.create(**TEXT, seed=4).choices[0].message.content == revised
    assert len(server.steering.steps("rewriter", left)) < TOKENS


def test_the_revised_prompt_survives_a_restart_without_being_written_again(server, revised):
    expected = server.generate(revised, seed=5)
    server.steering.hold("denoiser", seed=5, step=2)
    job = server.submit(enhance_prompt=True, seed=5)
    read_until(read_events(server.get(f"/v1/videos/{job}/events", stream=True)), "text")
    server.steering.wait_until_at("denoiser", job, 2)
    wait_for(lambda: server.job(job)["revised_prompt"] == revised and list(server.state.glob("checkpoints/*.rest")))
    server.kill_all()
    server.steering.clear()
    server.restart()
    assert (server.content(job), server.job(job)["revised_prompt"]) == (expected, revised)
    assert server.steering.steps("rewriter", job) == list(range(TOKENS))
