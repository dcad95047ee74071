"""`GET /admin/card` on a server of one model."""

import pytest


def test_the_card_tells_what_the_pipeline_makes_and_what_that_costs(synthetic):
    synthetic.generate("a prompt for the card, which no cache has seen")
    (card,) = synthetic.get("/admin/card").json()["models"]
    assert (card["name"], card["health"]) == ("synthetic", "healthy") and "text-to-video" in card["tasks"]
    assert [(pool["name"], pool["ready"], pool["devices"]) for pool in card["pools"]] == [
        (name, 1, ["cpu"]) for name in ("encoder", "denoiser", "decoder")
    ]
    costs, profile = card["cost_model"], synthetic.get("/admin/profile").json()
    assert costs == {"defaults": profile["defaults"], "stages": profile["stages"]}
    usual = [next(time for time in stage["times"] if time["volume"] == 32 * 32 * 5) for stage in costs["stages"]]
    slowest_s = max(time["once_s"] + 4 * time["step_s"] for time in usual)
    assert card["capacity"]["jobs_per_s"] == pytest.approx(1 / slowest_s)


def test_a_change_meant_for_another_model_is_refused(synthetic):
    reply = synthetic.post("/admin/stages/denoiser/scale?model=other", json={"replicas": 0})
    assert reply.json()["error"]["code"] == "model_not_found" and len(synthetic.workers("denoiser")) == 1
