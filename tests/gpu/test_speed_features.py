"""What only a GPU gets: fused products, compiling by default, tiles that stream, and word of a slow kernel."""

import logging

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from stagepipe.config.plan import load_plan
from stagepipe.protocol.request import GenerationRequest
from stagepipe.stages.options import attention_kernels, compiled_blocks
from stagepipe.worker.inline import InlinePipeline
from tests.stages.test_wan_options import STILL, WITH_ADAPTER, options
from tests.support.checkpoints import build_lora, tiny
from tests.support.stock import SMALL, Ours, levels_apart

DEFAULTS = {"defaults.size": STILL["size"], "defaults.num_frames": 1}


@pytest.fixture(autouse=True)
def _without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def model_of(ours):
    return ours.stages["denoiser"]._experts["high_noise"].model


def test_packed_projections_take_no_more_memory_and_step_aside_for_an_adapter(gpu, wan21, tmp_path):
    adapter = {"lora.adapters.a": str(build_lora(tmp_path / "a.safetensors"))}
    ours, stock = (Ours(wan21, numerics=numerics, device=gpu, **adapter) for numerics in ("fast", "reference"))
    attention = model_of(ours).blocks[0].attn1
    assert len({layer.weight.untyped_storage().data_ptr() for layer in (attention.to_q, attention.to_v)}) == 1
    assert levels_apart(ours.frames(**STILL), stock.frames(**STILL)) <= 2
    assert levels_apart(ours.frames(**STILL, **WITH_ADAPTER), stock.frames(**STILL, **WITH_ADAPTER)) <= 2


@pytest.mark.parametrize("more", [{}, {"fp8_weights": True}])
def test_experts_that_take_turns_on_the_card_give_the_same_bytes(gpu, tmp_path_factory, more):
    model = tiny(tmp_path_factory, "wan22")
    both, swapped = (
        Ours(model, "wan22_t2v", "fast", device=gpu, **options(swap_experts=on, **more)) for on in (False, True)
    )
    assert levels_apart(swapped.frames(**STILL), both.frames(**STILL)) == 0


def test_tiles_stream_and_equal_those_that_do_not(gpu, wan21):
    ours = Ours(wan21, numerics="fast", device=gpu, **options("decoder", vae_tile=32))
    decoder, job = ours.stages["decoder"], ours.jobs(**SMALL | {"size": "48x16", "num_frames": 37})[2]
    latents = torch.randn(1, 4, 10, 2, 6, generator=torch.Generator().manual_seed(0)).to(gpu)
    with torch.inference_mode():
        chunks = list(decoder._chunks(job, latents))
        assert [len(chunk) for chunk in chunks] == [1] + [4] * 9
        assert torch.equal(torch.cat(chunks), decoder.frames(job, latents))
        latents[:, :, 8:] = torch.nan
        early = decoder._chunks(job, latents)
        assert torch.equal(next(early), chunks[0])
        with pytest.raises(FloatingPointError):
            list(early)


@pytest.fixture
def compiler(pretend, monkeypatch):
    """Stands in for torch.compile, which cannot see through a pretend card. It records the blocks that it runs."""

    class Compiler:
        error, calls = None, 0

        def __call__(self, function, **settings):
            def compiled(*arguments):
                if self.error:
                    raise self.error
                self.calls += 1
                return function(*arguments)

            return compiled

    monkeypatch.setattr(compiled_blocks, "has_triton", lambda: True)
    monkeypatch.setattr(torch, "compile", compiler := Compiler())
    return compiler


def warmed_up(model, numerics="fast", **settings):
    ours = Ours(model, numerics=numerics, device="cuda:0", **DEFAULTS, **settings)
    return ours, ours.runner.warm_up(ours.admission.heaviest_default_job)


def runs_compiled(ours, compiler, **fields):
    before = compiler.calls
    ours.frames(**STILL | fields)
    return compiler.calls > before


def test_the_default_shape_alone_is_compiled_until_another_replica_cannot(wan21, compiler, caplog):
    ours, _ = warmed_up(wan21)
    assert runs_compiled(ours, compiler) and not runs_compiled(ours, compiler, size="32x32")
    compiler.error = RuntimeError("Failed to find C compiler.\n\nSet TORCH_LOGS for more.")
    other, published = warmed_up(wan21)
    assert "this pool runs uncompiled, which is slower: Failed to find C compiler.\n" in caplog.text
    compiler.error = None
    ours.runner.set_published(published)
    assert not runs_compiled(other, compiler) and not runs_compiled(ours, compiler)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [(options(compile=[]), None), ({"numerics": "reference"}, None), (options(fp8_weights=True), "fp8_weights")],
)
def test_what_is_not_compiled_by_default(wan21, compiler, caplog, settings, reason):
    ours, _ = warmed_up(wan21, **settings)
    assert not runs_compiled(ours, compiler)
    assert f"slower: {reason}" in caplog.text if reason else "uncompiled" not in caplog.text


def test_a_lack_of_memory_does_not_turn_compiling_off(wan21, compiler):
    compiler.error = torch.OutOfMemoryError("CUDA out of memory")
    with pytest.raises(torch.OutOfMemoryError):
        warmed_up(wan21)


def test_an_inline_run_compiles_what_a_server_would(wan21, compiler):
    devices = {f"stages.{pool}.devices": "cuda:0" for pool in ("encoder", "denoiser", "decoder")}
    pipeline = InlinePipeline(load_plan("wan_t2v", str(wan21), DEFAULTS | devices))
    before = compiler.calls
    pipeline.generate(GenerationRequest(**STILL))
    assert compiler.calls > before


@pytest.mark.gpu
def test_the_real_compiler_takes_the_default_shape_and_no_job_waits_for_it(wan21, caplog):
    ours, _ = warmed_up(wan21)
    assert "uncompiled" not in caplog.text
    with torch.compiler.set_stance("fail_on_recompile"):
        assert levels_apart(ours.frames(**STILL), Ours(wan21, device="cuda:0").frames(**STILL)) <= 2


def test_a_slow_attention_kernel_is_named_at_the_start(gpu, wan21, caplog):
    with sdpa_kernel(SDPBackend.MATH), caplog.at_level(logging.WARNING):
        Ours(wan21, device=gpu)
    assert "attention gets torch's MATH kernel" in caplog.text


@pytest.mark.parametrize(
    ("kernel", "generation", "dtype", "advice"),
    [
        (SDPBackend.CUDNN_ATTENTION, 9, torch.bfloat16, None),
        (SDPBackend.FLASH_ATTENTION, 9, torch.bfloat16, "_native_cudnn"),
        (SDPBackend.FLASH_ATTENTION, 8, torch.bfloat16, None),
        (SDPBackend.EFFICIENT_ATTENTION, 8, torch.float32, "dtype: bfloat16"),
        (SDPBackend.EFFICIENT_ATTENTION, 7, torch.float16, None),
        (SDPBackend.MATH, 7, torch.bfloat16, "dtype: float16"),
    ],
)
def test_the_advice_suits_the_card(kernel, generation, dtype, advice):
    given = attention_kernels.advice_for(kernel, generation, dtype)
    assert advice in given if advice else given is None
