"""The replay stages against stock Diffusers, on pipelines of which the source knows nothing."""

import functools
import re
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch

import stagepipe
from stagepipe.config.plan import load_plan
from stagepipe.errors import PayloadError, RequestError, StartupError
from stagepipe.payload.packing import lay_out
from stagepipe.protocol.inputs import IMAGE_NAMES
from stagepipe.stages.replay import codec
from stagepipe.testing import check_stage
from stagepipe.worker.stage_runner import build_stages, describe
from tests.support import zoo
from tests.support.checkpoints import edit_json
from tests.support.families import check_family, read_npy
from tests.support.omni_stock import assert_weights_are_foretold
from tests.support.stock import START, Ours, levels_apart
from tests.support.zoo import ZOO

UNNAMED = {
    "sdxl": "StableDiffusion|SDXL",
    "sdxl_img2img": "StableDiffusion|SDXL",
    "sdxl_inpaint": "StableDiffusion|SDXL",
    "sd3": "StableDiffusion|SD3",
    "flux_kontext": "Kontext",
    "flux2_klein": "Klein",
    "sana": "SanaPipeline|SanaTransformer",
    "hunyuan_video15": "Hunyuan",
    "cogvideox": "CogVideo",
    "wan_vace": "VACE",
    "wan_v2v": "WanVideoToVideo",
}
"""Cases for which the source has no hint of their own, and the names that it would have for them."""
IN_POOLS = (*UNNAMED, "flux_fill", "flux2", "qwen_image_edit", "qwen_image_edit_plus", "wan_first_last", "helios")
QUICK = ("sdxl_inpaint", "sd15_ancestral", "sd15_heun", "flux2", "wan_vace", "helios", "stable_audio_open")
JOB = {"prompt": "a red fox", "seed": 1}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return lambda name: zoo.tiny(tmp_path_factory.getbasetemp() / "zoo", name)


def served(models, name, **overrides):
    return Ours(models(name), "diffusers", **zoo.overrides_for(name) | overrides)


def fields_of(name, folder):
    """With the inputs as bytes, as a client has them."""
    files = {kind: path.read_bytes() for kind, path in zoo.files_for(name, folder).items()}
    images = [files.pop(kind) for kind in IMAGE_NAMES if kind in files]
    return ZOO[name].fields | files | ({"image": images} if images else {})


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in ZOO if "qwen" not in name],
)
def test_a_job_equals_stock_from_whichever_step_it_is_resumed(models, tmp_path, name):
    ours, expected = served(models, name), zoo.stock(models(name), name, **JOB)
    ours.warm_up()
    run = zoo.run(ours, JOB | ZOO[name].fields | zoo.files_for(name, tmp_path))
    assert len(run.resumed) >= 3 and run.warnings == [] and run.has_short_tape
    for made in (run.made, *run.resumed):
        np.testing.assert_array_equal(made, expected)
    assert_weights_are_foretold(ours)


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_POOLS)
def test_real_pools_equal_stock_whatever_interrupts_them(models, tmp_path, name):
    def stock(prompt, seed, **fields):
        return zoo.stock(models(name), name, prompt, seed)

    def read(result):
        return read_npy(result) if "num_frames" in ZOO[name].fields else read_npy(result)[None]

    inputs, others, usual = zoo.inputs_for(name), zoo.inputs_for(name, 1), stock(**JOB)
    for kind in inputs:
        changed = zoo.stock(models(name), name, **JOB, inputs=inputs | {kind: others[kind]})
        assert levels_apart(changed, usual) > 2, f"the {kind} must matter"
    case = JOB | fields_of(name, tmp_path) | {"output_format": "npy"}
    steps = {"helios": 8}.get(name, 4)
    check_family(tmp_path, "diffusers", models(name), stock, case, (), read, zoo.overrides_for(name), steps=steps)


def test_a_slot_that_was_sized_for_latents_still_holds_a_tape(models):
    def slot_bytes(overrides):
        denoiser = load_plan("diffusers", str(models("sana")), overrides).pools[1]
        return describe(build_stages(denoiser.settings)).slot_bytes

    assert slot_bytes({"stages.decoder.input.max_bytes": 4096}) == slot_bytes({}) > 4096
    assert slot_bytes({"stages.decoder.input.max_bytes": 2**36}) == 2**36


def test_the_source_does_not_name_these_families():
    source = "\n".join(path.read_text() for path in Path(stagepipe.__file__).parent.rglob("*.py"))
    assert "Helios" in source and len(UNNAMED) >= 10
    assert re.findall("|".join(UNNAMED.values()), source) == []


@pytest.mark.parametrize("stage", ["encoder", "denoiser", "decoder"])
@pytest.mark.parametrize("name", ["sana", pytest.param("sdxl_inpaint", marks=pytest.mark.slow)])
def test_every_stage_passes_the_public_check(models, tmp_path, name, stage):
    fields, overrides = fields_of(name, tmp_path), zoo.overrides_for(name)
    checked = check_stage("diffusers", stage, model=models(name), overrides=overrides, **fields)
    assert checked == ((4, 3) if stage == "denoiser" else (1, 0))


