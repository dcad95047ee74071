"""Every kind of Wan checkpoint and every sampler, against stock Diffusers."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import stagepipe
from stagepipe.config.plan import load_plan
from stagepipe.errors import PayloadError, RequestError
from stagepipe.payload.packing import lay_out
from stagepipe.schema import FieldError
from stagepipe.worker.stage_runner import build_stages
from tests.support.checkpoints import build_lora, build_wan21, tiny
from tests.support.clips import load_npy
from tests.support.stock import SMALL, START, Ours, Stock, frames_of, levels_apart, save_picture

GUIDED = SMALL | {"guidance_scale": 4.0, "negative_prompt": "blurry"}
EXPERTS = "wan22_t2v_experts"
KINDS = [
    ("wan22", "wan22_t2v", False),
    ("wan_ti2v", "wan_ti2v", False),
    ("wan_ti2v", "wan_ti2v", True),
    ("wan_i2v", "wan_i2v", True),
    ("wan22_i2v", "wan22_i2v", True),
    ("wan22_i2v", EXPERTS, True),
]


@pytest.mark.parametrize(("name", "preset", "has_image"), KINDS)
def test_it_equals_stock(tmp_path_factory, tmp_path, name, preset, has_image):
    model = tiny(tmp_path_factory, name)
    case = GUIDED | ({"guidance_scale_2": 2.0} if name.startswith("wan22") else {})
    changes = [{"prompt": "a blue whale"}, {"seed": 2}] + [{"guidance_scale_2": 5.0}] * name.startswith("wan22")
    if has_image:
        case["image"] = save_picture(tmp_path / "first.png")
        changes.append({"image": save_picture(tmp_path / "other.png", seed=1)})
    kind = diffusers.WanImageToVideoPipeline if has_image else diffusers.WanPipeline
    stock, ours, fast = Stock(model, kind=kind), Ours(model, preset), Ours(model, preset, "fast")
    expected = stock.frames(**case)
    fast.warm_up()
    assert levels_apart(ours.frames(**case), expected) == 0
    assert levels_apart(fast.frames(**case), expected) <= 2
    for change in changes:
        assert levels_apart(fast.frames(**case | change), expected) > 10, f"{change} must matter"
    case |= {"num_frames": 1, "sampler": "euler"} if preset == EXPERTS else {}
    in_bfloat16 = Stock(model, torch.bfloat16, kind=kind).frames(**case)
    assert levels_apart(Ours(model, preset, dtype="bfloat16").frames(**case), in_bfloat16) == 0


def test_every_sampler_equals_stock_whichever_the_checkpoint_names(wan21, tmp_path):
    stochastic = diffusers.FlowMatchEulerDiscreteScheduler(shift=2.0, stochastic_sampling=True)
    case = GUIDED | {"num_frames": 1}
    for model, own in ((wan21, "unipc"), (build_wan21(tmp_path, scheduler=stochastic), "euler_stochastic")):
        stock, ours = Stock(model), Ours(model)
        expected = {name: stock.frames(**case, sampler=name) for name in ("unipc", "euler", "euler_stochastic")}
        assert len({frames.tobytes() for frames in expected.values()}) == 3
        np.testing.assert_equal({name: ours.frames(**case, sampler=name) for name in expected}, expected)
        assert levels_apart(ours.frames(**case), expected[own]) == 0


@torch.no_grad()
def fastwan_loop(pipeline, prompt, seed, image):
    vae, ratio = pipeline.vae, pipeline.vae.config.scale_factor_spatial
    mean, deviation = (torch.tensor(vae.config[key]).view(1, 4, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    levels = torch.arange(1000, 0, -1) / 1000
    table = 8 * levels / (1 + 7 * levels)
    sigmas = [table[(1000 * table - timestep).abs().argmin()] for timestep in (1000, 757, 522)]
    text = pipeline.encode_prompt(prompt, do_classifier_free_guidance=False, max_sequence_length=512)[0]
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(1, 4, 2, 32 // ratio, 64 // ratio, generator=generator)
    if image:
        pixels = pipeline.video_processor.preprocess(Image.open(image), 32, 64).unsqueeze(2)
        x[:, :, :1] = first = (vae.encode(pixels).latent_dist.mode() - mean) * (1 / deviation)
    for step, timestep in enumerate((1000, 757, 522)):
        times = torch.tensor([timestep])
        if pipeline.config.expand_timesteps:
            times = torch.tensor([[0.0 if image else timestep] * 2 + [float(timestep)] * 2])
        x = x - sigmas[step] * pipeline.transformer(x, times, text).sample
        if step < 2:
            noise = torch.randn(1, 2, 4, *x.shape[3:], generator=generator).permute(0, 2, 1, 3, 4)
            x = (1 - sigmas[step + 1]) * x + sigmas[step + 1] * noise
        if image:
            x[:, :, :1] = first
    video = pipeline.video_processor.postprocess_video(vae.decode(x / (1 / deviation) + mean).sample)[0]
    return np.round(255 * video).astype(np.uint8)


@pytest.mark.parametrize(("name", "has_image"), [("fastwan", False), ("fastwan_ti2v", False), ("fastwan_ti2v", True)])
def test_fastwan_equals_a_plain_loop(tmp_path_factory, tmp_path, name, has_image):
    model, image = tiny(tmp_path_factory, name), save_picture(tmp_path / "first.png") if has_image else None
    ours, case = Ours(model, "fastwan"), SMALL | {"num_inference_steps": 3, "image": image}
    ours.warm_up()
    frames = ours.frames(**case)
    pipeline = Stock(model, kind=diffusers.WanPipeline).pipeline
    assert levels_apart(frames, fastwan_loop(pipeline, case["prompt"], case["seed"], image)) == 0
    assert levels_apart(frames, ours.frames(**case | {"prompt": "a blue whale " * 20})) > 10
    for field, value in {"num_inference_steps": 4, "sampler": "euler", "flow_shift": 3}.items():
        with pytest.raises(RequestError, match=field):
            ours.jobs(**case | {field: value})


def test_either_experts_pool_may_have_no_step_of_its_own(tmp_path_factory):
    model = tiny(tmp_path_factory, "wan22")
    stock, ours = Stock(model), Ours(model, EXPERTS)
    for boundary, counts in {0.0: [4, 1], 0.8: [2, 2], 0.95: [1, 3], 1.0: [1, 4]}.items():
        case = GUIDED | {"num_frames": 1, "boundary_ratio": boundary}
        steps = list(ours.runner.run(ours.jobs(**case), START))
        assert [sum(stepped.stage_index == bound for stepped in steps) for bound in (1, 2)] == counts
        assert levels_apart(frames_of(steps), stock.frames(**case)) == 0


def stages_of(model, preset):
    return {pool.name: build_stages(pool.settings)[0].stage for pool in load_plan(preset, str(model)).pools}


@pytest.mark.parametrize(("pool", "other"), [("high_noise", "transformer_2"), ("low_noise", "transformer")])
def test_an_experts_pool_needs_only_its_own_weights(tmp_path_factory, tmp_path, pool, other):
    model = shutil.copytree(tiny(tmp_path_factory, "wan22"), tmp_path / "model")
    (model / other / "diffusion_pytorch_model.safetensors").unlink()
    stage = stages_of(model, EXPERTS)[pool]
    stage.load()
    assert other not in stage.components()
    assert 2 * stage.weight_bytes() == stages_of(model, "wan22_t2v")["denoiser"].weight_bytes()


def test_experts_in_the_wrong_place_are_refused(tmp_path_factory, wan21):
    with pytest.raises(FieldError, match="one transformer"):
        stages_of(wan21, EXPERTS)
    for expert, problem in (("low_noise", "must come right after"), ("high_noise", "must be followed by")):
        ours = Ours(tiny(tmp_path_factory, "wan22"), **{"stages.denoiser.options.expert": expert})
        with pytest.raises(PayloadError, match=problem):
            ours.frames(**SMALL)


def test_the_warm_up_runs_each_expert_for_one_step(tmp_path_factory):
    ours, calls = Ours(tiny(tmp_path_factory, "wan22")), []
    for name, expert in ours.stages["denoiser"]._experts.items():
        expert.model.register_forward_pre_hook(lambda *_, name=name: calls.append(name))
    ours.warm_up()
    assert calls == ["high_noise"] * 2 + ["low_noise"] * 2


@pytest.mark.parametrize(("name", "preset"), [("wan_i2v", "wan_i2v"), ("wan_ti2v", "wan_ti2v"), ("wan22_i2v", EXPERTS)])
def test_the_largest_outputs_just_fit_their_stated_sizes(tmp_path_factory, tmp_path, name, preset):
    ours = Ours(tiny(tmp_path_factory, name), preset)
    case = GUIDED | {"prompt": "a" * 600, "negative_prompt": "b" * 600, "size": "128x64", "num_frames": 9}
    for stepped in ours.runner.run(ours.jobs(**case, image=save_picture(tmp_path / "first.png")), START):
        stage = ours.runner.stages[stepped.stage_index].stage
        if stepped.last:
            size = lay_out(stepped.output)[0].nbytes
            assert size <= stage.output_size().bytes_for(128 * 64, 9) <= 1.1 * size


def test_the_encoder_holds_half_a_vae_and_cleans_it_after_a_failure(tmp_path_factory, tmp_path):
    ours = Ours(tiny(tmp_path_factory, "wan_i2v"), "wan_i2v")
    encoder = ours.stages["encoder"]
    vae = encoder._images._vae
    models = (encoder._model, vae, encoder._images._clip)
    assert vae.decoder is None
    assert encoder.weight_bytes() == sum(parameter.nbytes for model in models for parameter in model.parameters())

    def fail(*_):
        raise torch.OutOfMemoryError

    vae.quant_conv.register_forward_pre_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        ours.frames(**SMALL, image=save_picture(tmp_path / "first.png"))
    assert all(entry is None for entry in vae._enc_feat_map)


def test_the_fast_path_projects_the_image_once(tmp_path_factory, tmp_path):
    ours, calls = Ours(tiny(tmp_path_factory, "wan_i2v"), "wan_i2v", "fast"), []
    attention = ours.stages["denoiser"]._experts["high_noise"].model.blocks[0].attn2
    attention.add_k_proj.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].shape[1]))
    ours.frames(**GUIDED, image=save_picture(tmp_path / "first.png"))
    assert calls == [17]


def test_rules_follow_from_the_checkpoints_files(tmp_path_factory):
    def rules(name):
        return stages_of(tiny(tmp_path_factory, name), "wan_t2v")["denoiser"].rules()

    ti2v = rules("wan_ti2v")
    assert (ti2v.defaults.size, ti2v.defaults.num_frames, ti2v.defaults.fps) == ("1280x704", 121, 24)
    assert (ti2v.side_multiple, len(ti2v.tasks), ti2v.experts) == (32, 4, ())
    assert rules("wan_i2v").tasks == ("image-to-video", "image-to-image")
    assert rules("wan22").tasks == ("text-to-video", "text-to-image")
    assert (rules("wan22").experts, rules("wan22").defaults.boundary_ratio) == (("high_noise", "low_noise"), 0.875)
    assert (rules("fastwan_ti2v").fixed_steps, rules("fastwan_ti2v").defaults.fps) == (3, 24)


@pytest.mark.slow
def test_an_image_and_an_adapter_through_a_real_pool_for_each_expert(tmp_path_factory, tmp_path):
    model, image = tiny(tmp_path_factory, "wan22_i2v"), save_picture(tmp_path / "first.png")
    adapter, case = build_lora(tmp_path / "a.safetensors"), GUIDED | {"guidance_scale_2": 2.0}
    settings = {"numerics": "reference", "lora.adapters.a": str(adapter)}
    for pool in load_plan(EXPERTS).pools:
        settings |= {f"stages.{pool.name}.devices": "cpu", f"stages.{pool.name}.threads": 1}

    def through_pools():
        with stagepipe.Pipeline(EXPERTS, model=model, overrides=settings) as pipeline:
            lora = [{"name": "a", "scale": 0.7, "expert": "low_noise"}]
            return load_npy(pipeline.generate(**case, image=image.read_bytes(), lora=lora, output_format="npy").data)

    with ThreadPoolExecutor(1) as background:
        pooled, stock = background.submit(through_pools), Stock(model)
        base = stock.frames(**case, image=image)
        stock.pipeline.load_lora_weights(adapter, adapter_name="a", load_into_transformer_2=True)
        stock.pipeline.transformer_2.set_adapters("a", 0.7)
        expected = stock.frames(**case, image=image)
    assert levels_apart(expected, base) > 10, "the adapter must matter"
    assert levels_apart(pooled.result(), expected) == 0
