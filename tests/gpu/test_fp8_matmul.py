"""`fp8_matmul`, with the real torchao. A CPU runs it too, slowly, once torchao's check of the card is taken away."""

import importlib.util

import numpy as np
import pytest
import torch

from stagepipe.config.presets import DEMO_MODEL
from stagepipe.schema import FieldError
from tests.stages.test_wan_options import (
    STILL,
    WITH_ADAPTER,
    compile_with,  # noqa: F401
    options,
)
from tests.support.adapters import Draft
from tests.support.checkpoints import build_lora
from tests.support.stock import Ours, levels_apart

needs_torchao = pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="run `make test-fp8`")
FP8 = options(fp8_matmul=True)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        let_a_cpu_multiply_in_fp8(monkeypatch)
    elif torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no fp8")
    return request.param


def let_a_cpu_multiply_in_fp8(monkeypatch):
    from torchao.quantization import quant_api

    monkeypatch.setattr(quant_api, "_check_hardware_support", lambda granularity: None)


@needs_torchao
def test_it_is_close_and_its_weights_are_counted(device):
    case = {"prompt": "a red circle moving left", "seed": 1, "num_frames": 5, "num_inference_steps": 4}
    ours, plain = (Ours(DEMO_MODEL, numerics="fast", dtype="bfloat16", device=device, **more) for more in (FP8, {}))
    error = np.mean((ours.frames(**case).astype(float) - plain.frames(**case)) ** 2)
    assert 0 < error < 255**2 / 10**2.5  # Above 25 dB.
    held = [
        getattr(weight, "qdata", weight) for weight in ours.stages["denoiser"]._experts["high_noise"].model.parameters()
    ]
    assert sum(weight.dtype == torch.float8_e4m3fn for weight in held) == 4 * 10
    assert ours.stages["denoiser"].weight_bytes() == pytest.approx(sum(weight.nbytes for weight in held), rel=0.03)


@needs_torchao
@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_an_adapter_acts_on_it_and_leaves_nothing_behind(device, wan21, tmp_path, kind):
    path, layer = tmp_path / "a.safetensors", "blocks.2.ffn.net.2"
    draft = Draft().pair(layer, layer, (32, 64))
    draft.tensors[f"{layer}.dora_scale"] = torch.full([32, 1], 9.0)
    adapter = {"lora.adapters.a": str(build_lora(path) if kind == "lora" else draft.save(path))}
    ours, plain = (
        Ours(wan21, numerics="fast", dtype="bfloat16", device=device, **adapter, **more) for more in (FP8, {})
    )
    before, adapted, expected = (
        ours.frames(**STILL),
        ours.frames(**STILL, **WITH_ADAPTER),
        plain.frames(**STILL, **WITH_ADAPTER),
    )
    assert 3 * np.abs(adapted.astype(int) - expected).mean() < np.abs(before.astype(int) - expected).mean()
    assert levels_apart(ours.frames(**STILL), before) == 0


@needs_torchao
def test_its_blocks_compile_whole(device, wan21, compile_with):  # noqa: F811
    compile_with("aot_eager")
    ours, eager = (
        Ours(wan21, numerics="fast", dtype="bfloat16", device=device, **FP8, **more)
        for more in (options(compile=["64x32x1"]), {})
    )
    with torch.compiler.set_stance("fail_on_recompile"):
        assert np.abs(ours.frames(**STILL).astype(int) - eager.frames(**STILL)).mean() < 8


@needs_torchao
@pytest.mark.parametrize(
    ("dtype", "message"), [("float32", "needs blocks in bfloat16"), ("bfloat16", "does not work here")]
)
def test_it_is_refused_where_it_cannot_work(wan21, dtype, message):
    if dtype == "bfloat16" and torch.cuda.is_available():
        pytest.skip("torchao looks at the card even for a model on the CPU")
    with pytest.raises(FieldError, match=f"fp8_matmul: {message}"):
        Ours(wan21, dtype=dtype, **FP8)


@pytest.mark.skipif(bool(importlib.util.find_spec("torchao")), reason="torchao is installed")
def test_without_torchao_the_extra_is_named(wan21):
    with pytest.raises(FieldError, match="fp8_matmul: needs the `fp8` extra"):
        Ours(wan21, **FP8)
