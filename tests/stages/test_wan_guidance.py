"""The two options that save negative passes, against Diffusers with the same rule put in by hand."""

import pytest
import torch

from stagepipe.schema import FieldError
from stagepipe.worker.stage_runner import ResumePoint
from tests.stages.test_wan_options import FIRST_BLOCK, chained, options
from tests.stages.test_wan_step_caches import saved
from tests.support.checkpoints import tiny
from tests.support.rounds import Running, count_rows, run_staggered
from tests.support.stock import SMALL, Ours, Stock, frames_of, levels_apart

CASE = SMALL | {"num_frames": 1, "num_inference_steps": 8, "guidance_scale": 3.0}
BOTH = {"guidance_interval": [0.25, 0.875], "guidance_reuse": 0.5}


@pytest.mark.parametrize(
    ("values", "steps"),
    [
        ({"guidance_interval": [0.25, 0.75]}, "--22 22--"),
        ({"guidance_reuse": 0.5}, "2222 rrrr"),
        ({"guidance_reuse": 0}, "2rrr rrrr"),
        (BOTH, "--22 rrr-"),
    ],
)
def test_they_take_the_passes_that_they_say(wan21, values, steps):
    """A step is not guided (-), takes both passes (2), or reuses their last difference (r)."""
    stock, ours, outputs, differences = Stock(wan21), Ours(wan21, **options(**values)), [], []

    def replace_the_negative_pass(model, inputs, output):
        outputs.append(output[0])
        if len(outputs) % 2:
            return output
        kind, prompted = steps.replace(" ", "")[len(outputs) // 2 - 1], outputs[-2]
        differences.extend([prompted - output[0]] * (kind == "2"))
        return (prompted if kind == "-" else prompted - differences[-1],)

    exact = stock.frames(**CASE)
    stock.pipeline.transformer.register_forward_hook(replace_the_negative_pass)
    rows = count_rows(ours.stages["denoiser"]._experts["high_noise"].model)
    assert levels_apart(frames := ours.frames(**CASE), stock.frames(**CASE)) <= 1 < levels_apart(frames, exact)
    assert sum(rows) == 8 + steps.count("2")


@pytest.mark.parametrize("cache", [None, FIRST_BLOCK, {"method": "taylor", "interval": 2}])
def test_a_job_is_the_same_when_resumed_at_any_step_or_batched(wan21, cache):
    ours = Ours(wan21, numerics="fast", **options(**BOTH, step_cache=cache))
    running, expected = Running(ours, **CASE), ours.frames(**CASE)
    for step in range(1, 8):
        running.step()
        resumed = ours.runner.run(ours.jobs(**CASE), ResumePoint(1, step, saved(running.state)))
        assert levels_apart(frames_of(resumed), expected) == 0
    run_staggered(jobs := [Running(ours, **CASE) for _ in range(3)])
    assert max(levels_apart(job.frames(), expected) for job in jobs) <= 2


def test_each_expert_reuses_only_its_own_difference_in_one_pool_or_two(tmp_path_factory):
    model = tiny(tmp_path_factory, "wan22")
    one = Ours(model, "wan22_t2v", **options(guidance_reuse=0))
    two = Ours(
        model, "wan22_t2v_experts", **options("high_noise", guidance_reuse=0), **options("low_noise", guidance_reuse=0)
    )
    rows = [count_rows(expert.model) for expert in one.stages["denoiser"]._experts.values()]
    with torch.inference_mode():
        assert levels_apart(one.frames(**CASE), two.frames(**CASE)) == 0
    assert all(rows) and sum(map(sum, rows)) == 8 + 2


@pytest.mark.parametrize(
    ("model", "values", "message"),
    [
        ("wan21", {"guidance_interval": [0.5, 0.5]}, "guidance_interval: must begin before it ends"),
        ("wan21", {"guidance_interval": [0, 30]}, "guidance_interval.1: expected"),
        ("wan21", {"guidance_reuse": 2}, "guidance_reuse: "),
        ("fastwan", {"guidance_reuse": 0.5}, "guidance_reuse: this model runs without guidance"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path_factory, model, values, message):
    with pytest.raises(FieldError, match=message):
        chained(tiny(tmp_path_factory, model), **values)
