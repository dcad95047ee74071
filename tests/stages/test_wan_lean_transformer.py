"""The lean pass against Diffusers' own, alone and with whatever else acts on a transformer."""

import math

import pytest
import torch

from stagepipe.config.presets import DEMO_MODEL
from stagepipe.stages.options import ulysses
from stagepipe.stages.wan import expert, lean_transformer
from tests.support.checkpoints import tiny
from tests.support.rounds import Running, count_rows, run_staggered
from tests.support.stock import SMALL, Ours, levels_apart, save_picture

CASE = SMALL | {"num_inference_steps": 2, "guidance_scale": 4.0}


def expert_of(ours):
    return ours.stages["denoiser"]._experts["high_noise"]


@torch.inference_mode()
def velocity(ours, running):
    """The prompt's pass of another pipeline's next step."""
    stage, job = ours.stages["denoiser"], ours.runner.jobs_per_stage(running.job)[1]
    step = stage._step_input(job, running.state, running.index)._replace(passes=1)
    return stage._predictor(job, running.state, expert_of(ours)).velocities(step)[0].float()


@pytest.mark.slow
def test_in_bfloat16_a_pass_is_within_half_a_decibel_of_stock_in_bfloat16():
    exact, errors = Ours(DEMO_MODEL), {"reference": [], "fast": []}
    rounded = {numerics: Ours(DEMO_MODEL, numerics=numerics, dtype="bfloat16") for numerics in errors}
    for seed, prompt in enumerate(["a red circle moving left", "a blue square moving up"]):
        running = Running(exact, prompt=prompt, seed=seed, num_inference_steps=6 + seed)
        while running.output is None:
            expected = velocity(exact, running)
            for numerics, ours in rounded.items():
                errors[numerics].append(float((velocity(ours, running) - expected).square().mean()))
            running.step()
    assert 10 * math.log10(sum(errors["fast"]) / sum(errors["reference"])) < 0.5


def test_ti2v_embeds_two_timesteps_and_batches_a_job_with_an_image_and_one_without(tmp_path_factory, tmp_path):
    model = tiny(tmp_path_factory, "wan_ti2v")
    ours, stock = Ours(model, numerics="fast"), Ours(model)
    cases = [CASE, CASE | {"image": save_picture(tmp_path / "picture.png")}]
    embedded = count_rows(expert_of(ours).model.condition_embedder)
    run_staggered(jobs := [Running(ours, **case) for case in cases])
    assert embedded == [4, 8, 4]
    assert max(levels_apart(job.frames(), stock.frames(**case)) for job, case in zip(jobs, cases, strict=True)) <= 2


@pytest.mark.parametrize("family", ["wan21", "wan_ti2v"])
@torch.inference_mode()
def test_a_guided_step_computes_the_first_self_attention_once_and_changes_no_bit(tmp_path_factory, monkeypatch, family):
    monkeypatch.setattr(expert, "_FEW_TOKENS", 0)
    ours = Ours(tiny(tmp_path_factory, family), numerics="fast")
    running, stage, blocks = Running(ours, **CASE), ours.stages["denoiser"], expert_of(ours).model.blocks
    first, second = count_rows(blocks[0].attn1), count_rows(blocks[1].attn1)
    while running.output is None:
        step = stage._step_input(running.job, running.state, running.index)
        predictor = stage._predictor(running.job, running.state, expert_of(ours))
        apart = [expert_of(ours).forward(branch) for branch in predictor._separate_passes(step)]
        del first[:], second[:]
        assert all(map(torch.equal, predictor.velocities(step), apart)) and not torch.equal(*apart)
        assert (first, second) == ([1], [1, 1])
        running.step()


@pytest.mark.parametrize("is_compiling", [False, True])
@pytest.mark.parametrize("degree", [2, 3, 5])
def test_each_rank_gives_its_own_tokens_their_timestep(degree, is_compiling, monkeypatch):
    """With five ranks the first frame ends in the third, so some have only its tokens, and some have none."""
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: is_compiling)
    generator, norm, in_frame = torch.Generator().manual_seed(0), torch.nn.LayerNorm(8), 41
    tokens, values = torch.randn(2, 82, 8, generator=generator), torch.randn(2, 2, 8, generator=generator)
    by_token = values.repeat_interleave(in_frame, dim=1)
    splitter, parts = object.__new__(ulysses.Ulysses), []
    for rank, own in enumerate(tokens.tensor_split(degree, dim=1)):
        splitter._degree, splitter._group = degree, type("Group", (), {"rank": lambda rank=rank: rank})
        leading = max(in_frame - splitter.tokens_before_own_part(82), 0)
        modulated = lean_transformer._modulated(norm, own, values, values, leading)
        parts.append(lean_transformer._gated(own, modulated, values, leading))
    torch.testing.assert_close(torch.cat(parts, dim=1), tokens + (norm(tokens) * (1 + by_token) + by_token) * by_token)
