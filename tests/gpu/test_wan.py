"""Wan's stages on a card, in this process."""

import pytest
import torch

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


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "sampler"), SAMPLERS)
def test_a_step_does_not_wait_for_a_gpu(tmp_path_factory, name, sampler):
    ours = Ours(tiny(tmp_path_factory, name), numerics="fast", dtype="bfloat16", device="cuda:0")
    jobs = [Running(ours, **SMALL | {"num_inference_steps": 3, "sampler": sampler}) for _ in range(2)]
    batch(jobs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_staggered(jobs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(job.output.latent.isfinite().all() for job in jobs)
