"""Stock Diffusers is the oracle, whatever the layout and the load."""

import diffusers
import numpy as np
import pytest
import torch

from stagepipe.config.presets import DEMO_MODEL
from tests.support.checkpoints import build_wan21
from tests.support.layouts import BASE, CASES, assert_layouts_match_stock, overrides, run_inline
from tests.support.stock import Stock, levels_apart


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