@pytest.mark.parametrize("name", ["sana", "sd15_ancestral"])
def test_a_checkpoint_does_not_grow_with_the_steps_taken(models, name):
    ours = served(models, name)
    jobs = ours.jobs(**JOB | ZOO[name].fields | {"num_inference_steps": 16})
    steps = (step for step in ours.runner.run(jobs, START) if step.stage_index == 1 and not step.last)
    sizes = [lay_out(ours.runner.resume_point_after(jobs, step).values)[0].nbytes for step in steps]
    assert len(sizes) == 15 and len(set(sizes[3:])) == 1


def test_a_loop_that_carries_state_of_its_own_keeps_the_whole_tape(models, monkeypatch):
    """The pipeline adds up all of its passes, as guidance with momentum does."""
    pipeline = diffusers.SanaPipeline
    plain_call = pipeline.__call__

    def call_with_momentum(self, *args, **kwargs):
        total, scheduler = 0, self.scheduler
        plain_step = scheduler.step

        def step(prediction, *rest, **options):
            nonlocal total
            total = 0.5 * total + prediction
            return plain_step(total, *rest, **options)

        scheduler.step = functools.wraps(plain_step)(step)
        return plain_call(self, *args, **kwargs)

    monkeypatch.setattr(pipeline, "__call__", functools.wraps(plain_call)(call_with_momentum))
    run = zoo.run(served(models, "sana"), JOB | ZOO["sana"].fields | {"num_inference_steps": 6})
    assert not run.has_short_tape
    for made in (run.made, *run.resumed):
        np.testing.assert_array_equal(made, zoo.stock(models("sana"), "sana", **JOB, num_inference_steps=6))


def test_each_pool_needs_only_its_own_weights(models, tmp_path):
    """Each gets a copy of the checkpoint from which the others' are gone."""
    own = {"encoder": {"text_encoder", "text_encoder_2", "vae"}, "denoiser": {"unet"}, "decoder": {"vae"}}
    for index, (pool, kept) in enumerate(own.items()):
        folder = shutil.copytree(models("sdxl"), tmp_path / pool)
        for file in folder.glob("*/*.safetensors"):
            if file.parent.name not in kept:
                file.unlink()
        (bound,) = build_stages(load_plan("diffusers", str(folder)).pools[index].settings)
        bound.stage.load()
        assert set(bound.stage.components()) & set().union(*own.values()) == kept
        for name, model in bound.stage.models.models.items():
            largest = max(weight.untyped_storage().nbytes() for weight in model.parameters())
            assert (largest > 8) == (name in kept), (pool, name)


def test_requests_are_held_to_the_pipelines_signature(models, tmp_path):
    ours, files = served(models, "sdxl"), zoo.files_for("sdxl_inpaint", tmp_path)
    case = JOB | ZOO["sdxl"].fields
    plain = ours.frames(**case)
    for extra in ({"original_size": [512, 512]}, {"original_size": "[512, 512]"}, {"prompt_2": "123"}):
        changes = {"original_size": (512, 512)} if "original_size" in extra else extra
        expected = zoo.stock(models("sdxl"), "sdxl", **JOB, **changes)
        assert levels_apart(ours.frames(**case, extra_params=extra), expected) == 0 < levels_apart(expected, plain)
    for fields, cause in (
        ({"extra_params": {"original_size": "[512,"}}, "original_size: expected a JSON value"),
        ({"extra_params": {"latents": [1]}}, "no argument 'latents'"),
        ({"mask": files["mask"]}, "needs a reference image"),
        ({"last_frame": files["image"]}, "last_frame"),
        ({"image": files["image"], "strength": 0.1}, "strength: 0.1 of 4 steps is less than one"),
    ):
        with pytest.raises(RequestError, match=cause):
            ours.frames(**case | fields)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"_class_name": "SanaPipelin"}, "has no pipeline class 'SanaPipelin'.*never run.*SanaPipeline"),
        ({"_class_name": "DiTPipeline"}, "needs class_labels, which no request can give"),
        ({"transformer": ["my_code", "Model"]}, "must name a Diffusers or Transformers class"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_reason(models, tmp_path, change, cause):
    folder = shutil.copytree(models("sana"), tmp_path / "model")
    edit_json(folder / "model_index.json", **change)
    with pytest.raises(StartupError, match=cause):
        Ours(folder, "diffusers")


@pytest.mark.parametrize("named", [("os", "system"), ("diffusers", "DiffusionPipeline"), ("transformers.utils", "os")])
def test_a_tape_can_build_only_the_libraries_data_classes(named):
    with pytest.raises(PayloadError, match="no output class"):
        codec.decode(("object", *named), torch.device("cpu"), {})
