import shutil
import threading

import pytest
import safetensors.torch
import torch

from stagepipe import StartupError
from stagepipe.config.plan import load_plan
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.stages.base import Job
from stagepipe.stages.model_files import ModelFiles
from stagepipe.worker.stage_runner import build_stages
from tests.support.checkpoints import edit_json

WEIGHTS = {
    "encoder": "text_encoder/model.safetensors",
    "denoiser": "transformer/diffusion_pytorch_model.safetensors",
    "decoder": "vae/diffusion_pytorch_model.safetensors",
}


def stage_of(model, pool, **settings):
    plan = load_plan("demo", str(model), {f"stages.{pool}.{key}": value for key, value in settings.items()})
    return build_stages(next(found for found in plan.pools if found.name == pool).settings)[0].stage


@pytest.fixture
def model(wan21, tmp_path):
    return shutil.copytree(wan21, tmp_path / "model")


@pytest.mark.parametrize("pool", WEIGHTS)
def test_a_stage_needs_only_its_own_weights(model, pool):
    for other in WEIGHTS.keys() - {pool}:
        (model / WEIGHTS[other]).unlink()
    stage_of(model, pool).load()
    with pytest.raises(StartupError, match="weights are missing"):
        stage_of(model, other).load()


@pytest.mark.parametrize("pool", WEIGHTS)
def test_a_missing_tensor_is_refused_by_name(model, pool):
    tensors = safetensors.torch.load((model / WEIGHTS[pool]).read_bytes())
    name = next(name for name in sorted(tensors) if "block" in name)
    del tensors[name]
    safetensors.torch.save_file(tensors, model / WEIGHTS[pool], {"format": "pt"})
    with pytest.raises(StartupError, match=name):
        stage_of(model, pool).load()


def test_an_embedding_table_stored_once_reaches_the_encoder(model):
    edit_json(model / "text_encoder/config.json", tie_word_embeddings=False)
    stored = safetensors.torch.load_file(model / WEIGHTS["encoder"])
    assert "encoder.embed_tokens.weight" not in stored
    stage = stage_of(model, "encoder")
    stage.load()
    assert torch.equal(stage._model.encoder.embed_tokens.weight, stored["shared.weight"])


def test_casting_keeps_what_diffusers_keeps_in_float32(wan21):
    stage = stage_of(wan21, "denoiser", dtype="bfloat16")
    stage.load()
    parameters = dict(stage._experts["high_noise"].model.named_parameters())
    assert parameters["blocks.0.attn1.to_q.weight"].dtype == torch.bfloat16
    assert parameters["blocks.0.scale_shift_table"].dtype == torch.float32
    assert stage.weight_bytes() == sum(parameter.nbytes for parameter in parameters.values())


def test_auto_dtype_on_a_cpu_is_float32_only_for_small_components(model):
    assert stage_of(model, "denoiser")._experts["high_noise"].component.dtype == torch.float32
    real_shape = {"num_layers": 30, "num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960}
    edit_json(model / "transformer/config.json", **real_shape)
    assert stage_of(model, "denoiser")._experts["high_noise"].component.dtype == torch.bfloat16
    assert stage_of(model, "decoder")._component.dtype == torch.float32


def test_family_defaults_are_those_of_the_stock_pipeline(wan21):
    defaults = stage_of(wan21, "denoiser").rules().defaults
    assert (defaults.size, defaults.num_frames, defaults.fps) == ("832x480", 81, 16)
    assert (defaults.num_inference_steps, defaults.guidance_scale, defaults.flow_shift) == (50, 5.0, 3.0)


def test_the_fast_path_encodes_real_tokens_and_projects_text_once(wan21):
    encoder, denoiser = stage_of(wan21, "encoder"), stage_of(wan21, "denoiser")
    encoder.load()
    denoiser.load()
    tokens, rows = [], []
    encoder._model.register_forward_pre_hook(
        lambda _, args, kwargs: tokens.append(kwargs["input_ids"].shape[1]), with_kwargs=True
    )
    attention = denoiser._experts["high_noise"].model.blocks[0].attn2
    attention.to_k.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[:2]))
    shape = {"width": 32, "height": 32, "num_frames": 1, "fps": 16}
    job = Job(
        "a", ResolvedRequest(prompt="fox", **shape, num_inference_steps=3, seed=0, guidance_scale=2, flow_shift=3)
    )
    state = denoiser.start(job, encoder.run(job, None))
    for index in range(3):
        denoiser.step(job, state, index)
    assert tokens == [4, 1]
    assert rows == [(2, 5)]


def test_code_named_by_a_checkpoint_is_not_run(model):
    edit_json(model / "model_index.json", transformer=["my_remote_code", "Model"])
    with pytest.raises(StartupError, match="must name a Diffusers or Transformers class"):
        stage_of(model, "denoiser").load()


def test_a_folder_is_known_by_its_contents_not_its_path(wan21, model):
    def identity(folder):
        return ModelFiles(str(folder), None).identity("transformer")

    assert identity(model) == identity(wan21)
    tensors = safetensors.torch.load((model / WEIGHTS["denoiser"]).read_bytes())
    safetensors.torch.save_file({name: 2 * value for name, value in tensors.items()}, model / WEIGHTS["denoiser"])
    assert identity(model) != identity(wan21)


def test_shards_are_read_on_threads_and_give_the_same_weights(model, monkeypatch):
    from diffusers.models import model_loading_utils, modeling_utils

    (whole := stage_of(model, "denoiser")).load()
    expected, threads = whole._experts["high_noise"].model, set()
    expected.save_pretrained(model / "sharded", max_shard_size="40KB")
    shutil.rmtree(model / "transformer")
    (model / "sharded").rename(model / "transformer")
    read = model_loading_utils.load_state_dict
    monkeypatch.setattr(
        model_loading_utils,
        "load_state_dict",
        lambda *given, **more: threads.add(threading.current_thread()) or read(*given, **more),
    )
    (sharded := stage_of(model, "denoiser")).load()
    torch.testing.assert_close(sharded._experts["high_noise"].model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert threads and threading.current_thread() not in threads
    assert not modeling_utils.HF_ENABLE_PARALLEL_LOADING
