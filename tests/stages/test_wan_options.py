"""Each option does what Diffusers' own does, or is refused by name at start-up."""

import pytest
import torch

from stagepipe.config.plan import load_plan
from stagepipe.payload.flat import flatten, map_tensors, unflatten
from stagepipe.schema import FieldError
from stagepipe.stages.diffusion.pixels import checked_frames
from stagepipe.stages.loading import components
from stagepipe.stages.options.no_waiting import no_waiting
from stagepipe.stages.wan.state import DenoiserState
from stagepipe.worker.stage_runner import build_stages
from tests.support.checkpoints import build_lora, tiny
from tests.support.rounds import Running, run_staggered
from tests.support.stock import SMALL, START, Ours, Stock, frames_of, levels_apart

CASE = SMALL | {"num_inference_steps": 3, "guidance_scale": 4.0}
STILL = CASE | {"num_frames": 1}
FIRST_BLOCK = {"method": "first_block", "threshold": 1.0}
WITH_ADAPTER = {"lora": [{"name": "a"}]}


def options(pool="denoiser", **values):
    return {f"stages.{pool}.options.{key}": value for key, value in values.items()}


def chained(model, **values):
    stage = {"name": "all", "uses": ["wan.encoder", "wan.denoiser", "wan.decoder"], "devices": "cpu", "options": values}
    return [bound.stage for bound in build_stages(load_plan("demo", str(model), {"stages": [stage]}).pools[0].settings)]


@pytest.fixture
def adapter(tmp_path):
    return {"lora.adapters.a": str(build_lora(tmp_path / "a.safetensors"))}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"offload": True}, "offload: .*runs on the CPU"),
        ({"attention_backend": "flsh"}, "attention_backend: .*did you mean 'flash'"),
        ({"attention_backend": "flash_hub"}, "attention_backend: .*would download code"),
        ({"attention_backend": "_native_xla"}, "attention_backend: .*does not work here.*torch_xla"),
        ({"attention_backend": "_native_cudnn"}, "attention_backend: .*does not work here"),
        ({"attention_backend": "flex", "fold_padding": True}, "fold_padding: .*attention_backend"),
        ({"compile": True}, "compile: expected a list of shapes"),
        ({"compile": ["64x32"]}, "compile.0: expected WIDTHxHEIGHTxFRAMES"),
        ({"compile": ["64x32x4"]}, r"compile: .*4k\+1"),
        ({"compile": ["64x32x5"], "fp8_weights": True}, "compile: .*fp8_weights"),
        ({"step_cache": {"method": "magic"}}, "step_cache.method: expected 'first_block' or 'taylor'"),
        ({"step_cache": {"method": "taylor"}}, "needs `interval`.*step_cache"),
        ({"step_cache": FIRST_BLOCK | {"interval": 2}}, "takes no `interval`.*step_cache"),
        ({"vae_tile": 48}, "vae_tile: must be a multiple of 32"),
    ],
)
def test_an_option_that_cannot_work_is_refused_by_name(wan21, values, message):
    with pytest.raises(FieldError, match=message):
        chained(wan21, **values)[1].load()


def test_an_attention_backend_reaches_both_kinds_of_attention(wan21):
    ours = Ours(wan21, numerics="fast", **options(attention_backend="_native_math"))
    with torch.profiler.profile() as profile:
        Running(ours, **STILL).step()
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["aten::_scaled_dot_product_attention_math"] >= 2 * 3
    assert levels_apart(ours.frames(**STILL), Ours(wan21).frames(**STILL)) <= 2


def test_fp8_weights_equal_diffusers_and_take_an_adapter(wan21, adapter):
    stock, ours = Stock(wan21, torch.bfloat16), Ours(wan21, dtype="bfloat16", **adapter, **options(fp8_weights=True))
    stock.pipeline.load_lora_weights(adapter["lora.adapters.a"])
    stock.pipeline.transformer.enable_layerwise_casting()
    assert levels_apart(ours.frames(**STILL, **WITH_ADAPTER), stock.frames(**STILL)) == 0
    stage = ours.stages["denoiser"]
    assert stage.weight_bytes() == sum(weight.nbytes for weight in stage._experts["high_noise"].model.parameters())


def test_vae_dtype_changes_only_the_vaes_of_a_chain(tmp_path_factory):
    encoder, denoiser, decoder = chained(tiny(tmp_path_factory, "wan_i2v"), vae_dtype="bfloat16")
    assert encoder._images._vae_component.dtype == decoder._component.dtype == torch.bfloat16
    assert encoder._component.dtype == denoiser._experts["high_noise"].component.dtype == torch.float32


def test_a_bfloat16_vae_is_close(wan21):
    ours = Ours(wan21, numerics="fast", **options("decoder", vae_dtype="bfloat16"))
    assert 0 < levels_apart(ours.frames(**STILL), Ours(wan21).frames(**STILL)) < 20


def test_tiles_equal_diffusers_and_shrink_to_rescue_a_job(wan21):
    stock, ours, wide = Stock(wan21), Ours(wan21, **options("decoder", vae_tile=64)), CASE | {"size": "96x32"}
    whole = stock.frames(**wide)
    stock.pipeline.vae.enable_tiling(64, 64, 48, 48)
    tiled, jobs = stock.frames(**wide), ours.jobs(**wide)
    assert levels_apart(frames_of(ours.runner.run(jobs, START)), tiled) == 0 < levels_apart(tiled, whole)
    assert jobs[0].warnings == []
    assert levels_apart(ours.frames(**STILL), stock.frames(**STILL)) == 0
    jobs = ours.jobs(**wide)
    jobs[2].low_memory = True
    assert levels_apart(frames_of(ours.runner.run(jobs, START)), tiled) > 0
    assert "decoded in tiles" in jobs[0].warnings[0]


