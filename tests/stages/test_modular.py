"""The replay stages against stock Modular Diffusers, on checkpoints that have no model_index.json."""

import functools
import io
import logging
import shutil

import av
import numpy as np
import pytest

from stagepipe.config.models import preset_for
from stagepipe.errors import JobError, RequestError, StartupError
from stagepipe.stages.replay import codec
from stagepipe.testing import check_stage
from tests.support import zoo
from tests.support.checkpoints import WIDTH, edit_json
from tests.support.families import check_family, read_npy
from tests.support.omni_stock import TappedLongClipDecoder, assert_weights_are_foretold
from tests.support.stock import START, Ours, levels_apart
from tests.support.zoo import modular

JOB = {"prompt": "a red fox", "seed": 1, "size": "64x32", "num_inference_steps": 5}
GUIDED = JOB | {"negative_prompt": "dark", "guidance_scale": 3.0}
CASES = {
    "h3": ("h3", JOB | {"num_frames": 124}, ()),
    "h3 wider than a tile": ("h3", JOB | {"size": "288x32"}, ()),
    "h3 first frame": ("h3", JOB, ("image",)),
    "h3 first and last frame": ("h3", JOB, ("image", "last_frame")),
    "flux": ("flux", JOB | {"guidance_scale": 2.0}, ()),
    "flux image to image": ("flux", JOB | {"strength": 0.8}, ("image",)),
    "wan": ("wan", GUIDED | {"num_frames": 5}, ()),
    "sdxl": ("sdxl", JOB, ()),
    "sdxl inpainting": ("sdxl", GUIDED | {"strength": 0.8}, ("image", "mask")),
}
QUICK = ("h3 first and last frame", "wan")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.partial(modular.tiny, tmp_path_factory.getbasetemp() / "modular")


@pytest.fixture(scope="module")
def served(models):
    @functools.cache
    def ours(name):
        stages = Ours(models(name), preset_for(str(models(name)), None))
        stages.warm_up()
        return stages

    return ours


def media_of(step):
    return tuple(step.output[key].numpy() for key in ("media.frames", "media.audio") if key in step.output)


@pytest.mark.parametrize("case", [one if one in QUICK else pytest.param(one, marks=pytest.mark.slow) for one in CASES])
def test_a_job_equals_stock_from_whichever_step_it_is_resumed(models, served, tmp_path, case):
    name, fields, kinds = CASES[case]
    inputs = {kind: modular.picture(kind, fields["size"]) for kind in kinds}
    expected = modular.stock(models(name), **fields | inputs)
    others = [{kind: modular.picture(kind, fields["size"], 1)} for kind in kinds]
    for change in ({"seed": 2}, {"prompt": "something else altogether"}, *others):
        changed = modular.stock(models(name), **fields | inputs | change)
        assert levels_apart(changed[0], expected[0]) > 2, f"the {change} must matter"
        assert not any(map(np.array_equal, changed, expected))
    for kind, picture in inputs.items():
        picture.save(tmp_path / kind, "PNG")
    run = zoo.run(served(name), fields | {kind: tmp_path / kind for kind in kinds}, made_by=media_of)
    assert len(run.resumed) >= 3 and run.warnings == [] and run.has_short_tape
    assert len(expected) == (2 if name == "h3" else 1)
    for made in (run.made, *run.resumed):
        np.testing.assert_equal(made, expected)
    assert_weights_are_foretold(served(name))


@pytest.mark.slow
def test_real_pools_equal_stock_whatever_interrupts_them(models, tmp_path):
    def stock(**fields):
        frames, sound = modular.stock(models("h3"), **fields)
        return frames, sound[:, :: TappedLongClipDecoder.stride]

    def read(result):
        return read_npy(result), np.array(result.action.data, np.float32)

    async def then(pools):
        result = await pools.generate(**JOB | {"seed": 3, "seconds": 5})
        assert result.stage_durations["encoder"] == 0, "the prompt was in the cache"
        assert result.warnings == ("num_frames 120 was changed to 124 by the pipeline",)
        with av.open(io.BytesIO(result.data)) as clip:
            video, audio = clip.streams
            assert (video.frames, video.average_rate, audio.rate, audio.channels) == (124, 24, 8000, 2)
        with pytest.raises(JobError, match="refused the job: fps: this model makes its sound for 24"):
            await pools.generate(**JOB, fps=16)

    tap = {"stages.decoder.uses": "tests.support.omni_stock:TappedLongClipDecoder"}
    case = JOB | {"output_format": "npy"}
    check_family(tmp_path, "diffusers", models("h3"), stock, case, (), read, tap, then, steps=4)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["encoder", "denoiser", "decoder"])
def test_every_stage_passes_the_public_check(models, stage):
    assert check_stage("diffusers", stage, model=models("h3"), **JOB) == ((4, 3) if stage == "denoiser" else (1, 0))


def test_the_tape_holds_the_one_layer_that_is_read(served):
    encoded = next(served("h3").runner.run(served("h3").jobs(**JOB), START)).output
    (embeddings,) = (tensor for tensor in codec.tensors_in(encoded["cache.tape"][1]) if tensor.is_floating_point())
    assert embeddings.shape == (1, len(JOB["prompt"]), WIDTH)


def test_a_pool_never_runs_a_part_of_another_pools_model(served, monkeypatch):
    """H3's blocks call `text_encoder.model`, which at its real size would take a dry run very long."""
    ours = served("h3")
    denoiser, job = ours.stages["denoiser"], ours.jobs(**JOB)[1]
    monkeypatch.setattr(denoiser.models.models["text_encoder"].model, "language_model", None)
    denoiser.run_dry(job)
    assert denoiser.models.meta_twin("text_encoder").device.type == "meta"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"num_frames": 100}, "ask for 108 or more frames"),
        ({"fps": 16}, "fps: this model makes its sound for 24"),
        ({"num_inference_steps": 1}, "num_inference_steps: this model needs 2"),
        ({"extra_params": {"references": []}}, "no argument 'references'"),
    ],
)
def test_requests_are_held_to_the_blocks(served, caplog, fields, cause):
    with pytest.raises(RequestError, match=cause):
        served("h3").frames(**JOB | fields)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"_blocks_class_name": "MyBlocks"}, "has no blocks class 'MyBlocks'.*never run"),
        ({"_class_name": "ModularPipeline", "_blocks_class_name": "SequentialPipelineBlocks"}, "no blocks of its own"),
        ({"_class_name": "MiniMaxMusic3ModularPipeline", "_blocks_class_name": None}, "needs lyrics, which no request"),
        ({"vae": [None, None, {"type_hint": ["diffusers", "AutoencoderKLWan"]}]}, "needs vae, for which .* no source"),
        ({"vae": [None, None, {"type_hint": ["my_code", "V"], "repo": "a/b", "subfolder": "vae"}]}, "must name a Diff"),
        ({"vae": [None, None, {"repo": "a/b", "subfolder": "vae"}]}, "must name the class of 'vae' itself"),
        ({"vae": ["diffusers", "AutoencoderKLWan", {"repo": "a/b"}]}, "takes 'vae' from a/b, but.*save_pretrained"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_reason(models, tmp_path, change, cause):
    folder = shutil.copytree(models("wan"), tmp_path / "model")
    edit_json(folder / "modular_model_index.json", **change)
    with pytest.raises(StartupError, match=cause):
        Ours(folder, "diffusers")
