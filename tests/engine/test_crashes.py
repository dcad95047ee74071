"""SIGKILL of each process, with a job in every state at that moment, on the demo model."""

import itertools

import pytest

from tests.support.server import is_gone, wait_for

STEPS = 8
FIELDS = {"num_inference_steps": STEPS, "num_frames": 9, "output_format": "mp4"}
PROMPT, SPACES = "a red circle moving left", itertools.count(1)
STATES = [
    "completed",
    "decoding",
    "prefetched by the decoder",
    "waiting for the decoder",
    "denoising",
    "prefetched by the denoiser",
    "waiting for the denoiser",
    "encoding",
    "prefetched by the encoder",
    "queued",
]


def put_a_job_in_every_state(server):
    steering = server.steering
    steering.hold("decoder", STATES.index("decoding"), step=1)
    steering.hold("denoiser", STATES.index("denoising"), step=5)
    steering.hold("encoder", STATES.index("encoding"))
    # The model ignores spaces at a prompt's end, but they keep it from being found in the cache.
    jobs = {state: server.submit(PROMPT + " " * next(SPACES), seed=seed, **FIELDS) for seed, state in enumerate(STATES)}
    server.finish(jobs["completed"])
    steering.wait_until_at("decoder", jobs["decoding"], 1)
    steering.wait_until_at("denoiser", jobs["denoising"], 5)
    steering.wait_until_at("encoder", jobs["encoding"])
    assert [(s["queued"], len(s["workers"][0]["jobs"])) for s in server.status()["stages"]] == [(1, 2)] * 3
    return jobs


@pytest.fixture(scope="module")
def undisturbed(_demo):
    return [_demo.wait_healthy().generate(seed=seed, **FIELDS) for seed in range(len(STATES))]


@pytest.mark.parametrize("victim", ["encoder", "denoiser", "decoder", "front", "all"])
def test_every_job_ends_with_the_bytes_of_an_undisturbed_run(undisturbed, demo, victim):
    jobs = put_a_job_in_every_state(demo)
    if victim in ("front", "all"):
        workers = demo.descendants()
        for process in [demo.process, *(workers if victim == "all" else [])]:
            process.suspend()
        for process in [*(workers if victim == "all" else []), demo.process]:
            process.kill()
        demo.process.wait()
        wait_for(lambda: all(map(is_gone, workers)))
        demo.steering.clear()
        demo.start().wait_healthy()
    else:
        demo.kill_worker(victim)
        demo.steering.clear()

    assert [demo.content(job) for job in jobs.values()] == undisturbed
    repeated = {state: len(demo.steering.steps("denoiser", job)) - STEPS for state, job in jobs.items()}
    assert repeated.pop("denoising") <= (0 if victim in ("encoder", "decoder") else 2)
    assert set(repeated.values()) == {0}


def test_a_nan_fails_the_job_by_stage_and_makes_no_video(demo):
    demo.steering.plant("nan", "denoiser", seed=1, step=2)
    video = demo.finish(demo.submit(**FIELDS))
    assert video["status"] == "failed"
    assert "'denoiser'" in video["error"]["message"] and "NaN" in video["error"]["message"]
    assert not demo.steering.steps("decoder", video["id"]) and not any(demo.state.glob(f"results/{video['id']}*"))
