"""Adapters on layers that a file stores in fp8 or GGUF, against stock with the values that the file stands for."""

import pytest
import torch

from stagepipe.errors import StartupError
from tests.stages.test_wan_options import compile_with  # noqa: F401
from tests.support import weight_files
from tests.support.adapters import Draft, changed, wan_with_everything
from tests.support.stock import SMALL, Ours, Stock, levels_apart

CASE = SMALL | {"size": "32x32", "num_frames": 1, "num_inference_steps": 2, "guidance_scale": 1.0}
ASKED = {"lora": [{"name": "a"}]}


@pytest.fixture(scope="module", params=["fp8", "gguf"])
def quantised(request, tmp_path_factory, wan21):
    """The file of weights, and stock Diffusers with its values."""
    tensors, folder = weight_files.tensors_of(wan21, "transformer"), tmp_path_factory.mktemp("weights")
    if request.param == "gguf":
        values = weight_files.save_gguf(tensors, path := folder / "transformer.gguf", "Q8_0")
    else:
        stored, values = weight_files.in_fp8(tensors, "scale_weight")
        path = weight_files.save(stored, folder / "transformer.safetensors")
    stock = Stock(wan21)
    stock.pipeline.transformer.load_state_dict(values)
    return path, stock


def serving(model, weights, adapter, merge, **more):
    settings = {"weights.transformer": str(weights), "lora.adapters.a": {"path": str(adapter), "merge": merge}}
    return Ours(model, numerics="fast", **settings, **more)


def expected_with(stock, changes):
    with changed(stock.pipeline.transformer, changes):
        frames = stock.frames(**CASE)
    assert levels_apart(frames, stock.frames(**CASE)) > 5, "the adapter must matter"
    return frames


@pytest.mark.parametrize("merge", [False, True])
def test_every_kind_of_update_applies_and_the_weights_stay_small(wan21, quantised, tmp_path, merge):
    (weights, stock), draft = quantised, wan_with_everything()
    ours = serving(wan21, weights, draft.save(tmp_path / "a.safetensors"), merge)
    assert levels_apart(ours.frames(**CASE, **ASKED), expected_with(stock, draft.changes)) <= 2
    assert ours.stages["denoiser"]._experts["high_noise"].model.blocks[1].attn1.to_v.weight.itemsize == 1


def test_a_dora_applies_in_a_request_and_cannot_be_merged(wan21, quantised, tmp_path):
    (weights, stock), layer = quantised, "blocks.2.ffn.net.2"
    draft, weight = (
        Draft().pair(layer, layer, (32, 64)),
        stock.pipeline.transformer.get_submodule(layer).weight.detach(),
    )
    draft.tensors[f"{layer}.dora_scale"] = torch.full([32, 1], 3.0)
    change = 3 * torch.nn.functional.normalize(weight + draft.changes[f"{layer}.weight"]) - weight
    path = draft.save(tmp_path / "a.safetensors")
    frames = serving(wan21, weights, path, False).frames(**CASE, **ASKED)
    assert levels_apart(frames, expected_with(stock, {f"{layer}.weight": change})) <= 2
    with pytest.raises(StartupError, match=r"lora.adapters.a: .* cannot be merged into quantised weights"):
        serving(wan21, weights, path, True)


@pytest.mark.slow
def test_a_merged_adapter_runs_in_compiled_blocks(wan21, quantised, tmp_path, compile_with):  # noqa: F811
    """The first block has no update, and its graph must not serve the others."""
    (weights, stock), draft, calls = quantised, Draft(), []
    for layer in ("blocks.1.ffn.net.2", "blocks.2.ffn.net.2"):
        draft.pair(layer, layer, (32, 64))
    compile_with(lambda graph, inputs: lambda *values: calls.append(graph) or graph(*values))
    compiled = {"stages.denoiser.options.compile": ["32x32x1"]}
    ours = serving(wan21, weights, draft.save(tmp_path / "a.safetensors"), True, **compiled)
    calls.clear()
    assert levels_apart(ours.frames(**CASE), expected_with(stock, draft.changes)) <= 2
    assert len(calls) == 2 * 4, "three blocks, of which the first has two parts"
