"""Worker processes on real cards."""

import pytest
import torch

import stagepipe
from stagepipe.config.presets import DEMO_MODEL
from tests.support.checkpoints import build_lora, tiny
from tests.support.layouts import POOLS, assert_layouts_match_stock, overrides
from tests.support.rank_cases import EVEN, TOKENS, generate, one_pool
from tests.support.stock import Ours, Stock, levels_apart

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["demo", "wan21"])
def model(request):
    return DEMO_MODEL if request.param == "demo" else request.getfixturevalue("wan21")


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


@pytest.mark.parametrize("numerics", ["reference", "fast"])
@pytest.mark.parametrize("parallel", [{"guidance": 2}, {"ulysses": 2}, {"guidance": 2, "ulysses": 2}])
def test_ranks_over_nccl(tmp_path_factory, tmp_path, numerics, parallel, monkeypatch):
    if torch.cuda.device_count() < 2 ** len(parallel):
        pytest.skip(f"needs {2 ** len(parallel)} GPUs")
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    wan22 = tiny(tmp_path_factory, "wan22")
    common = {"numerics": numerics, "lora.adapters.a": str(build_lora(tmp_path / "a.safetensors"))}
    alone = Ours(wan22, device="cuda:0", **common)
    # cuBLAS chooses its kernel by the number of rows, which Ulysses changes.
    allowed = 0 if numerics == "reference" and "ulysses" not in parallel else 2
    with stagepipe.Pipeline("demo", model=wan22, overrides=common | {"stages": one_pool(parallel, "cuda:0")}) as pipe:
        for case in (*TOKENS.values(), EVEN | {"guidance_scale": 1.0}, EVEN | {"lora": [{"name": "a"}]}):
            assert levels_apart(generate(pipe, case), alone.frames(**case)) <= allowed
