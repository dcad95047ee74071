"""The options that act on a model, on FLUX.1: each does what Diffusers' own does, or is refused by name."""

import itertools

import diffusers
import numpy as np
import pytest
import torch

import stagepipe
from stagepipe.schema import FieldError
from stagepipe.stages.loading import components
from tests.stages.test_wan_options import compile_with, options  # noqa: F401 - the first is a fixture
from tests.support import zoo
from tests.support.families import read_npy
from tests.support.image_checkpoints import StockImages, save_lora, tiny_images
from tests.support.stock import START, Ours, frames_of, levels_apart

CASE = {"prompt": "a red fox", "seed": 1, "size": "64x32", "num_inference_steps": 8, "true_cfg_scale": 2.0}
CASE |= {"negative_prompt": "green"}
SHORT = CASE | {"num_inference_steps": 2}
WITH_ADAPTER = {"lora": {"name": "a"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_images(tmp_path_factory, "flux_dev")


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    layers = {"transformer.transformer_blocks.0.attn.to_v": (32, 32)}
    return {"lora.adapters.a": str(save_lora(tmp_path_factory.mktemp("lora") / "a.safetensors", layers))}


@pytest.fixture(scope="module")
def plain(model, adapter):
    return Ours(model, "flux", **adapter)


def test_offload_changes_nothing(model, adapter, plain, monkeypatch):
    monkeypatch.setattr(components, "_check_offload", lambda device: None)
    ours = Ours(model, "flux", **adapter, **options(offload=True), **options("encoder", offload=True))
    for fields in (SHORT, SHORT | WITH_ADAPTER):
        assert levels_apart(ours.frames(**fields), plain.frames(**fields)) == 0
    for pool, name in (("denoiser", "transformer"), ("encoder", "text_encoder_2")):
        hooks = (getattr(one, "_diffusers_hook", None) for one in ours.stages[pool].models.models[name].modules())
        assert sum(bool(hook and hook.get_hook("group_offloading")) for hook in hooks) >= 2
        assert ours.stages[pool].weight_bytes() <= plain.stages[pool].weight_bytes()


def test_fp8_weights_equal_diffusers(model):
    stock = StockImages(model, "flux_dev", torch.bfloat16)
    ours, whole = Ours(model, "flux", dtype="bfloat16", **options(fp8_weights=True)), stock(**SHORT)
    stock.pipeline.transformer.enable_layerwise_casting()
    assert levels_apart(ours.frames(**SHORT), stock(**SHORT)) == 0 < levels_apart(stock(**SHORT), whole)


def test_an_attention_backend_is_used(model, plain):
    ours = Ours(model, "flux", **options(attention_backend="_native_math"))
    with torch.profiler.profile() as profile:
        frames = ours.frames(**SHORT)
    assert {event.key: event.count for event in profile.key_averages()}["aten::_scaled_dot_product_attention_math"] >= 8
    assert levels_apart(frames, plain.frames(**SHORT)) <= 2


def test_listed_shapes_are_compiled_before_the_first_job(model, plain, compile_with):  # noqa: F811
    graphs, calls = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *values: calls.append(graph) or graph(*values)

    compile_with(backend)
    ours = Ours(model, "flux", numerics="fast", **options(compile=["64x32x1"]))
    ours.warm_up()
    compiled, _ = len(graphs), calls.clear()
    assert levels_apart(ours.frames(**SHORT), plain.frames(**SHORT)) <= 2
    assert len(graphs) == compiled > 0 and len(calls) >= 8
    calls.clear()
    assert ours.frames(**SHORT | {"size": "32x32"}).shape == (1, 32, 32, 3) and calls == []


@pytest.mark.parametrize("cache", [{"method": "first_block", "threshold": 0.6}, {"method": "taylor", "interval": 2}])
def test_a_step_cache_belongs_to_its_job(model, plain, cache):
    ours, other = Ours(model, "flux", **options(step_cache=cache)), CASE | {"seed": 2, "prompt": "an owl"}
    run = zoo.run(ours, CASE)
    (warning,) = run.warnings
    assert "step cache" in warning.replace("_", " ") and levels_apart(run.made, plain.frames(**CASE)) > 0
    np.testing.assert_equal(run.resumed, [run.made] * 7)
    in_turns = itertools.zip_longest(*(ours.runner.run(ours.jobs(**fields), START) for fields in (CASE, other)))
    np.testing.assert_equal(
        [frames_of(steps) for steps in zip(*in_turns, strict=True)], [run.made, ours.frames(**other)]
    )
    if cache["method"] == "first_block":
        stock, unguided = StockImages(model, "flux_dev"), CASE | {"true_cfg_scale": 1.0}
        stock.pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(cache["threshold"]))
        assert levels_apart(ours.frames(**unguided), stock(**unguided)) == 0


@pytest.mark.slow
def test_ulysses_changes_only_the_rounding(model, adapter, plain):
    settings = adapter | {"numerics": "reference", "stages.denoiser.parallel.ulysses": 2}
    with stagepipe.Pipeline("flux", model=model, overrides=settings) as pools:
        for fields in (SHORT, SHORT | WITH_ADAPTER, SHORT | {"size": "80x48"}):
            made = read_npy(pools.generate(**fields, output_format="npy"))[None]
            assert levels_apart(made, plain.frames(**fields)) <= 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (options(attention_backend="_native_math"), "attention_backend: .*no choice of backend"),
        (options(step_cache={"method": "first_block", "threshold": 0.1}), "step_cache: first_block does not work"),
        ({"stages.denoiser.parallel.ulysses": 2}, "ulysses: Diffusers has no plan"),
        ({"stages.denoiser.parallel.guidance": 2}, "guidance: needs Wan's own loop"),
    ],
)
def test_an_option_that_a_model_cannot_take_is_refused_by_name(tmp_path_factory, settings, message):
    with pytest.raises(FieldError, match=message):
        Ours(zoo.tiny(tmp_path_factory.getbasetemp() / "zoo", "sd15_dpm"), "diffusers", **settings)
