"""Jobs that share a transformer pass get what they would get alone, up to rounding."""

import shutil
import weakref

import pytest
import torch

from stagepipe.payload.flat import flatten
from tests.support.checkpoints import build_lora, tiny
from tests.support.rounds import Running, batch, count_rows, run_staggered
from tests.support.stock import SMALL, Ours, levels_apart, save_picture

STILL = SMALL | {"num_frames": 1, "guidance_scale": 4.0}
UNLIKE = [
    STILL,
    STILL | {"prompt": "a blue whale " * 50, "seed": 2, "guidance_scale": 1.0, "sampler": "euler"},
    STILL | {"seed": 3, "negative_prompt": "blurry", "num_inference_steps": 5, "sampler": "euler_stochastic"},
]


def transformer(ours, expert="high_noise"):
    return ours.runner.stages[1].stage._experts[expert].model


@pytest.mark.parametrize(
    ("name", "numerics", "fold", "rows"),
    [
        ("wan21", "fast", True, [2, 3, 5, 5, 3, 2, 2]),
        ("wan21", "reference", None, [2, 3, 5, 5, 3, 2, 2]),
        ("wan_i2v", "fast", False, [2, 3, 5, 5, 3, 2, 2]),
        ("wan_ti2v", "fast", True, [2, 3, 5, 5, 3, 2, 2]),
        ("wan22", "fast", True, [2, 3, 2, 2]),
    ],
)
def test_unlike_jobs_join_and_leave(tmp_path_factory, tmp_path, name, numerics, fold, rows):
    ours = Ours(tiny(tmp_path_factory, name), numerics=numerics, **{"stages.denoiser.options.fold_padding": fold})
    cases = UNLIKE
    if "i2v" in name:
        cases = [case | {"image": save_picture(tmp_path / f"{seed}.png", seed)} for seed, case in enumerate(cases)]
    alone, jobs = [ours.frames(**case) for case in cases], [Running(ours, **case) for case in cases]
    seen = count_rows(transformer(ours))
    run_staggered(jobs)
    assert seen == rows
    assert max(levels_apart(job.frames(), frames) for job, frames in zip(jobs, alone, strict=True)) <= 2


@pytest.fixture
def ours(wan21):
    return Ours(wan21, numerics="fast")


def test_a_batch_changes_no_state_and_keeps_a_nan_to_its_job(ours):
    jobs = [Running(ours, **case) for case in UNLIKE]
    jobs[0].state.latents = jobs[0].state.latents * torch.nan
    jobs[1].state.embed.prompt = jobs[1].state.embed.prompt * torch.nan
    before = {key: value.clone() for key, value in flatten(jobs[2].state).items() if torch.is_tensor(value)}
    batch(jobs)
    assert all(torch.equal(flatten(jobs[2].state)[key], value) for key, value in before.items())
    run_staggered(jobs)
    assert [bool(job.output.latent.isnan().any()) for job in jobs] == [True, True, False]
    assert levels_apart(jobs[2].frames(), ours.frames(**UNLIKE[2])) <= 2


def test_keys_are_projected_only_when_the_batch_changes_and_end_with_their_jobs(ours):
    jobs = [Running(ours, **STILL | {"seed": seed}) for seed in range(3)]
    projected = count_rows(transformer(ours).blocks[0].attn2.to_k)
    for members in (jobs, jobs, jobs[:2], jobs[:2]):
        batch(members)
        for job in members:
            job.step()
    assert projected == [6, 4]
    keys = weakref.ref(jobs[0].job.scratch["predictor"]._shared[1])
    for job in jobs[:2]:
        job.job.scratch.clear()
    assert keys() is None


def test_jobs_go_on_alone_after_a_batch_that_fails(ours):
    def fail_if_shared(_, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    transformer(ours).blocks[1].register_forward_pre_hook(fail_if_shared)
    jobs = [Running(ours, **STILL | {"seed": seed}) for seed in range(2)]
    while jobs[0].output is None:
        with pytest.raises(torch.OutOfMemoryError):
            batch(jobs)
        for job in jobs:
            job.step()
    assert levels_apart(jobs[1].frames(), ours.frames(**STILL)) == 0


def test_jobs_share_an_adapter_only_while_its_file_is_the_same(wan21, tmp_path):
    file, case = build_lora(tmp_path / "a.safetensors"), STILL | {"lora": [{"name": "a"}]}
    ours = Ours(wan21, numerics="fast", **{"lora.adapters.a": str(file)})
    old, jobs = ours.frames(**case), [Running(ours, **case) for _ in range(3)]
    batch(jobs[:2])
    shutil.copyfile(build_lora(tmp_path / "b.safetensors"), file)
    new, rows = ours.frames(**case), count_rows(transformer(ours))
    run_staggered(jobs)
    assert max(rows) == 4 and levels_apart(old, new) > 10
    assert max(levels_apart(job.frames(), frames) for job, frames in zip(jobs, (old, old, new), strict=True)) <= 2


@pytest.mark.parametrize(
    ("cache", "most_rows"), [({"method": "taylor", "interval": 3}, 6), ({"method": "first_block", "threshold": 1.0}, 1)]
)
def test_a_step_cache_skips_the_same_passes_in_a_batch(wan21, cache, most_rows):
    ours = Ours(wan21, numerics="fast", **{"stages.denoiser.options.step_cache": cache})
    case = STILL | {"num_inference_steps": 9}
    alone, jobs = Running(ours, **case), [Running(ours, **case) for _ in range(3)]
    while alone.output is None:
        alone.step()
    rows = count_rows(transformer(ours))
    run_staggered(jobs)
    assert max(rows) == most_rows and alone.state.step_cache.skipped_passes > 0
    assert [job.job.warnings for job in jobs] == [alone.job.warnings] * 3
    assert max(levels_apart(job.frames(), alone.frames()) for job in jobs) <= 2
