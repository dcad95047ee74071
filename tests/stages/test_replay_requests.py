"""What users send to a replayed pipeline: odd inputs, arguments that could do harm, and adapters."""

import numpy as np
import pytest
from PIL import Image

from stagepipe.errors import RequestError, StartupError
from tests.support import zoo
from tests.support.image_checkpoints import save_lora
from tests.support.stock import START, Ours, levels_apart
from tests.support.zoo import ZOO, images

JOB = {"prompt": "a red fox", "seed": 1, "size": "64x32", "num_inference_steps": 3}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    def ours(name, **overrides):
        folder = zoo.tiny(tmp_path_factory.getbasetemp() / "zoo", name)
        return Ours(folder, "diffusers", **zoo.overrides_for(name) | overrides)

    return ours


@pytest.fixture
def odd(tmp_path):
    """Its size is no multiple of anything, and one pixel is slightly transparent."""
    picture = zoo.inputs_for("sdxl_img2img")["image"].resize((203, 131)).convert("RGBA")
    picture.putpixel((0, 0), (0, 0, 0, 254))
    picture.save(tmp_path / "odd", "PNG")
    return tmp_path / "odd"


@pytest.mark.parametrize("name", ["z_image", pytest.param("flux", marks=pytest.mark.slow)])
def test_an_edit_takes_an_image_of_any_size(served, odd, tmp_path, name):
    ours = served(name)
    Image.new("1", (203, 131), 1).save(tmp_path / "mask", "PNG")
    Image.open(odd).convert("RGB").save(tmp_path / "opaque", "PNG")
    assert ours.frames(**JOB, image=tmp_path / "opaque").shape == (1, 32, 64, 3)
    assert ours.frames(**JOB, image=odd, mask=tmp_path / "mask").shape == (1, 32, 64, 3)


def test_a_controlnet_takes_one_control_image(served, odd, tmp_path):
    ours = served("sd15_controlnet")
    assert [mode.needs for mode in ours.admission.rules.modes] == [("image",)]
    whole, half = (ours.frames(**JOB, image=odd, extra_params={"controlnet_conditioning_scale": by}) for by in (1, 0.5))
    assert levels_apart(whole, ours.frames(**JOB, image=odd)) == 0 < levels_apart(whole, half)
    with pytest.raises(StartupError, match="needs control_image, which no request can give"):
        served("sd15_controlnet", pipeline="StableDiffusionControlNetImg2ImgPipeline")
    images._controlnet(count=2).save_pretrained(tmp_path / "two")
    with pytest.raises(StartupError, match="'controlnet' is several models"):
        Ours(tmp_path / "two", "diffusers")


@pytest.mark.parametrize(
    ("name", "extra", "cause"),
    [
        ("flux_kontext", {"max_area": 512 * 512}, "max_area: it may not exceed the area of `size`"),
        ("sd15_dpm", {"timesteps": [900, 700, 500, 300]}, "there are 4, so set num_inference_steps"),
        ("sd15_dpm", {"clip_skip": 99}, r"refuses this request.*\(check clip_skip\)"),
        ("helios", {"num_latent_frames_per_chunk": 10**6}, "the limit is .*defaults.extra_params can raise"),
    ],
)
def test_an_argument_cannot_get_past_the_limits_or_fail_the_stage(served, name, extra, cause):
    with pytest.raises(RequestError, match=cause):
        served(name).frames(**JOB, extra_params=extra)


@pytest.mark.parametrize(("name", "is_cached"), [("sd15_dpm", True), ("ideogram4", False)])
def test_a_prompt_is_cached_only_if_its_encoding_reads_nothing_else(served, name, is_cached):
    """Ideogram 4 pads the prompt to the picture's grid."""
    ours, cache = served(name), {}

    def made(size, cache):
        jobs = ours.jobs(**JOB | {"size": size})
        jobs[0].cache = lambda job, entry, make: cache[entry] if cache else cache.setdefault(entry, make())
        return list(ours.runner.run(jobs, START))[-1].output["media.frames"]

    made("64x32", cache)
    np.testing.assert_array_equal(made("32x64", cache), made("32x64", {}))
    assert bool(cache) == is_cached


def test_a_unets_adapter_may_have_stabilitys_names(served, tmp_path):
    query = "transformer_blocks_0_attn1_to_q"
    layers = {
        f"input_blocks_3_1_{query}": (f"down_blocks_1_attentions_0_{query}", 32),
        f"middle_block_1_{query}": (f"mid_block_attentions_0_{query}", 32),
        f"output_blocks_1_1_{query}": (f"up_blocks_0_attentions_1_{query}", 32),
        "middle_block_2_emb_layers_1": ("mid_block_resnets_1_time_emb_proj", 64),
        "output_blocks_0_0_emb_layers_1": ("up_blocks_0_resnets_0_time_emb_proj", 64),
    }
    spellings = {"stability": {name: one[1] for name, one in layers.items()}, "diffusers": dict(layers.values())}
    for spelling, widths in spellings.items():
        (tmp_path / spelling).mkdir()
        stems = {f"lora_unet_{name}": (inputs, 32) for name, inputs in widths.items()}
        save_lora(tmp_path / spelling / "a.safetensors", stems, "lora_down.weight", "lora_up.weight", alpha=4.0)
    ours = served("sdxl", **{f"lora.adapters.{name}": str(tmp_path / name / "a.safetensors") for name in spellings})
    first, second = (zoo.run(ours, JOB | ZOO["sdxl"].fields | {"lora": {"name": name}}, slice(0)) for name in spellings)
    assert (
        levels_apart(first.made, second.made) == 0 < levels_apart(first.made, ours.frames(**JOB | ZOO["sdxl"].fields))
    )
    assert first.warnings == []
