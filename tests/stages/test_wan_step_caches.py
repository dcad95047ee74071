"""A step cache belongs to its job: neither the jobs around it nor a pause change what it skips."""

import diffusers
import pytest
import torch

from stagepipe.config.presets import DEMO_MODEL
from stagepipe.payload import packing
from stagepipe.payload.flat import flatten
from stagepipe.worker.stage_runner import ResumePoint
from tests.support.checkpoints import tiny
from tests.support.rounds import count_rows
from tests.support.stock import SMALL, START, Ours, Stock, frames_of, levels_apart

CASE = SMALL | {"num_frames": 1, "num_inference_steps": 10, "guidance_scale": 2.0}
CACHES = {"first_block": {"method": "first_block", "threshold": 1.0}, "taylor": {"method": "taylor", "interval": 3}}

each_method = pytest.mark.parametrize("method", CACHES)


def caching(model, method, preset="wan_t2v", numerics="fast", pools=("denoiser",)):
    return Ours(model, preset, numerics, **{f"stages.{pool}.options.step_cache": CACHES[method] for pool in pools})


def outcome(ours, start=START, **fields):
    jobs = ours.jobs(**fields)
    return frames_of(ours.runner.run(jobs, start)).tobytes(), jobs[0].warnings


def saved(state):
    """As another process would read it."""
    manifest, pieces = packing.lay_out(flatten(state))
    buffer = torch.empty(manifest.nbytes, dtype=torch.uint8)
    packing.copy_pieces(pieces, buffer)
    return packing.views(manifest, buffer)


def skipped(warnings):
    (line,) = warnings
    return int(line.removeprefix("the step cache skipped ").split()[0])


@each_method
def test_it_skips_what_diffusers_skips_and_says_how_much(wan21, method):
    stock, ours = Stock(wan21), caching(wan21, method, numerics="reference")
    exact, lite = stock.frames(**CASE), {"taylor_factors_dtype": torch.float32, "use_lite_mode": True}
    stock.pipeline.transformer.enable_cache(
        diffusers.TaylorSeerCacheConfig(cache_interval=3, disable_cache_after_step=9, **lite)
        if method == "taylor"
        else diffusers.FirstBlockCacheConfig(1.0)
    )
    models = stock.pipeline.transformer, ours.stages["denoiser"]._experts["high_noise"].model
    stocks_passes, our_passes = (count_rows(model.blocks[-1].ffn) for model in models)
    expected, jobs = stock.frames(**CASE), ours.jobs(**CASE)
    assert levels_apart(frames_of(ours.runner.run(jobs, START)), expected) <= (method == "taylor")
    assert levels_apart(expected, exact) > 2
    assert 4 < len(our_passes) == len(stocks_passes) < 20
    assert jobs[0].warnings == [f"the step cache skipped {20 - len(our_passes)} of 20 transformer passes"]


@each_method
def test_the_first_job_after_the_warm_up_equals_that_job_sent_later(method):
    ours, case = caching(DEMO_MODEL, method), CASE | {"prompt": "a red circle moving left", "size": "32x32"}
    ours.warm_up()
    first = outcome(ours, **case)
    assert skipped(first[1]) > 0
    abandoned = ours.runner.run(ours.jobs(**case | {"seed": 2, "size": "16x16", "guidance_scale": 1.0}), START)
    assert [next(abandoned).stage_index for _ in range(6)] == [0, 1, 1, 1, 1, 1]
    assert outcome(ours, **case) == first


@each_method
def test_a_job_is_the_same_when_interleaved_or_resumed_elsewhere_from_a_step(wan21, method):
    ours, elsewhere = caching(wan21, method), caching(wan21, method)
    expected = outcome(ours, **CASE)
    assert skipped(expected[1]) > 0
    jobs, other, steps, pauses = ours.jobs(**CASE), ours.runner.run(ours.jobs(**CASE | {"seed": 2}), START), [], []
    for stepped, _ in zip(ours.runner.run(jobs, START), other, strict=True):
        steps.append(stepped)
        if stepped.stage_index == 1 and stepped.step % 2:
            pauses.append(ResumePoint(1, stepped.step, saved(stepped.state)))
    assert (frames_of(steps).tobytes(), jobs[0].warnings) == expected
    assert [outcome(elsewhere, pause, **CASE) for pause in pauses] == [expected] * 5


@each_method
def test_a_pool_for_each_expert_changes_neither_the_bytes_nor_the_count(tmp_path_factory, method):
    model, case = tiny(tmp_path_factory, "wan22"), CASE | {"num_inference_steps": 12, "boundary_ratio": 0.75}
    expected = outcome(caching(model, method), **case)
    split = caching(model, method, "wan22_t2v_experts", pools=("high_noise", "low_noise"))
    assert outcome(split, **case) == expected
    high_only = caching(model, method, "wan22_t2v_experts", pools=("high_noise",))
    assert 0 < skipped(outcome(high_only, **case)[1]) < skipped(expected[1])
    handed = next(
        step.output for step in split.runner.run(split.jobs(**case), START) if step.stage_index == 1 and step.last
    )
    assert not any(torch.is_tensor(value) for key, value in handed.items() if "step_cache" in key)
    assert handed["cache.wan_state.step_cache.residuals"] == ()


def test_a_state_saved_without_the_caches_fields_still_resumes(wan21):
    ours = Ours(wan21)
    stepped = next(
        step for step in ours.runner.run(ours.jobs(**SMALL), START) if (step.stage_index, step.step) == (1, 2)
    )
    values = {key: value for key, value in saved(stepped.state).items() if not key.startswith("step_cache")}
    assert outcome(ours, ResumePoint(1, 2, values), **SMALL) == outcome(ours, **SMALL)
