"""Counts on the meta device, against what torch's allocator gives real steps on the CPU."""

import itertools

import pytest
import torch
from msgspec.structs import replace

from stagepipe.config.plan import load_plan
from stagepipe.stages.base import Job
from stagepipe.worker.memory_count import count_pools, traced_peak
from stagepipe.worker.stage_runner import build_stages
from tests.support.checkpoints import tiny
from tests.support.stock import SMALL, Ours, levels_apart


def allocated_peak(stage, request):
    with torch.profiler.profile(profile_memory=True) as profile, torch.inference_mode():
        stage.trace(Job("real", request))
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize("name", ["denoiser", "decoder"])
def test_counts_are_within_15_percent_of_real_steps_at_three_shapes(name):
    settings = {"defaults.size": "128x128", "defaults.num_frames": 13, "stages.denoiser.options.fold_padding": False}
    plan = load_plan("demo", None, settings | {f"stages.{name}.dtype": "float32"})
    counts = count_pools([pool.settings for pool in plan.pools], plan.config.defaults)
    usual = plan.admission({pool: count.facts for pool, count in counts.items()}).heaviest_default_job
    (bound,) = build_stages(next(pool.settings for pool in plan.pools if pool.name == name))
    bound.stage.load()
    for request in (usual, replace(usual, width=192), replace(usual, num_frames=21)):
        counted = counts[name].stages[0].footprint.working.bytes_of(request)
        assert counted == pytest.approx(allocated_peak(bound.stage, request), rel=0.15)


@pytest.mark.parametrize(
    ("preset", "model"), [("wan_i2v", "wan_i2v"), ("wan_ti2v", "wan_ti2v"), ("fastwan", "fastwan")]
)
def test_every_wan_stage_can_be_traced(tmp_path_factory, preset, model):
    plan = load_plan(preset, str(tiny(tmp_path_factory, model)), {"defaults.size": "64x64", "defaults.num_frames": 5})
    counts = count_pools([pool.settings for pool in plan.pools], plan.config.defaults)
    assert all(count.stages[0].footprint.working.bytes_for(64 * 64, 5) > 0 for count in counts.values())


def test_a_job_whose_guidance_begins_late_is_counted_with_both_passes():
    def working_bytes(interval):
        plan = load_plan("demo", None, {"stages.denoiser.options.guidance_interval": interval})
        counts = count_pools([pool.settings for pool in plan.pools], plan.config.defaults)
        return counts["denoiser"].stages[0].footprint.working.bytes_for(64 * 64, 5)

    assert working_bytes([0.1, 0.8]) == working_bytes([0, 1])


def test_a_count_sees_what_is_held_and_what_is_let_go():
    class Holding:
        def trace(self, job):
            kept = torch.empty(1000, dtype=torch.uint8, device="meta")
            for _ in range(5):
                kept[:10].add_(1)
                torch.empty(300, dtype=torch.uint8, device="meta")

    assert traced_peak(Holding(), None) == 1300


def test_swapped_experts_give_the_same_frames(tmp_path_factory):
    model = tiny(tmp_path_factory, "wan22")
    both, swapped = (Ours(model, "wan22_t2v", **{"stages.denoiser.options.swap_experts": on}) for on in (False, True))
    assert levels_apart(swapped.frames(**SMALL), both.frames(**SMALL)) == 0
    assert 2 * swapped.stages["denoiser"].weight_bytes() == both.stages["denoiser"].weight_bytes()
