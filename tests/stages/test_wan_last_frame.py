"""A first and a last frame on Wan's own loop, against stock Diffusers."""

import shutil

import pytest
import safetensors.torch
from PIL import Image

from stagepipe.errors import RequestError
from stagepipe.payload.packing import lay_out
from tests.support.checkpoints import tiny
from tests.support.stock import SMALL, START, Ours, Stock, levels_apart, save_picture

CASE = SMALL | {"guidance_scale": 4.0, "negative_prompt": "blurry", "num_frames": 9}


def heeding_last_frames(checkpoint, folder):
    """A clip's last frame reaches a causal VAE's latent only through each kernel's last tap, so that tap is raised."""
    path = shutil.copytree(checkpoint, folder) / "vae" / "diffusion_pytorch_model.safetensors"
    weights = {name: weight.clone() for name, weight in safetensors.torch.load_file(path).items()}
    for name, weight in weights.items():
        if name.startswith("encoder.") and weight.ndim == 5 and weight.shape[2] == 3:
            weight[:, :, :-1] *= 0.3
            weight[:, :, -1] *= 1.7
    safetensors.torch.save_file(weights, path)
    return folder


@pytest.fixture
def frames(tmp_path):
    return {"image": save_picture(tmp_path / "first.png"), "last_frame": save_picture(tmp_path / "last.png", seed=1)}


@pytest.mark.parametrize(("name", "preset"), [("wan_flf2v", "wan_i2v"), ("wan22_i2v", "wan22_t2v_experts")])
def test_it_equals_stock_and_depends_on_each_frame(tmp_path_factory, tmp_path, frames, name, preset):
    model, case = heeding_last_frames(tiny(tmp_path_factory, name), tmp_path / "model"), CASE | frames
    ours, fast, expected = Ours(model, preset), Ours(model, preset, "fast"), Stock(model).frames(**case)
    fast.warm_up()
    assert levels_apart(ours.frames(**case), expected) == 0
    assert levels_apart(fast.frames(**case), expected) <= 2
    Image.new("RGB", (100, 50), "white").save(other := tmp_path / "other.png")
    for field in frames:
        assert levels_apart(ours.frames(**case | {field: other}), expected) > 10, f"{field} must matter"


def test_both_embeddings_fit_the_encoders_declared_size(tmp_path_factory, frames):
    ours = Ours(tiny(tmp_path_factory, "wan_flf2v"), "wan_i2v")
    jobs = ours.jobs(**CASE | frames | {"prompt": "a" * 600, "negative_prompt": "b" * 600})
    output = next(ours.runner.run(jobs, START)).output
    assert lay_out(output)[0].nbytes <= ours.stages["encoder"].output_size().bytes_of(jobs[0].request)


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("wan_flf2v", {"last_frame": None}, "last_frame: this model needs a last frame"),
        ("wan22_i2v", {"num_frames": 1}, "num_frames: no frame would follow the first"),
        ("wan_i2v", {}, "last_frame: this model takes no last frame"),
        ("wan_ti2v", {}, "last_frame: this model takes no last frame"),
    ],
)
def test_what_stock_would_ignore_or_fail_on_is_refused(tmp_path_factory, frames, name, change, problem):
    with pytest.raises(RequestError, match=problem):
        Ours(tiny(tmp_path_factory, name), "wan_i2v").jobs(**CASE | frames | change)
