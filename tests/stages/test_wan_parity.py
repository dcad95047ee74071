"""Stock Diffusers is the oracle, whatever the layout and the load."""

from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
import torch

import stagepipe
from stagepipe.config.plan import load_plan
from stagepipe.config.presets import DEMO_MODEL
from stagepipe.worker.inline import InlinePipeline
from tests.support.checkpoints import build_wan21
from tests.support.clips import load_npy
from tests.support.steering import POOLS
from tests.support.stock import Stock, levels_apart

BASE = {"prompt": "a red circle moving left", "seed": 1, "size": "48x32", "num_frames": 9}
BASE |= {"num_inference_steps": 4, "guidance_scale": 4.0}
CASES = [
    BASE,
    BASE | {"seed": 0},
    BASE | {"prompt": "  a blue &amp; white\nsquare moving up, déjà vu "},
    BASE | {"seed": 2**64 - 1, "size": "64x32", "num_frames": 13, "negative_prompt": "green", "flow_shift": 5.0},
    BASE | {"size": "16x80", "num_frames": 1, "num_inference_steps": 1, "guidance_scale": 1.0},
    BASE | {"prompt": "a yellow triangle moving down " * 110, "num_frames": 5, "num_inference_steps": 7},
]
CHAINED = [{"name": "all", "uses": ["wan.encoder", "wan.denoiser", "wan.decoder"], "threads": 1}]


def overrides(numerics, dtype, device="cpu", chained=False):
    if chained:
        return {"numerics": numerics, "stages": [CHAINED[0] | {"dtype": dtype, "devices": device}]}
    each = {f"stages.{pool}.{key}": value for pool in POOLS for key, value in (("dtype", dtype), ("devices", device))}
    return {"numerics": numerics, **each}


def run_inline(model, settings, cases=CASES):
    pipeline = InlinePipeline(load_plan("demo", str(model), settings))
    return [
        load_npy(pipeline.generate(stagepipe.GenerationRequest(**case, output_format="npy")).data) for case in cases
    ]


def run_pools(model, settings):
    """Each case alone, then all of them at once."""
    with stagepipe.Pipeline("demo", model=model, overrides=settings) as pipeline, ThreadPoolExecutor(8) as clients:

        def generate(case):
            return load_npy(pipeline.generate(**case, output_format="npy").data)

        return [*map(generate, CASES), *clients.map(generate, CASES)]


def assert_layouts_match_stock(model, stock, layouts):
    with ThreadPoolExecutor() as background:
        pooled = [background.submit(run_pools, model, settings) for settings in layouts]
        expected = [stock.frames(**case) for case in CASES]
        inline = run_inline(model, layouts[0])
    assert levels_apart(expected[0], expected[1]) > 10, "the seed must matter"
    assert levels_apart(expected[0], expected[2]) > 10, "the prompt must matter"
    assert max(map(levels_apart, inline, expected)) <= (0 if layouts[0]["numerics"] == "reference" else 2)
    for layout in pooled:
        np.testing.assert_equal(layout.result(), inline * 2)


@pytest.fixture(params=["demo", "wan21"])
def model(request):
    return DEMO_MODEL if request.param == "demo" else request.getfixturevalue("wan21")


@pytest.mark.parametrize(
    ("model", "numerics", "dtype"),
    [
        ("wan21", "reference", "float32"),
        ("demo", "fast", "float32"),
        pytest.param("demo", "reference", "float32", marks=pytest.mark.slow),
        pytest.param("demo", "reference", "bfloat16", marks=pytest.mark.slow),
        pytest.param("wan21", "reference", "bfloat16", marks=pytest.mark.slow),
        pytest.param("wan21", "fast", "float32", marks=pytest.mark.slow),
    ],
    indirect=["model"],
)
def test_every_layout_matches_stock(model, numerics, dtype):
    split = overrides(numerics, dtype) | {"stages.denoiser.replicas": 2}
    layouts = [split, overrides(numerics, dtype, chained=True)]
    assert_layouts_match_stock(model, Stock(model, getattr(torch, dtype)), layouts)


def test_fast_path_without_folding_is_as_close(wan21):
    unfolded = run_inline(wan21, {"stages.denoiser.options.fold_padding": False}, CASES[:1])[0]
    assert levels_apart(unfolded, Stock(wan21).frames(**BASE)) <= 2


def test_a_checkpoint_with_the_euler_scheduler(tmp_path):
    model = build_wan21(tmp_path, scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0))
    cases, stock = [CASES[0], CASES[3]], Stock(model)
    np.testing.assert_equal(run_inline(model, {"numerics": "reference"}, cases), [stock.frames(**c) for c in cases])


@pytest.mark.gpu
@pytest.mark.parametrize("connector", ["cuda_ipc", "shm"])
@pytest.mark.parametrize(
    ("numerics", "dtype"), [("reference", "float32"), ("reference", "bfloat16"), ("fast", "float32")]
)
def test_every_layout_matches_stock_on_a_gpu(model, numerics, dtype, connector, monkeypatch):
    # TF32 convolutions round to 10 bits, which is more than the two levels that `fast` is allowed.
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    edges = {f"stages.{pool}.input.connector": connector for pool in POOLS[1:]}
    layout = overrides(numerics, dtype, "cuda:0") | edges | {"stages.denoiser.replicas": 2}
    assert_layouts_match_stock(model, Stock(model, getattr(torch, dtype), "cuda:0"), [layout])
