"""The lean VAE and the compiled blocks, in pipelines that are replayed."""

import pytest
import torch

from tests.stages.test_replay import JOB, models, served  # noqa: F401
from tests.stages.test_wan_options import compile_with, options  # noqa: F401
from tests.support import zoo
from tests.support.image_checkpoints import tiny_images
from tests.support.stock import Ours, levels_apart

CASE = JOB | {"size": "48x32", "num_inference_steps": 2}


@pytest.mark.parametrize("name", ["wan_v2v", pytest.param("qwen_image_edit", marks=pytest.mark.slow)])
def test_fast_runs_neither_half_of_a_stock_vae_and_stays_within_two_levels(models, tmp_path, caplog, name):  # noqa: F811
    ours, exact = served(models, name, numerics="fast"), served(models, name)
    failures = []  # Qwen-Image-Edit's text encoder cannot run without values, under either numerics.
    for pipeline in (ours, exact):
        caplog.clear()
        with caplog.at_level("INFO"):
            pipeline.warm_up()
        failures.append([line for line in caplog.messages if "dry run failed" in line])
    assert failures[0] == failures[1]
    for pool in ("encoder", "decoder"):
        half = getattr(ours.stages[pool].models.models["vae"], pool)
        half.register_forward_pre_hook(lambda *_: pytest.fail("stock's half of the VAE was called"))
    fields = JOB | zoo.ZOO[name].fields | zoo.files_for(name, tmp_path)
    assert levels_apart(ours.frames(**fields), exact.frames(**fields)) <= 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "preset"), [("qwen_image", "qwen_image"), ("flux_schnell", "flux")])
def test_jobs_use_the_graphs_of_the_warm_up_and_make_none(tmp_path_factory, compile_with, name, preset):  # noqa: F811
    graphs, calls = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *values: calls.append(graph) or graph(*values)

    compile_with(backend)
    model = tiny_images(tmp_path_factory, name)
    ours, eager = Ours(model, preset, **options(compile=["48x32x1"])), Ours(model, preset)
    ours.warm_up()
    made = len(graphs)
    for case in (CASE, CASE | {"prompt": "a blue whale " * 9}):
        calls.clear()
        with torch.inference_mode():
            assert levels_apart(ours.frames(**case), eager.frames(**case)) <= 2
        assert calls and len(graphs) == made
