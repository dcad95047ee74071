import shutil

import pytest
import safetensors.torch
import torch

from stagepipe.errors import RequestError
from stagepipe.stages.lora import adapters
from tests.support.checkpoints import build_lora, tiny
from tests.support.stock import SMALL, START, Ours, Stock, frames_of, levels_apart, save_picture

CASE = SMALL | {"num_frames": 1, "num_inference_steps": 2, "guidance_scale": 4.0}
QUICK = CASE | {"size": "16x16", "guidance_scale": 1.0}
LAYER = "transformer.blocks.0.attn1.to_v"

pytestmark = pytest.mark.filterwarnings("ignore:Already found a `peft_config`")


@pytest.fixture
def files(tmp_path):
    training = {"r": 4, "lora_alpha": 6, "alpha_pattern": {"to_k": 2}, "target_modules": ["to_q", "to_k", "to_v"]}
    training["target_modules"] += ["to_out.0", "net.0.proj", "net.2"]
    metadata = {f"transformer.{key}": value for key, value in training.items()}
    return {
        "a": build_lora(tmp_path / "a.safetensors"),
        "b": build_lora(tmp_path / "b.safetensors", "original", rank=3),
        "c": build_lora(tmp_path / "c.safetensors", "kohya"),
        "d": build_lora(tmp_path / "d.safetensors", metadata=metadata),
    }


def serving(model, files, *arguments, **settings):
    return Ours(model, *arguments, **settings, **{f"lora.adapters.{name}": str(path) for name, path in files.items()})


def asking(**scales):
    return [{"name": name, "scale": scale} for name, scale in scales.items()]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_format_alone_and_together_equals_stock(wan21, files, dtype):
    stock, ours = Stock(wan21, getattr(torch, dtype)), serving(wan21, files, dtype=dtype)
    base = ours.frames(**CASE)
    for name, path in files.items():
        stock.pipeline.load_lora_weights(path, adapter_name=name)
    for scales in ({"a": 1.0}, {"b": 0.7}, {"c": -1.3}, {"d": 0.9}, {"c": 0.6, "a": 0.3}):
        stock.pipeline.set_adapters(list(scales), list(scales.values()))
        expected = stock.frames(**CASE)
        assert levels_apart(expected, base) > 10, "the adapter must matter"
        assert levels_apart(ours.frames(**CASE, lora=asking(**scales)), expected) == 0, scales


def test_each_expert_takes_its_own_adapters(tmp_path_factory, files):
    model = tiny(tmp_path_factory, "wan22")
    stock = Stock(model)
    for name, is_low_noise in (("a", False), ("c", False), ("b", True), ("c", True)):
        stock.pipeline.load_lora_weights(files[name], adapter_name=name, load_into_transformer_2=is_low_noise)
    stock.pipeline.transformer.set_adapters(["a", "c"], [0.8, 0.5])
    stock.pipeline.transformer_2.set_adapters(["b", "c"], [1.0, 0.5])
    wanted = [{"name": "a", "scale": 0.8, "expert": "high_noise"}, {"name": "b", "expert": "low_noise"}]
    wanted += asking(c=0.5)
    expected = stock.frames(**CASE)
    for preset in ("wan22_t2v", "wan22_t2v_experts"):
        assert levels_apart(serving(model, files, preset).frames(**CASE, lora=wanted), expected) == 0
    assert levels_apart(serving(model, files, numerics="fast").frames(**CASE, lora=wanted), expected) <= 2


def test_a_text_to_video_adapter_fits_an_image_to_video_model(tmp_path_factory, tmp_path, files):
    model, case = tiny(tmp_path_factory, "wan_i2v"), CASE | {"image": save_picture(tmp_path / "first.png")}
    stock = Stock(model)
    stock.pipeline.load_lora_weights(files["b"])
    assert levels_apart(serving(model, files).frames(**case, lora=asking(b=1)), stock.frames(**case)) == 0


