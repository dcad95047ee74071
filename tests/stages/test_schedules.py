"""The timesteps that the transformers really get under `sigmas`, `euler_linear` and `flow_shift`."""

import functools

import diffusers
import numpy as np
import pytest
import torch

from stagepipe.gateway.parsing.fields import flatten_fields
from stagepipe.payload.flat import flatten
from stagepipe.worker.stage_runner import ResumePoint
from tests.support.checkpoints import tiny
from tests.support.image_checkpoints import PRESETS, StockImages, tiny_images
from tests.support.stock import SMALL, START, Ours, Stock, levels_apart
from tests.worker.test_checkpoints import checkpoints_in

UNGUIDED = {"prompt": "a red fox", "seed": 1, "size": "32x32", "guidance_scale": 1.0, "num_frames": 1}
PICTURE = {"prompt": "a red fox", "seed": 1, "size": "32x32"}
SIGMAS = [0.99, 0.88, 0.6, 0.25]
Euler = diffusers.FlowMatchEulerDiscreteScheduler


def wan_timesteps(ours, **fields):
    """Those of each expert."""
    experts = [expert for stage in ours.stages.values() for expert in getattr(stage, "_experts", {}).values()]
    seen = [[] for _ in experts]

    def record(times, _, inputs):
        times.append(round(float(inputs[0].max())))

    hooks = [
        expert.model.condition_embedder.register_forward_pre_hook(functools.partial(record, times))
        for expert, times in zip(experts, seen, strict=True)
    ]
    ours.frames(**fields)
    for hook in hooks:
        hook.remove()
    return seen


def image_timesteps(ours, **fields):
    seen = []

    def record(_, inputs, named):
        # Z-Image takes its time by position, and counts it the other way.
        seen.append(round(1000 * float(named["timestep"][0] if "timestep" in named else 1 - inputs[1][0])))

    with ours.stages["denoiser"].models.models["transformer"].register_forward_pre_hook(record, with_kwargs=True):
        ours.frames(**fields)
    return list(dict.fromkeys(seen))


@pytest.mark.parametrize("preset", ["wan22_t2v", "wan22_t2v_experts"])
def test_wan_gets_the_timesteps_that_lightning_was_distilled_on(tmp_path_factory, preset):
    ours, four = Ours(tiny(tmp_path_factory, "wan22"), preset), UNGUIDED | {"num_inference_steps": 4, "flow_shift": 5}
    assert wan_timesteps(ours, **flatten_fields(four | {"sample_solver": "euler"}, [])) == [[1000, 938], [833, 625]]
    assert wan_timesteps(ours, **four, sampler="euler") == [[1000, 910], [717, 24]]
    for sampler in ("unipc", "euler", "euler_linear", "euler_stochastic"):
        assert wan_timesteps(ours, **UNGUIDED, sigmas=SIGMAS, sampler=sampler) == [[990, 880], [600, 250]]
    assert wan_timesteps(ours, **UNGUIDED, sigmas=[0.5]) == [[], [500]]


def test_fastwan_takes_three_sigmas(tmp_path_factory):
    ours = Ours(tiny(tmp_path_factory, "fastwan"), "fastwan")
    assert wan_timesteps(ours, **UNGUIDED, sigmas=SIGMAS[1:]) == [[880, 600, 250]]


def test_wan_equals_stock_on_the_same_schedule(wan21):
    stock, ours, case = Stock(wan21), Ours(wan21), SMALL | {"num_frames": 1}
    unipc = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    usual = ours.frames(**case)
    for fields, scheduler, sigmas in (
        ({"sampler": "euler_linear", "flow_shift": 5}, Euler(shift=5), [1, 0.75, 0.5, 0.25]),
        ({"sampler": "euler", "sigmas": SIGMAS}, Euler(), SIGMAS),
        ({"sigmas": SIGMAS}, unipc, SIGMAS),
    ):
        scheduler.set_timesteps = functools.partial(scheduler.set_timesteps, sigmas=np.array(sigmas))
        stock._scheduler = scheduler
        frames = ours.frames(**case, **fields)
        assert levels_apart(frames, stock.frames(**case)) == 0 < levels_apart(frames, usual)


def test_qwen_image_gets_the_timesteps_that_lightning_was_distilled_on(tmp_path_factory):
    folder = tiny_images(tmp_path_factory, "qwen_image")
    ours, four = Ours(folder, "qwen_image"), PICTURE | {"num_inference_steps": 4, "true_cfg_scale": 1}
    full_size = ours.jobs(**four | {"size": "1024x1024"})
    steps = ours.runner.run(full_size, START)
    next(step for step in steps if step.stage_index == 1)
    assert full_size[1].scratch["call"].turn.pipeline.scheduler.timesteps.round().tolist() == [1000, 767, 456, 20]
    steps.close()
    assert image_timesteps(ours, **four, sampler="euler_linear") == [1000, 830, 619, 352]
    assert image_timesteps(ours, **four, flow_shift=3) == [1000, 900, 750, 500]
    stock = StockImages(folder, "qwen_image")
    stock._scheduler = Euler(shift=3)
    assert levels_apart(ours.frames(**four, flow_shift=3), stock(**four)) == 0


@pytest.mark.parametrize("name", PRESETS)
def test_an_image_model_takes_sigmas_as_they_are(tmp_path_factory, name):
    ours = Ours(tiny_images(tmp_path_factory, name), PRESETS[name])
    assert image_timesteps(ours, **PICTURE, sigmas=SIGMAS) == [990, 880, 600, 250]
    assert image_timesteps(ours, **PICTURE, num_inference_steps=4, flow_shift=3) == [1000, 900, 750, 500]


@pytest.mark.parametrize(
    ("name", "preset", "fields"),
    [
        ("wan22", "wan22_t2v_experts", UNGUIDED | {"sigmas": [1, *SIGMAS[1:]]}),
        ("wan22", "wan22_t2v", UNGUIDED | {"sampler": "euler_linear", "num_inference_steps": 4}),
        ("qwen_image", "qwen_image", PICTURE | {"sigmas": SIGMAS}),
    ],
)
def test_a_job_resumes_on_its_own_schedule(tmp_path_factory, tmp_path, name, preset, fields):
    ours = Ours((tiny_images if name in PRESETS else tiny)(tmp_path_factory, name), preset)
    resumed, jobs, checkpoints = [], ours.jobs(**fields), checkpoints_in(tmp_path)
    for stepped in ours.runner.run(jobs, START):
        if stepped.output is None:
            checkpoints.save(jobs[0], ResumePoint(stepped.stage_index, stepped.step, flatten(stepped.state)))
            checkpoints.flush()
            resumed.append([*ours.runner.run(ours.jobs(**fields), checkpoints.load("job")[0])][-1])
    assert len(resumed) >= 2
    assert all(torch.equal(end.output["media.frames"], stepped.output["media.frames"]) for end in resumed)
