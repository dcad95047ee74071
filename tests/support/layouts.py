"""Wan requests, and the check that every layout of pools answers them as stock Diffusers does."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import stagepipe
from stagepipe.config.plan import load_plan
from stagepipe.worker.inline import InlinePipeline
from tests.support.clips import load_npy
from tests.support.stock import levels_apart

POOLS = ("encoder", "denoiser", "decoder")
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
