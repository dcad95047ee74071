"""What the image families do besides matching stock: sizes, refusals, previews, tiles and the prompt cache."""

import json
import shutil

import pytest
import torch

from stagepipe.config.plan import load_plan
from stagepipe.errors import RequestError
from stagepipe.payload.flat import flatten
from stagepipe.payload.packing import lay_out
from stagepipe.testing import check_stage
from stagepipe.worker.stage_runner import ResumePoint, build_stages
from tests.support.image_checkpoints import PRESETS, StockImages, save_lora, tiny_images
from tests.support.omni_stock import assert_weights_are_foretold
from tests.support.stock import START, Ours, frames_of, levels_apart

CASE = {"prompt": "a red fox", "seed": 1, "size": "64x96", "num_inference_steps": 3}
GUIDED = {"flux_dev": {"true_cfg_scale": 2}, "qwen_image": {}, "z_image": {"guidance_scale": 0.5}}
NAMES = list(GUIDED)


@pytest.fixture(scope="module", params=NAMES)
def family(request, tmp_path_factory):
    model = tiny_images(tmp_path_factory, request.param)
    ours = Ours(model, PRESETS[request.param])
    ours.warm_up()
    ours.name, ours.model, ours.case = request.param, model, CASE | GUIDED[request.param]
    return ours


def links_of(preset, model, **overrides):
    return {pool.name: build_stages(pool.settings) for pool in load_plan(preset, str(model), overrides).pools}


def test_a_job_goes_on_from_any_step_and_previews_change_nothing(family):
    expected, saved, previews = family.frames(**family.case), [], []
    jobs, steps = family.jobs(**family.case), []
    for stepped in family.runner.run(jobs, START):
        steps.append(stepped)
        if stepped.stage_index == 1 and not stepped.last:
            saved.append(ResumePoint(1, stepped.step, flatten(stepped.state)))
            previews.append(family.runner.preview(jobs, stepped))
    assert levels_apart(frames_of(steps), expected) == 0
    assert [levels_apart(frames_of(family.runner.run(family.jobs(**family.case), at)), expected) for at in saved] == [
        0,
        0,
    ]
    assert [(preview.shape, preview.dtype) for preview in previews] == [((12, 8, 3), torch.uint8)] * 2
    assert not torch.equal(*previews)


def test_the_longest_prompts_are_cut_with_a_warning_and_fit_their_buffers(family):
    jobs = family.jobs(**family.case | {"prompt": "fox " * 400, "negative_prompt": "owl " * 400})
    outputs = [stepped.output for stepped in family.runner.run(jobs, START) if stepped.output]
    assert jobs[0].warnings == [f"{field} was cut to the model's 512 tokens" for field in ("prompt", "negative_prompt")]
    for stage, output in zip(family.stages.values(), outputs, strict=True):
        allowed = stage.output_size().bytes_of(jobs[0].request)
        assert lay_out(output)[0].nbytes <= allowed
    rules = family.stages["encoder"].cache_rules()
    assert {key for key in outputs[0] if not key.startswith(("meta.", "request_id"))} == rules.entries.keys()
    assert all(lay_out({name: outputs[0][name]})[0].nbytes <= entry.max_bytes for name, entry in rules.entries.items())


def test_weight_bytes_are_those_that_were_loaded(family):
    assert_weights_are_foretold(family)


def test_a_job_that_ran_out_of_memory_is_decoded_in_tiles_as_stock_would(family):
    stock, whole = StockImages(family.model, family.name), family.frames(**family.case)
    vae = stock.pipeline.vae
    if family.name == "qwen_image":
        vae.enable_tiling(32, 32, 24, 24)
    else:
        vae.use_tiling, vae.tile_sample_min_size, vae.tile_latent_min_size = True, 32, 4
    jobs = family.jobs(**family.case)
    jobs[2].low_memory = True
    tiled = frames_of(family.runner.run(jobs, START))
    assert levels_apart(tiled, stock(**family.case)) == 0 < levels_apart(tiled, whole)
    assert jobs[0].warnings == [
        "the VAE ran out of memory, so the image was decoded in tiles, which changes it slightly"
    ]
    assert levels_apart(family.frames(**family.case), whole) == 0


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["encoder", "denoiser", "decoder"])
def test_every_stage_passes_the_public_check(family, stage):
    check_stage(PRESETS[family.name], stage, model=family.model, **family.case)


def test_a_video_is_refused(family):
    with pytest.raises(RequestError, match="image"):
        family.jobs(**CASE, modality="video")


def test_the_generic_stages_keep_the_pipelines_own_defaults(tmp_path_factory):
    """Those of the families' own presets are 4 steps, and guidance against a blank."""
    assert (
        Ours(tiny_images(tmp_path_factory, "flux_schnell"), "diffusers").admission.default_job.num_inference_steps == 28
    )
    model = tiny_images(tmp_path_factory, "qwen_image")
    unguided = StockImages(model, "qwen_image")(**CASE, true_cfg_scale=1.0)
    assert levels_apart(Ours(model, "diffusers").frames(**CASE), unguided) == 0


def test_qwen_image_takes_guidance_scale_as_its_own_scale(tmp_path_factory):
    ours = Ours(tiny_images(tmp_path_factory, "qwen_image"), "qwen_image")
    frames = ours.frames(**CASE, guidance_scale=2)
    assert levels_apart(frames, ours.frames(**CASE, true_cfg_scale=2)) == 0 < levels_apart(frames, ours.frames(**CASE))


def test_schnell_has_defaults_of_its_own_and_says_that_it_ignores_guidance(tmp_path_factory):
    ours = Ours(tiny_images(tmp_path_factory, "flux_schnell"), "flux")
    assert ours.admission.defaults.items() >= {"num_inference_steps": 4, "guidance_scale": 0}.items()
    jobs = ours.jobs(**CASE, guidance_scale=3.5)
    assert levels_apart(frames_of(ours.runner.run(jobs, START)), ours.frames(**CASE)) == 0
    assert [warning.split(" because")[0] for warning in jobs[0].warnings] == ["guidance_scale was ignored"]


def test_flux_keeps_no_embedding_that_an_adapter_may_have_changed(tmp_path_factory, tmp_path):
    adapter = save_lora(tmp_path / "a.safetensors", {"transformer.transformer_blocks.0.attn.to_q": (32, 32)})
    ours, asked = Ours(tiny_images(tmp_path_factory, "flux_dev"), "flux", **{"lora.adapters.a": str(adapter)}), []
    for fields in ({}, {"lora": {"name": "a"}}):
        jobs = ours.jobs(**CASE, **fields)
        jobs[0].cache = lambda job, name, make: asked.append((name, job.request.loras)) or make()
        next(ours.runner.run(jobs, START))
    assert asked == [("cache.tape", ())]


@pytest.mark.parametrize(("name", "parameters"), {"flux_dev": 11.9e9, "qwen_image": 20.4e9, "z_image": 6.15e9}.items())
def test_weights_at_the_real_shapes(tmp_path_factory, tmp_path, name, parameters):
    """Diffusers' defaults for each transformer are the published model's."""
    model = shutil.copytree(tiny_images(tmp_path_factory, name), tmp_path / "model")
    (model / "transformer/config.json").write_text(json.dumps({"guidance_embeds": True} if name == "flux_dev" else {}))
    stage = links_of(PRESETS[name], model)["denoiser"][0].stage
    assert stage.models.dtype == torch.bfloat16
    assert stage.weight_bytes() == pytest.approx(2 * parameters, rel=0.01)
