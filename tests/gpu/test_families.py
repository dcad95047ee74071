"""Every other family's stages on a card, against stock Diffusers on the same card."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from tests.gpu.rounding import assert_rounds_no_worse
from tests.support import zoo
from tests.support.image_checkpoints import PRESETS, StockImages, tiny_images
from tests.support.omni_checkpoints import tiny
from tests.support.omni_stock import StockOmni, made_by
from tests.support.stock import Ours, levels_apart

CASE = {"prompt": "a red fox", "seed": 1, "num_inference_steps": 2, "output_format": "npy"}
GUIDED = {
    "flux_dev": {"true_cfg_scale": 2.5, "negative_prompt": "green"},
    "flux_schnell": {"guidance_scale": 0.0, "flow_shift": 2.0},
    "qwen_image": {"true_cfg_scale": 2.5, "negative_prompt": "green"},
    "z_image": {"guidance_scale": 4.0, "negative_prompt": "green"},
}


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "bfloat16"])
@pytest.mark.parametrize("name", PRESETS)
def test_images_equal_stock(gpu, tmp_path_factory, name, dtype):
    model, case = tiny_images(tmp_path_factory, name), CASE | GUIDED[name] | {"size": "48x32"}
    stock = StockImages(model, name, getattr(torch, dtype), gpu)
    ours = Ours(model, PRESETS[name], dtype=dtype, device=gpu)
    cases = [case, case | {"prompt": "a {yellow} triangle, déjà vu " * 50}]
    expected = [stock(**fields) for fields in cases]
    assert levels_apart(*expected) > 5, "the prompt must matter"
    np.testing.assert_equal([ours.frames(**fields) for fields in cases], expected)


@pytest.mark.parametrize("name", ["flux_schnell", "qwen_image", "z_image"])
def test_what_ships_is_as_close_to_float32_as_stock_in_bfloat16_is(gpu, tmp_path_factory, name):
    model = tiny_images(tmp_path_factory, name)
    ours = Ours(model, PRESETS[name], numerics="fast", dtype="auto", device=gpu)
    rounded, exact = StockImages(model, name, torch.bfloat16, gpu), StockImages(model, name)
    assert_rounds_no_worse(ours.frames, rounded, exact, CASE | GUIDED[name] | {"size": "48x32"})


def test_stable_audio_equals_stock(gpu, tmp_path_factory, monkeypatch):
    folder = tiny(tmp_path_factory, "stable_audio")
    ours, stock = Ours(folder, "stable_audio", dtype="float16", device=gpu), StockOmni(folder, torch.float16, gpu)
    ours.warm_up()
    guided = CASE | {"audio_length": 0.5, "guidance_scale": 4.0, "negative_prompt": "hiss"}
    cut_short = CASE | {"audio_length": 0.01, "num_inference_steps": 1, "prompt": "long " * 99}
    made = [made_by(ours, "media.audio", **case)[0] for case in (guided, cut_short)]
    # To word its warning about a long prompt, stock compares tokens on the card with tokens on the host.
    monkeypatch.setattr(torch, "equal", lambda one, other: one.tolist() == other.tolist())
    np.testing.assert_equal(made, [stock.sound(**case) for case in (guided, cut_short)])


def test_ltx2_equals_stock(gpu, tmp_path_factory):
    folder = tiny(tmp_path_factory, "ltx23")
    case = CASE | {"size": "96x64", "num_frames": 9, "negative_prompt": "blurry", "extra_params": {"stg_block": 1}}
    ours = Ours(folder, "ltx2", dtype="bfloat16", device=gpu)
    ours.warm_up()
    expected = StockOmni(folder, torch.bfloat16, gpu).clip(**case)
    np.testing.assert_equal(made_by(ours, "media.frames", "media.audio", **case)[:2], expected)


def test_cosmos_equals_stock(gpu, tmp_path_factory, tmp_path):
    folder = tiny(tmp_path_factory, "cosmos")
    colours = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 10, 3), np.uint8))
    colours.resize((80, 48)).save(picture := io.BytesIO(), "png")
    (tmp_path / "image").write_bytes(picture.getvalue())
    case = CASE | {"size": "80x48", "num_frames": 5, "negative_prompt": "drop it"}
    case |= {"extra_params": {"resolution_tier": 256}}
    ours = Ours(folder, "cosmos_policy", dtype="bfloat16", device=gpu)
    expected = StockOmni(folder, torch.bfloat16, gpu).policy(picture.getvalue(), **case)
    np.testing.assert_equal(made_by(ours, "media.frames", "action", image=tmp_path / "image", **case)[:2], expected)


@pytest.mark.parametrize(("name", "dtype"), [("sdxl_inpaint", "float16"), ("sd3", "bfloat16"), ("wan_vace", "float32")])
def test_other_pipelines_equal_stock_and_resume(gpu, tmp_path_factory, tmp_path, name, dtype):
    """In float16, SDXL raises its VAE's precision for each call."""
    folder, job = zoo.tiny(tmp_path_factory.getbasetemp() / "zoo", name), {"prompt": "a red fox", "seed": 1}
    ours = Ours(folder, "diffusers", dtype=dtype, device=gpu, **zoo.overrides_for(name))
    ours.warm_up()
    run = zoo.run(ours, job | zoo.ZOO[name].fields | zoo.files_for(name, tmp_path), slice(-1, None))
    expected = zoo.stock(folder, name, **job, dtype=getattr(torch, dtype), device=gpu)
    np.testing.assert_equal([run.made, *run.resumed], [expected] * 2)
