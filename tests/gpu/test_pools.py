"""Worker processes on cards."""

import pytest
import torch

import stagepipe
from stagepipe.config.presets import DEMO_MODEL
from tests.support.checkpoints import build_lora, tiny
from tests.support.layouts import BASE, POOLS, assert_layouts_match_stock, overrides
from tests.support.pretend_gpu import pretend_environment
from tests.support.rank_cases import EVEN, TOKENS, generate, one_pool
from tests.support.stock import Ours, Stock, levels_apart


@pytest.fixture(params=["demo", "wan21"])
def model(request):
    return DEMO_MODEL if request.param == "demo" else request.getfixturevalue("wan21")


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


@pytest.mark.slow
def test_pools_with_the_defaults_equal_one_process(gpu, monkeypatch):
    """The defaults are `fast`, each stage's own dtype, and TF32."""
    if not torch.cuda.is_available():
        for name, value in pretend_environment().items():
            monkeypatch.setenv(name, value)
    case, alone = BASE | {"size": "32x32"}, Ours(DEMO_MODEL, numerics="fast", dtype="auto", device=gpu)
    alone.runner.warm_up(alone.jobs(**case)[0].request)
    settings = overrides("fast", "auto", gpu) | {"recovery.checkpoint_interval_s": 0}
    settings |= {f"defaults.{key}": case[key] for key in ("size", "num_frames")}
    with stagepipe.Pipeline("demo", overrides=settings) as pipe:
        assert levels_apart(generate(pipe, case), alone.frames(**case)) == 0


@pytest.mark.gpu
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