def test_nothing_that_ran_before_changes_a_result(wan21, files):
    ours = serving(wan21, files, numerics="fast", **{"stages.denoiser.options.max_loaded_loras": 1})
    seen = {"base": set(), "a": set(), "b": set()}
    for _ in range(20):
        seen["base"].add(ours.frames(**QUICK).tobytes())
        seen["a"].add(ours.frames(**QUICK, lora=asking(a=1)).tobytes())
        seen["b"].add(ours.frames(**QUICK, lora=asking(b=1)).tobytes())
        abandoned = ours.runner.run(ours.jobs(**QUICK, lora=asking(a=1)), START)
        assert [next(abandoned).stage_index, next(abandoned).stage_index] == [0, 1]
    seen["base"] |= {ours.frames(**QUICK).tobytes(), ours.frames(**QUICK, lora=asking(a=0)).tobytes()}
    assert [len(results) for results in seen.values()] == [1, 1, 1]
    assert len(set.union(*seen.values())) == 3

    runs = [ours.runner.run(ours.jobs(**QUICK, lora=wanted), START) for wanted in ([], asking(a=1), asking(b=1))]
    interleaved = zip(*zip(*runs, strict=True), strict=True)
    assert [{frames_of(steps).tobytes()} for steps in interleaved] == list(seen.values())


def test_the_cache_keeps_the_last_used_and_notices_a_changed_file(wan21, files, monkeypatch):
    ours = serving(wan21, files, **{"stages.denoiser.options.max_loaded_loras": 2})
    reads, read = [], adapters.read_adapter
    monkeypatch.setattr(adapters, "read_adapter", lambda path, *rest: reads.append(path.stem) or read(path, *rest))
    frames = {name: ours.frames(**QUICK, lora=asking(**{name: 1})) for name in "abacab"}
    assert reads == ["a", "b", "c", "b"]
    shutil.copyfile(files["c"], files["a"])
    assert levels_apart(ours.frames(**QUICK, lora=asking(a=1)), frames["c"]) == 0


def pair(layer, inputs=32):
    return {f"{layer}.lora_A.weight": torch.eye(2, inputs), f"{layer}.lora_B.weight": 5 * torch.eye(32, 2)}


def test_a_bad_adapter_is_refused_by_name_and_leaves_the_model_clean(wan21, files, tmp_path):
    ours, save = serving(wan21, files), safetensors.torch.save
    base = ours.frames(**QUICK)
    contents = [
        (save(pair("transformer.elsewhere")), "matches no layer"),
        (save(pair("unet.down_blocks.0.attn1.to_q")), "matches no layer"),
        (save({}), "matches no layer"),
        (save(pair(LAYER) | pair("transformer.blocks.1.attn1.to_q", inputs=7)), "does not fit"),
        (save({f"{LAYER}.lora_A.weight": torch.ones(2, 32)}), "does not fit"),
        (save({f"{LAYER}.lokr_w1": torch.ones(2, 2)}), "not a plain LoRA"),
        (save(pair("lora_unet_nonsense")), "no format"),
        (save(pair("diffusion_model.nonsense")), "no format"),
        (files["a"].read_bytes()[:-9], "cannot be read"),
        (b"\x80\x04 a pickle", "cannot be read"),
        (None, "cannot be read"),
    ]
    for content, problem in contents:
        job = ours.jobs(**QUICK, lora=asking(b=1, a=1))
        files["a"].unlink() if content is None else files["a"].write_bytes(content)
        with pytest.raises(RequestError, match=f"'a' .*{problem}") as refused:
            frames_of(ours.runner.run(job, START))
        assert str(tmp_path) not in str(refused.value)
        assert levels_apart(ours.frames(**QUICK), base) == 0


def test_layers_that_the_model_lacks_are_reported(wan21, files):
    safetensors.torch.save_file(pair(LAYER) | pair("transformer.blocks.0.attn2.add_k_proj"), files["a"])
    ours = serving(wan21, files)
    jobs = ours.jobs(**QUICK, lora=asking(a=1))
    assert levels_apart(frames_of(ours.runner.run(jobs, START)), ours.frames(**QUICK)) > 0
    assert jobs[0].warnings == [
        "lora: this model lacks 1 of the layers of 'a'; those were ignored: transformer.blocks.0.attn2.add_k_proj"
    ]
