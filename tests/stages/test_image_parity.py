"""FLUX.1, Qwen-Image and Z-Image against stock Diffusers."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.families import check_family, read_npy
from tests.support.image_checkpoints import PRESETS, StockImages, save_lora, tiny_images
from tests.support.stock import START, Ours, frames_of, levels_apart

CASE = {"prompt": "a red fox", "seed": 1, "size": "48x32", "num_inference_steps": 4, "output_format": "npy"}
LONG = CASE | {"prompt": "a {yellow} triangle, déjà vu " * 50, "num_inference_steps": 7, "size": "16x80"}
GUIDED = {
    "flux_dev": [{"guidance_scale": 1.5}, {"true_cfg_scale": 2.5, "negative_prompt": "green"}],
    "flux_schnell": [{"guidance_scale": 0.0, "flow_shift": 2.0}, {"true_cfg_scale": 2.5}],
    "qwen_image": [{"true_cfg_scale": 1.0}, {"true_cfg_scale": 2.5, "negative_prompt": "green"}],
    "z_image": [{"guidance_scale": 0.5, "flow_shift": 6.0}, {"guidance_scale": 4.0, "negative_prompt": "green"}],
}
SQUARE = (32, 32)

pytestmark = pytest.mark.filterwarnings("ignore:Already found a `peft_config`")


def cases_of(name):
    return [CASE, LONG, *(CASE | {"seed": 2**64 - 1} | fields for fields in GUIDED[name])]


@pytest.mark.parametrize("name", ["flux_dev", "qwen_image", "z_image"])
@pytest.mark.slow
def test_pools_equal_stock_and_survive_interruptions(tmp_path_factory, tmp_path, name):
    model = tiny_images(tmp_path_factory, name)
    stock = StockImages(model, name)

    def read(result):
        return read_npy(result)[None]

    async def has_previews_and_remembers_prompts(pools):
        case = CASE | GUIDED[name][1] | {"prompt": "a new prompt"}
        *events, first = [event async for event in pools.stream(**case)]
        assert {(event.output.width, event.output.height) for event in events if event.type == "preview"} == {(6, 4)}
        second = await pools.generate(**case)
        assert first.result.stage_durations["encoder"] > 0 == second.stage_durations["encoder"]
        assert second.data == first.result.data
        picture = await pools.generate(**case | {"output_format": None})
        assert (
            picture.format == "png"
            and levels_apart(np.array(Image.open(io.BytesIO(picture.data))), stock(**case)[0]) == 0
        )

    more = cases_of(name)[1:]
    check_family(tmp_path, PRESETS[name], model, stock, CASE, more, read, then=has_previews_and_remembers_prompts)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PRESETS)
def test_reference_equals_stock(tmp_path_factory, name, dtype):
    model = tiny_images(tmp_path_factory, name)
    stock = StockImages(model, name, getattr(torch, dtype))
    ours = Ours(model, PRESETS[name], dtype=dtype)
    expected = [stock(**case) for case in cases_of(name)]
    assert levels_apart(expected[0], stock(**CASE | {"prompt": "a blue owl"})) > 5, "the prompt must matter"
    assert levels_apart(expected[2], expected[3]) > 5, "the guidance must matter"
    assert [
        levels_apart(ours.frames(**case), wanted) for case, wanted in zip(cases_of(name), expected, strict=True)
    ] == [0] * 4


@pytest.mark.slow
def test_fast_changes_only_the_rounding(tmp_path_factory):
    model = tiny_images(tmp_path_factory, "z_image")
    stock, ours = StockImages(model, "z_image"), Ours(model, "z_image", numerics="fast")
    assert max(levels_apart(ours.frames(**case), stock(**case)) for case in cases_of("z_image")) <= 2


def adapters_for(name, folder):
    """One file in each of the key formats that people share."""
    kohya = {"down": "lora_down.weight", "up": "lora_up.weight", "alpha": 3.0}
    block = {"z_image": "layers.0.attention"}.get(name, "transformer_blocks.0.attn")
    own = {f"transformer.{block}.{layer}": SQUARE for layer in ("to_q", "to_v", "to_out.0")}
    files = {"diffusers": save_lora(folder / "diffusers.safetensors", own)}
    if name == "flux_dev":
        clip = {f"lora_te1_text_model_encoder_layers_0_self_attn_{layer}_proj": SQUARE for layer in ("q", "v", "out")}
        original = {"lora_unet_double_blocks_0_img_attn_proj": SQUARE}
        files["alphas"] = save_lora(folder / "alphas.safetensors", own, alpha=3.0)
        files["kohya"] = save_lora(folder / "kohya.safetensors", original | clip, **kohya)
    else:
        original = {key.replace("transformer.", "diffusion_model.", 1): SQUARE for key in own}
        files["kohya"] = save_lora(folder / "kohya.safetensors", original, **kohya)
    return files


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["flux_dev", "qwen_image", "z_image"])
@pytest.mark.slow
def test_adapters_alone_and_together_equal_stock(tmp_path_factory, tmp_path, name, dtype):
    model, files = tiny_images(tmp_path_factory, name), adapters_for(name, tmp_path)
    listed = {f"lora.adapters.{adapter}": str(path) for adapter, path in files.items()}
    stock, ours = StockImages(model, name, getattr(torch, dtype)), Ours(model, PRESETS[name], dtype=dtype, **listed)
    case = CASE | GUIDED[name][1] | {"num_inference_steps": 2}
    base = stock(**case)
    for adapter, path in files.items():
        stock.pipeline.load_lora_weights(path, adapter_name=adapter)
    if name == "flux_dev":
        assert "kohya" in stock.pipeline.get_list_adapters()["text_encoder"]
    for scales in [*({adapter: 0.7} for adapter in files), {"diffusers": -0.4, "kohya": 1.0}]:
        stock.pipeline.set_adapters(list(scales), list(scales.values()))
        expected = stock(**case)
        assert levels_apart(expected, base) > 5, "the adapter must matter"
        jobs = ours.jobs(**case, lora=[{"name": adapter, "scale": scale} for adapter, scale in scales.items()])
        assert levels_apart(frames_of(ours.runner.run(jobs, START)), expected) == 0, scales
        assert jobs[0].warnings == []
    assert levels_apart(ours.frames(**case), base) == 0
