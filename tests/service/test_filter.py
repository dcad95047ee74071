"""A stage after the decoder cannot be gone round, and can refuse a job."""

import pytest

from stagepipe.config.plan import load_plan
from stagepipe.engine.served_model import ServedModel
from stagepipe.worker.inline import stages_of
from stagepipe.worker.stage_runner import describe


def stream(service, route, **fields):
    return service.bob.post(route, json={"prompt": "a", "stream": True, "num_inference_steps": 20, **fields}).text


def test_nothing_is_shown_that_has_not_passed_the_filter(service):
    for step in range(0, 20, 5):
        service.steering.plant("spin 0.03", "denoiser", 3, step)
    for route, kind in (("/v1/videos", '"preview"'), ("/v1/images/generations", '.partial_image"')):
        plain, filtered = (stream(service, route, seed=3, partial_images=2, filtered=on) for on in (False, True))
        assert kind in plain and kind not in filtered and "completed" in filtered
    assert "partial_images was ignored" in filtered
    asked = {"prompt": "a", "filtered": True, "return_trajectory_decoded": True}
    error = service.bob.post("/v1/videos", json=asked).json()["error"]
    assert error["param"] == "return_trajectory_decoded" and "stage 'decoder'" in error["message"]


@pytest.mark.parametrize("code", ["moderation_blocked", "cancelled", "storage"])
def test_a_refusal_has_its_own_code_and_field_and_is_no_failure(service, code):
    before = {outcome: service.metric("jobs_total", outcome=outcome) for outcome in ("failed", "cancelled", "refused")}
    service.steering.plant(f"refuse {code}", "filter", 4)
    job = service.bob.finish(service.bob.submit(seed=4, filtered=True))
    reply = service.bob.sync(seed=4, filtered=True)
    for error in (job["error"], reply.json()["error"]):
        assert (error["code"], error["param"]) == (code, "prompt") and "planted refusal" in error["message"]
    assert (job["status"], job["metrics"]["attempts"], reply.status_code) == ("failed", 1, 400)
    assert [service.metric("jobs_total", outcome=name) - count for name, count in before.items()] == [0, 0, 2]


@pytest.mark.parametrize(
    ("last", "found"), [("video.interpolator", None), ("tests.support.synthetic_stages:Filter", "last")]
)
def test_a_stage_can_declare_previews_harmless(last, found):
    model = {"name": "model", "uses": ["synthetic.encoder", "synthetic.denoiser", "synthetic.decoder"]}
    plan = load_plan("synthetic", overrides={"stages": [model, {"name": "last", "uses": last}]})
    served = ServedModel(plan, {pool.name: describe(stages_of(plan, pool)) for pool in plan.pools})
    assert (
        served.admission.skipped_pools(served.warm_up) == set() and served.content_filter_pool(served.warm_up) == found
    )
