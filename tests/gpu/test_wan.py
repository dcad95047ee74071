"""Wan's stages on a card, in this process."""

import pytest
import torch

from stagepipe.config.presets import DEMO_MODEL
from tests.gpu.rounding import assert_rounds_no_worse
from tests.stages.test_wan_options import CASE, SAMPLERS, assert_offloading_changes_nothing, options
from tests.support.checkpoints import build_lora, tiny
from tests.support.rounds import Running, batch, run_staggered
from tests.support.stock import SMALL, Ours, Stock, levels_apart


@pytest.mark.gpu
def test_offloading_on_a_gpu(wan21, tmp_path):
    adapter = {"lora.adapters.a": str(build_lora(tmp_path / "a.safetensors"))}
    for blocks in assert_offloading_changes_nothing(wan21, adapter, "cuda:0"):
        assert all(weight.is_cpu for weight in blocks[-1].parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("more", [{}, {"offload": True, "fold_padding": True}])
def test_compiling_on_a_gpu(wan21, more, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    ours = Ours(wan21, numerics="fast", device="cuda:0", **options(compile=["64x32x5"], **more))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert levels_apart(ours.frames(**CASE), Stock(wan21, device="cuda:0").frames(**CASE)) <= 2


@pytest.mark.parametrize(("name", "sampler"), SAMPLERS)
def test_a_step_does_not_wait_for_a_gpu(gpu, tmp_path_factory, name, sampler):
    ours = Ours(tiny(tmp_path_factory, name), numerics="fast", dtype="bfloat16", device=gpu)
    jobs = [Running(ours, **SMALL | {"num_inference_steps": 3, "sampler": sampler}) for _ in range(2)]
    batch(jobs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_staggered(jobs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(job.output.latent.isfinite().all() for job in jobs)


def test_what_ships_is_as_close_to_float32_as_stock_in_bfloat16_is(gpu):
    """That is `fast`, each stage's own dtype, and torch's default of TF32 in convolutions."""
    assert torch.backends.cudnn.allow_tf32
    case = {"prompt": "a red circle moving left", "seed": 1, "size": "32x32", "num_frames": 5}
    case |= {"num_inference_steps": 4, "guidance_scale": 4.0}
    ours = Ours(DEMO_MODEL, numerics="fast", dtype="auto", device=gpu)
    assert ours.stages["denoiser"]._experts["high_noise"].component.dtype == torch.bfloat16
    exact, rounded = Stock(DEMO_MODEL), Stock(DEMO_MODEL, torch.bfloat16, gpu)
    assert_rounds_no_worse(ours.frames, rounded.frames, exact.frames, case)