def assert_offloading_changes_nothing(model, settings, device):
    settings = settings | options(fp8_weights=True, step_cache=FIRST_BLOCK)
    resident = Ours(model, numerics="fast", device=device, **settings)
    settings |= options(offload=True) | options("encoder", offload=True)
    ours, case = Ours(model, numerics="fast", device=device, **settings), STILL | {"num_inference_steps": 8}
    for fields in (case, case | WITH_ADAPTER):
        assert levels_apart(ours.frames(**fields), resident.frames(**fields)) == 0
    assert ours.stages["denoiser"].weight_bytes() < resident.stages["denoiser"].weight_bytes()
    return ours.stages["denoiser"]._experts["high_noise"].model.blocks, ours.stages["encoder"]._model.encoder.block


def test_offloadings_hooks_fit_with_the_other_options(wan21, adapter, monkeypatch):
    monkeypatch.setattr(components, "_check_offload", lambda device: None)
    for blocks in assert_offloading_changes_nothing(wan21, adapter, "cpu"):
        assert all(block._diffusers_hook.get_hook("group_offloading") for block in blocks)


@pytest.fixture
def compile_with(monkeypatch):
    def use(backend):
        real = torch.compile
        monkeypatch.setattr(torch, "compile", lambda *args, options, **rest: real(*args, **rest, backend=backend))

    yield use
    torch.compiler.reset()


def test_only_listed_shapes_are_compiled_and_never_during_a_job(wan21, adapter, compile_with, monkeypatch):
    graphs, calls = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *values: calls.append(graph) or graph(*values)

    compile_with(backend)
    eager, ours = (Ours(wan21, numerics="fast", **adapter, **more) for more in ({}, options(compile=["64x32x1"])))
    assert len(graphs) == 2 * 3, "for one prompt and for several: the first block's two parts, and the other blocks"
    cases = [STILL, STILL | {"guidance_scale": 1.0, "prompt": "a"}, STILL | {"prompt": "a blue whale " * 50}]
    calls.clear()
    assert max(levels_apart(ours.frames(**case), eager.frames(**case)) for case in cases) <= 2
    assert len(calls) == 3 * 3 * 4
    run_staggered([Running(ours, **case) for case in cases])
    assert len(calls) == (3 * 3 + 5) * 4
    calls.clear()
    monkeypatch.setattr("stagepipe.stages.wan.expert._FEW_TOKENS", 0)  # The two prompts now take a pass each.
    assert levels_apart(ours.frames(**STILL), eager.frames(**STILL)) <= 2 and len(calls) == 3 * (4 + 3)
    calls.clear()
    for case in (CASE, STILL | WITH_ADAPTER):
        assert levels_apart(ours.frames(**case), eager.frames(**case)) == 0
    assert (len(graphs), calls) == (6, [])


def test_a_compiler_that_fails_stops_the_start(wan21, compile_with):
    def backend(graph, inputs):
        raise FileNotFoundError("no C++ compiler")

    compile_with(backend)
    with pytest.raises(FieldError, match=r"compile: failed for 64x32x1: .*no C\+\+ compiler"):
        Ours(wan21, **options(compile=["64x32x1"]))


SAMPLERS = [("wan21", "unipc"), ("wan21", "euler_stochastic"), ("fastwan_ti2v", "dmd")]


@pytest.mark.parametrize(("name", "sampler"), SAMPLERS)
def test_a_step_reads_no_value_from_the_device(tmp_path_factory, name, sampler):
    """A tensor on the meta device has no values, so reading one raises."""
    ours = Ours(tiny(tmp_path_factory, name), numerics="fast")
    job = Running(ours, **SMALL | {"num_inference_steps": 3, "sampler": sampler})
    stage, meta = job.stage, torch.device("meta")
    object.__setattr__(stage.context, "device", meta)
    stage._experts["high_noise"].model.to(meta)
    on_meta = map_tensors(flatten(job.state), lambda tensor: tensor.to(meta) if tensor.ndim > 1 else tensor)
    job.state = unflatten(on_meta, DenoiserState)
    job.step()
    run_staggered([job])
    assert job.output.latent.is_meta


def test_solving_without_waiting_gives_the_same_bits():
    matrix, vector = torch.tensor([[1.0, 1.0], [-0.83, 1.0]]), torch.tensor([0.51, 0.34])
    with no_waiting(torch.device("cuda")):
        solution, of_singular = torch.linalg.solve(matrix, vector), torch.linalg.solve(matrix * 0, vector)
    assert torch.equal(solution, torch.linalg.solve(matrix, vector)) and not of_singular.isfinite().any()


def test_an_upload_is_pinned_and_does_not_block():
    class FakeGpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("to", "pin_memory"):
                calls.append((func.__name__, (kwargs or {}).get("non_blocking")))
                return args[0]
            return func(*args, **kwargs or {})

    calls, gpu, sigma = [], torch.device("cuda"), torch.ones(())
    with FakeGpu(), no_waiting(gpu):
        sigma.to(gpu).to(device=gpu, dtype=torch.int64).to("cpu")
    assert calls == [("pin_memory", None), ("to", True)] * 2 + [("to", None)]


def test_the_decoder_reads_the_device_only_before_its_last_chunk_and_finds_an_earlier_nan():
    frames = checked_frames(iter(torch.zeros(3, 1, 3, 4, 8, 8, device="meta")), 3)
    assert [next(frames).shape for _ in range(2)] == [(4, 8, 8, 3)] * 2
    with pytest.raises(RuntimeError, match="meta"):
        next(frames)
    with pytest.raises(FloatingPointError):
        list(checked_frames(iter([torch.full((1, 3, 1, 8, 8), torch.nan), torch.zeros(1, 3, 4, 8, 8)]), 2))
