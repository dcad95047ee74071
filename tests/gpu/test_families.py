"""Every other family's stages on a card, against stock Diffusers on the same card."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.image_checkpoints import PRESETS, StockImages, tiny_images
from tests.support.omni_checkpoints import tiny
from tests.support.omni_stock import StockOmni, made_by
from tests.support.stock import Ours, levels_apart

pytestmark = pytest.mark.gpu

CASE = {"prompt": "a red fox", "seed": 1, "num_inference_steps": 2, "output_format": "npy"}
GUIDED = {
    "flux_dev": {"true_cfg_scale": 2.5, "negative_prompt": "green"},
    "flux_schnell": {"guidance_scale": 0.0, "flow_shift": 2.0},
    "qwen_image": {"true_cfg_scale": 2.5, "negative_prompt": "green"},
    "z_image": {"guidance_scale": 4.0, "negative_prompt": "green"},
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", PRESETS)
def test_images_equal_stock(tmp_path_factory, name, dtype):
    model, case = tiny_images(tmp_path_factory, name), CASE | GUIDED[name] | {"size": "48x32"}
    stock = StockImages(model, name, getattr(torch, dtype), "cuda:0")
    ours = Ours(model, PRESETS[name], dtype=dtype, device="cuda:0")
    cases = [case, case | {"prompt": "a {yellow} triangle, déjà vu " * 50}]
    expected = [stock(**fields) for fields in cases]
    assert levels_apart(*expected) > 5, "the prompt must matter"
    np.testing.assert_equal([ours.frames(**fields) for fields in cases], expected)


def test_stable_audio_equals_stock(tmp_path_factory):
    folder = tiny(tmp_path_factory, "stable_audio")
    ours = Ours(folder, "stable_audio", dtype="float16", device="cuda:0")
    stock = StockOmni(folder, torch.float16, "cuda:0")
    ours.warm_up()
    guided = CASE | {"audio_length": 0.5, "guidance_scale": 4.0, "negative_prompt": "hiss"}
    np.testing.assert_equal(made_by(ours, "media.audio", **guided)[0], stock.sound(**guided))


def test_ltx2_equals_stock(tmp_path_factory):
    folder = tiny(tmp_path_factory, "ltx23")
    case = CASE | {"size": "96x64", "num_frames": 9, "negative_prompt": "blurry", "extra_params": {"stg_block": 1}}
    ours = Ours(folder, "ltx2", dtype="bfloat16", device="cuda:0")
    ours.warm_up()
    expected = StockOmni(folder, torch.bfloat16, "cuda:0").clip(**case)
    np.testing.assert_equal(made_by(ours, "media.frames", "media.audio", **case)[:2], expected)


def test_cosmos_equals_stock(tmp_path_factory, tmp_path):
    folder = tiny(tmp_path_factory, "cosmos")
    colours = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 10, 3), np.uint8))
    colours.resize((80, 48)).save(picture := io.BytesIO(), "png")
    (tmp_path / "image").write_bytes(picture.getvalue())
    case = CASE | {"size": "80x48", "num_frames": 5, "negative_prompt": "drop it"}
    case |= {"extra_params": {"resolution_tier": 256}}
    ours = Ours(folder, "cosmos_policy", dtype="bfloat16", device="cuda:0")
    expected = StockOmni(folder, torch.bfloat16, "cuda:0").policy(picture.getvalue(), **case)
    np.testing.assert_equal(made_by(ours, "media.frames", "action", image=tmp_path / "image", **case)[:2], expected)
