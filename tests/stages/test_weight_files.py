"""`weights`, and component folders, with files as people have them."""

import io
import json
import shutil

import diffusers
import numpy as np
import pytest
import sentencepiece
import torch
from diffusers.loaders import single_file_utils

from stagepipe import ConfigError, StartupError, schema
from stagepipe.config.plan import load_plan
from stagepipe.config.presets import DEMO_MODEL
from stagepipe.protocol.request import GenerationRequest
from stagepipe.stages.base import StageContext
from stagepipe.stages.diffusion.checkpoint import load_tokenizer
from stagepipe.stages.loading import components
from stagepipe.stages.loading.components import Component
from stagepipe.stages.loading.matching import MatchedWeights
from stagepipe.stages.loading.quantized import Gguf, QuantizedLayer
from stagepipe.stages.loading.weight_files import StoredTensor
from stagepipe.stages.model_files import ModelFiles
from stagepipe.worker.inline import InlinePipeline
from tests.support.checkpoints import build_lora, edit_json, tiny
from tests.support.image_checkpoints import tiny_images
from tests.support.weight_files import (
    LDM_VAE,
    LLAMA_CPP_T5,
    WAN_T5,
    WAN_TRANSFORMER,
    in_fp8,
    renamed,
    save,
    save_gguf,
    tensors_of,
    wan_vae,
)

ORIGINAL = {"transformer": WAN_TRANSFORMER, "text_encoder": WAN_T5, "vae": wan_vae(1, is_grouped=False)}


def context_of(checkpoint, weights=None, device="cpu", dtype="float32"):
    files = ModelFiles(str(checkpoint), None, {name: str(file) for name, file in (weights or {}).items()})
    return StageContext(files, torch.device(device), dtype, "fast", None)


def component(checkpoint, name, file=None, device="cpu", dtype="float32", **options):
    return Component(context_of(checkpoint, file and {name: file}, device, dtype), name, torch.float32, **options)


@torch.inference_mode()
def output_of(model):
    """Of a Wan transformer or text encoder."""
    device, generator = next(model.parameters()).device, torch.Generator().manual_seed(0)
    if not isinstance(model, diffusers.ModelMixin):
        return model(torch.arange(2, 12, device=device)[None])[0]
    latents, text = (torch.randn(shape, generator=generator) for shape in [(1, 4, 2, 4, 4), (1, 5, 32)])
    return model(latents.to(device, model.dtype), torch.tensor([500], device=device), text.to(device, model.dtype))[0]


def stock_with(checkpoint, name, values, tmp_path, dtype="float32"):
    """The library's own loading of a folder that holds these values."""
    copy = shutil.copytree(checkpoint, tmp_path / "stock", dirs_exist_ok=True)
    save(values, next((copy / name).glob("*.safetensors")))
    return component(copy, name, dtype=dtype).load()


def assert_same_tensors(ours, theirs):
    def every(model):
        return {**dict(model.named_parameters()), **dict(model.named_buffers())}

    torch.testing.assert_close(every(ours), every(theirs), rtol=0, atol=0)


def resident_bytes(model):
    scales = [buffer for name, buffer in model.named_buffers() if name.endswith("weight_scale")]
    return sum(tensor.untyped_storage().nbytes() for tensor in (*model.parameters(), *scales))


@pytest.fixture
def copy(wan21, tmp_path):
    return shutil.copytree(wan21, tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "is_original", "prefix", "dtype"),
    [
        ("transformer", False, "", "bfloat16"),
        ("transformer", False, "transformer.", "float32"),
        ("transformer", True, "", "bfloat16"),
        ("transformer", True, "model.diffusion_model.", "float32"),
        ("transformer", True, "diffusion_model.", "float32"),
        ("text_encoder", False, "", "float16"),
        ("text_encoder", False, "text_encoders.umt5xxl.transformer.", "float32"),
        ("text_encoder", True, "", "bfloat16"),
        ("vae", False, "vae.", "bfloat16"),
        ("vae", True, "", "float32"),
    ],
)
def test_a_plain_file_loads_as_its_folder_does(wan21, tmp_path, name, is_original, prefix, dtype):
    values = {key: 1.5 * tensor for key, tensor in tensors_of(wan21, name).items()}
    file = save(renamed(values, ORIGINAL[name] if is_original else (), prefix), tmp_path / "one.safetensors")
    ours = component(wan21, name, file, dtype=dtype)
    assert_same_tensors(model := ours.load(), stock_with(wan21, name, values, tmp_path, dtype))
    assert ours.weight_bytes() == resident_bytes(model)


def test_the_original_names_of_these_tests_are_those_that_diffusers_knows(wan21):
    with torch.device("meta"):
        vae = diffusers.AutoencoderKLWan().state_dict()
    for tensors, rules, convert in [
        (vae, wan_vae(2, is_grouped=False), single_file_utils.convert_wan_vae_to_diffusers),
        (tensors_of(wan21, "transformer"), WAN_TRANSFORMER, single_file_utils.convert_wan_transformer_to_diffusers),
    ]:
        original = renamed(tensors, rules)
        assert len(original.keys() & tensors.keys()) <= 2
        assert {key: id(one) for key, one in convert(original).items()} == {
            key: id(one) for key, one in tensors.items()
        }


def test_the_vae_of_wan_2_2_loads_under_its_original_names(tmp_path_factory, tmp_path):
    checkpoint = tiny(tmp_path_factory, "wan_ti2v")
    tensors = renamed(tensors_of(checkpoint, "vae"), wan_vae(1, is_grouped=True))
    assert "decoder.upsamples.0.upsamples.2.time_conv.weight" in tensors
    file = save(tensors, tmp_path / "vae.safetensors")
    assert_same_tensors(component(checkpoint, "vae", file).load(), component(checkpoint, "vae").load())


@pytest.mark.parametrize("name", ["transformer", "text_encoder"])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ({"scale_name": "scale_weight"}, "float32"),
        ({"scale_name": "weight_scale", "by_row": True}, "bfloat16"),
        ({"dtype": torch.float8_e5m2}, "bfloat16"),
    ],
)
def test_fp8_stays_small_and_equals_its_values(wan21, tmp_path, name, kind, dtype):
    stored, values = in_fp8(tensors_of(wan21, name), **kind)
    extras = {"scaled_fp8": torch.zeros(2).to(torch.float8_e4m3fn), "spiece_model": torch.ones(9, dtype=torch.uint8)}
    file = save(renamed(stored, ORIGINAL[name]) | extras, tmp_path / "fp8.safetensors")
    ours = component(wan21, name, file, dtype=dtype)
    model, stock = ours.load(), stock_with(wan21, name, values, tmp_path, dtype)
    torch.testing.assert_close(output_of(model), output_of(stock), rtol=0, atol=1e-5)
    assert (output_of(model) - output_of(component(wan21, name, dtype=dtype).load())).abs().max() > 0.01
    assert model.dtype == stock.dtype
    assert ours.weight_bytes() == pytest.approx(resident_bytes(model), rel=0.03)
    assert resident_bytes(model) < 0.7 * resident_bytes(stock)


@pytest.mark.parametrize(
    ("name", "rules", "kind"),
    [("transformer", WAN_TRANSFORMER, "Q4_0"), ("transformer", (), "BF16"), ("text_encoder", LLAMA_CPP_T5, "Q8_0")],
)
def test_gguf_stays_small_and_equals_its_values(wan21, tmp_path, name, rules, kind):
    values = save_gguf(tensors_of(wan21, name), file := tmp_path / "one.gguf", kind, rules)
    ours = component(wan21, name, file)
    model, stock = ours.load(), stock_with(wan21, name, values, tmp_path)
    # Diffusers expands GGUF's blocks in float16.
    torch.testing.assert_close(output_of(model), output_of(stock), rtol=0, atol=0.01)
    assert model.dtype == torch.float32
    assert ours.weight_bytes() == resident_bytes(model)
    assert kind == "BF16" or resident_bytes(model) < 0.35 * resident_bytes(stock)
    for path, layer in stock.named_modules():
        if isinstance(layer, torch.nn.Linear):
            found = model.get_submodule(path)
            assert isinstance(found, torch.nn.Linear)
            assert (found.out_features, found.in_features) == layer.weight.shape


def test_every_kind_of_gguf_block_expands_as_the_gguf_package_has_it():
    gguf = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES

    for kind in SUPPORTED_GGUF_QUANT_TYPES:
        # Bytes below 40 make small, finite scales wherever a block keeps them.
        blocks = np.random.default_rng(0).integers(8, 40, (3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        packed, expected = torch.from_numpy(blocks).view(torch.int8), gguf.quants.dequantize(blocks, kind)
        ours = Gguf(kind).expand(packed, None, torch.float32).numpy()
        np.testing.assert_allclose(ours, expected, atol=2e-3 * np.abs(expected).max(), err_msg=kind.name)
        assert Gguf(kind).expand(packed.to("meta"), None, torch.bfloat16).shape == expected.shape


def test_gguf_equals_diffusers_own_loading_of_it(wan21, tmp_path):
    tensors = tensors_of(wan21, "transformer")
    save_gguf(tensors, file := tmp_path / "one.gguf", "Q5_1", WAN_TRANSFORMER)
    stock = diffusers.WanTransformer3DModel.from_single_file(
        file,
        config=str(wan21 / "transformer"),
        quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32),
        local_files_only=True,
    )
    assert torch.equal(output_of(component(wan21, "transformer", file).load()), output_of(stock))


@pytest.mark.parametrize("name", ["transformer", "text_encoder"])
@pytest.mark.parametrize("kind", ["fp8", "gguf"])
def test_quantised_weights_can_be_offloaded_and_counted(wan21, tmp_path, monkeypatch, name, kind):
    file = tmp_path / "weights"
    if kind == "fp8":
        save(in_fp8(tensors_of(wan21, name), "scale_weight")[0], file)
    else:
        save_gguf(tensors_of(wan21, name), file, "Q8_0")
    whole = component(wan21, name, file)
    expected = output_of(whole.load())
    monkeypatch.setattr(components, "_check_offload", lambda device: None)
    offloaded = component(wan21, name, file, offload=True)
    assert torch.equal(output_of(offloaded.load()), expected)
    assert name == "text_encoder" or offloaded.weight_bytes() < whole.weight_bytes()  # T5 has only two blocks here.

    counted = component(wan21, name, file, device="meta").load()
    assert all(tensor.is_meta for tensor in (*counted.parameters(), *counted.buffers()))
    assert any(isinstance(layer, QuantizedLayer) for layer in counted.modules())
    assert output_of(counted).shape == expected.shape


def test_the_fp8_option_leaves_a_quantised_files_layers_alone(wan21, tmp_path):
    file = save(in_fp8(tensors_of(wan21, "transformer"), "scale_weight")[0], tmp_path / "fp8.safetensors")
    with_option, without = (component(wan21, "transformer", file, fp8=fp8).load() for fp8 in (True, False))
    assert torch.equal(output_of(with_option), output_of(without))


@pytest.mark.parametrize("file_name", ["model.safetensors", "umt5_xxl_fp8_e4m3fn_scaled.safetensors"])
def test_an_fp8_text_encoder_in_its_folder_keeps_its_scales(wan21, copy, tmp_path, file_name):
    stored, values = in_fp8(tensors_of(wan21, "text_encoder"), "scale_weight")
    (copy / "text_encoder/model.safetensors").unlink()
    save(stored | {"scaled_fp8": torch.zeros(0).to(torch.float8_e4m3fn)}, copy / "text_encoder" / file_name)
    ours = component(copy, "text_encoder")
    assert torch.equal(output_of(ours.load()), output_of(stock_with(wan21, "text_encoder", values, tmp_path)))
    assert ours.weight_bytes() < 0.4 * component(wan21, "text_encoder").weight_bytes()


def test_fused_attention_is_split_with_its_scales(tmp_path_factory, tmp_path):
    checkpoint = tiny_images(tmp_path_factory, "z_image")
    tensors = tensors_of(checkpoint, "transformer")
    for key in [key for key in tensors if ".to_q." in key]:
        parts = [tensors.pop(key.replace("to_q", f"to_{letter}")) for letter in "qkv"]
        tensors[key.replace("to_q", "qkv")] = torch.cat(parts)
    rules = [(r"^all_(\w+)\.2-1", r"\1"), (r"to_out\.0", "out"), (r"norm_([qk])\.", r"\1_norm.")]
    stored, values = in_fp8(renamed(tensors, rules, "model.diffusion_model."), "weight_scale", by_row=True)
    model = component(checkpoint, "transformer", save(stored, tmp_path / "z.safetensors")).load()
    expected = single_file_utils.convert_z_image_transformer_checkpoint_to_diffusers(values)
    layers = {f"{name}.weight": one for name, one in model.named_modules() if isinstance(one, QuantizedLayer)}
    assert "layers.0.attention.to_v.weight" in layers
    for name, layer in layers.items():
        assert torch.equal(layer.dequantized(), expected[name])


def test_flux_in_its_original_names_is_matched_from_the_header():
    """Diffusers' converter takes only the real width, at which values would be too large for a test."""
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1)
    width, double, single = 3072, "double_blocks.0", "single_blocks.0"
    layers = {"img_in": (1, 64), "txt_in": (1, 4096), "time_in.in_layer": (1, 256), "vector_in.in_layer": (1, 768)}
    layers |= {"time_in.out_layer": (1, width), "vector_in.out_layer": (1, width)}
    layers |= {f"{single}.linear1": (7, width), f"{single}.linear2": (1, 5 * width)}
    layers |= {f"{single}.modulation.lin": (3, width), "final_layer.adaLN_modulation.1": (2, width)}
    norms = [f"{single}.norm"]
    for side in (f"{double}.img", f"{double}.txt"):
        layers |= {f"{side}_mod.lin": (6, width), f"{side}_attn.qkv": (3, width), f"{side}_attn.proj": (1, width)}
        layers |= {f"{side}_mlp.0": (4, width), f"{side}_mlp.2": (1, 4 * width)}
        norms.append(f"{side}_attn.norm")
    shapes = {f"{name}.weight": (rows * width, columns) for name, (rows, columns) in layers.items()}
    shapes["final_layer.linear.weight"] = (64, width)
    shapes |= {name.replace("weight", "bias"): shape[:1] for name, shape in shapes.items()}
    shapes |= {f"{name}.{kind}_norm.scale": (128,) for name in norms for kind in ("query", "key")}
    tensors = {name: StoredTensor(shape, shape, torch.float8_e4m3fn, None) for name, shape in shapes.items()}
    MatchedWeights(model, tensors, "flux").fill(model, lambda name: torch.bfloat16, (), values=False)
    assert isinstance(model.single_transformer_blocks[0].proj_mlp, QuantizedLayer)
    with pytest.raises(StartupError, match=r"no place for, among them double_blocks\.0\.stray"):
        MatchedWeights(model, tensors | {f"{double}.stray": tensors["img_in.bias"]}, "flux")


@pytest.mark.parametrize(
    ("family", "name", "rules", "without"),
    [
        ("flux_dev", "text_encoder", [(r"^(text_model\.)?", "text_model.")], ()),
        ("flux_dev", "text_encoder_2", [], ()),
        ("flux_dev", "vae", LDM_VAE, ()),
        ("qwen_image", "transformer", [("^", "model.diffusion_model.")], ()),
        ("qwen_image", "text_encoder", [(r"^model\.language_model", "model")], ("model.visual", "lm_head")),
        ("qwen_image", "vae", wan_vae(1, is_grouped=False), ()),
        ("z_image", "text_encoder", [(r"^(model\.)?", "model.")], ()),
    ],
)
def test_the_image_families_take_single_files(tmp_path_factory, tmp_path, family, name, rules, without):
    checkpoint = tiny_images(tmp_path_factory, family)
    tensors = {key: one for key, one in tensors_of(checkpoint, name).items() if "visual" not in key}
    file = save(renamed(tensors, rules), tmp_path / "one.safetensors")
    ours, stock = (component(checkpoint, name, one, dtype="bfloat16").load(without) for one in (file, None))
    assert_same_tensors(ours, stock)


def test_a_file_that_holds_several_components_serves_each(wan21, tmp_path, caplog):
    prefixes = {"transformer": "model.diffusion_model.", "vae": "vae.", "text_encoder": "text_encoders.umt5xxl."}
    tensors = {}
    for name, prefix in prefixes.items():
        tensors |= renamed(tensors_of(wan21, name), ORIGINAL[name], prefix)
    file = save(tensors, tmp_path / "all.safetensors")
    for name in prefixes:
        assert_same_tensors(component(wan21, name, file).load(), component(wan21, name).load())
    assert "vae.* is used here, and not model.diffusion_model.*, text_encoders.umt5xxl.*" in caplog.text


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"blocks.0.cross_attn.k_img.weight": torch.ones(2)}, r"no place for, among them blocks.0.cross_attn.k_img"),
        ({"blocks.0.ffn.0.weight_scale_inv": torch.ones(1)}, r"no place for, among them blocks.0.ffn.0.weight_scale_"),
        ({"blocks.9.ffn.0.scale_weight": torch.ones(1)}, r"no place for, among them blocks.9.ffn.0.scale_weight"),
        ({"blocks.0.ffn.0.weight": None}, r"missing 1 weights, among them blocks.0.ffn.net.0.proj.weight"),
        ({"blocks.0.ffn.0.weight": torch.ones(32, 64)}, r"has the shape \[32, 64\], but `model` needs \[64, 32\]"),
        ({"blocks.0.ffn.0.weight": torch.ones(64, 32, dtype=torch.int8)}, "only fp8 and GGUF"),
        ({"blocks.0.ffn.0.weight_scale": torch.ones(64, 2)}, "scaled by blocks"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_from_its_header(wan21, tmp_path, change, expected):
    tensors = renamed(tensors_of(wan21, "transformer"), WAN_TRANSFORMER) | change
    file = save({key: one for key, one in tensors.items() if one is not None}, tmp_path / "bad.safetensors")
    with pytest.raises(StartupError, match=expected):
        component(wan21, "transformer", file).weight_bytes()


def test_a_file_that_is_something_else_is_refused(wan21, tmp_path):
    save_gguf(tensors_of(wan21, "transformer"), tmp_path / "whole", "Q8_0")
    vae = (wan21 / "vae/diffusion_pytorch_model.safetensors").read_bytes()
    for data, expected in [
        (vae, "does not hold the weights of this WanTransformer3DModel"),
        (vae[:-9], "truncated or corrupt"),
        (b"", "truncated or corrupt"),
        ((tmp_path / "whole").read_bytes()[:-999], "truncated or corrupt"),
        ((tmp_path / "whole").read_bytes()[:99], "truncated or corrupt"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        (file := tmp_path / f"bad{len(data)}").write_bytes(data)
        with pytest.raises(StartupError, match=expected):
            component(wan21, "transformer", file).load()


@pytest.mark.parametrize("name", ["transformer", "text_encoder", "vae"])
def test_an_unexpected_key_in_a_folder_is_refused(wan21, copy, name):
    save(tensors_of(wan21, name) | {"stray.weight": torch.ones(2)}, next((copy / name).glob("*.safetensors")))
    with pytest.raises(StartupError, match=r"no place for, among them stray\.weight"):
        component(copy, name).load()


def test_harmless_extras_in_a_folder_load(wan21, copy, caplog):
    extras = {
        "text_encoder": ["decoder.block.0.layer.0.SelfAttention.q.weight", "lm_head.weight", "encoder.position_ids"],
        "transformer": ["blocks.0.attn2.norm_added_q.weight", "blocks.0.to_gate_compress.weight"],
    }
    for name, keys in extras.items():
        tensors = tensors_of(wan21, name) | dict.fromkeys(keys, torch.ones(2))
        tensors |= {"encoder.embed_tokens.weight": tensors["shared.weight"]} if name == "text_encoder" else {}
        file = save(tensors, next((copy / name).glob("*.safetensors")))
        (file.parent / f"._{file.name}").write_bytes(b"\0\5\26\7 left by macOS")
        for one in (None, file):
            assert_same_tensors(component(copy, name, one).load(), component(wan21, name).load())
    assert "1 gates of sparse attention are not used" in caplog.text


def test_a_tokenizer_with_only_a_sentencepiece_model_works(copy):
    lines = [f"a {colour} {shape} moving left" for colour in ("red", "green", "blue") for shape in ("circle", "square")]
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=(model := io.BytesIO()), vocab_size=25, minloglevel=2, **ids
    )
    shutil.rmtree(copy / "tokenizer")
    (copy / "tokenizer").mkdir()
    (copy / "tokenizer/spiece.model").write_bytes(model.getvalue())
    edit_json(copy / "model_index.json", tokenizer=["transformers", "T5TokenizerFast"])
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(lines[1])
    assert load_tokenizer(context_of(copy))(lines[1]).input_ids == [*expected, 1]
    (copy / "tokenizer/spiece.model").write_bytes(b"damaged")
    with pytest.raises(StartupError, match="cannot load the tokenizer"):
        load_tokenizer(context_of(copy))


def test_a_pipeline_runs_from_single_files_alone(tmp_path):
    def frames(model, weights):
        pipeline = InlinePipeline(load_plan("demo", str(model), {"weights": weights}))
        request = GenerationRequest(prompt="a red circle", seed=1, num_inference_steps=2, output_format="npy")
        return np.load(io.BytesIO(pipeline.generate(request).data)).astype(int)

    bare = shutil.copytree(DEMO_MODEL, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    expanded, weights = shutil.copytree(DEMO_MODEL, tmp_path / "expanded"), {}
    resnets = json.loads((bare / "vae/config.json").read_text())["num_res_blocks"]
    for name, rules in (ORIGINAL | {"vae": wan_vae(resnets, is_grouped=False)}).items():
        stored, values = in_fp8({key: one.float() for key, one in tensors_of(DEMO_MODEL, name).items()}, "scale_weight")
        weights[name] = str(save(renamed(stored, rules), tmp_path / f"{name}.safetensors"))
        save(values, next((expanded / name).glob("*.safetensors")))
    ours = frames(bare, weights)
    # A CPU's rounding depends on where a weight lies in memory, and the library leaves it where its file has it.
    assert np.abs(ours - frames(expanded, {})).max() <= 1
    assert np.abs(ours - frames(DEMO_MODEL, {})).max() > 4


@pytest.mark.parametrize("merge", [False, True])
def test_an_adapter_applies_to_quantised_layers(wan21, tmp_path, merge):
    def frames(model, weights, adapters):
        pipeline = InlinePipeline(load_plan("demo", str(model), {"weights": weights, "lora.adapters": adapters}))
        fields = {"size": "32x32", "num_frames": 1, "num_inference_steps": 2, "output_format": "npy"}
        fields |= {"lora": {"name": "style"}} if adapters and not merge else {}
        request = schema.parse(GenerationRequest, {"prompt": "a fox", "seed": 1, **fields})
        return np.load(io.BytesIO(pipeline.generate(request).data)).astype(int)

    stored, values = in_fp8(tensors_of(wan21, "transformer"), "scale_weight")
    weights = {"transformer": str(save(stored, tmp_path / "fp8.safetensors"))}
    stock_with(wan21, "transformer", values, tmp_path)
    adapters = {"style": {"path": str(build_lora(tmp_path / "style.safetensors", "original")), "merge": merge}}
    ours = frames(wan21, weights, adapters)
    assert np.abs(ours - frames(tmp_path / "stock", {}, adapters)).max() <= 1
    assert np.abs(ours - frames(wan21, weights, {})).max() > 4


def test_a_file_changes_the_identity_by_its_contents(wan21, tmp_path):
    tensors = tensors_of(wan21, "vae")
    files = [save(tensors, tmp_path / "a"), save(tensors, tmp_path / "b")]
    files.append(save({key: 2 * one for key, one in tensors.items()}, tmp_path / "c"))
    first, same, other = (context_of(wan21, {"vae": file}).model.identity("vae") for file in files)
    assert first == same
    assert len({first, other, context_of(wan21).model.identity("vae")}) == 3


@pytest.mark.parametrize(
    ("weights", "error", "expected"),
    [
        ({"tranformer": "FILE"}, StartupError, "weights.tranformer: no stage of this pipeline loads"),
        ({"transformer_2": "FILE"}, StartupError, "weights.transformer_2: no stage of this pipeline loads"),
        ({"tokenizer": "FILE"}, StartupError, "weights.tokenizer: the model has no tokenizer/config.json"),
        ({"vae": "nowhere.safetensors"}, ConfigError, "weights.vae: there is no file nowhere.safetensors"),
        ({"vae": "tests/typo/vae.safetensors"}, ConfigError, "there is no file"),
        ({"vae": "Wan2.1_VAE.pth"}, ConfigError, "is a pickle"),
        ({"vae": str(DEMO_MODEL / "vae")}, ConfigError, "is a folder"),
    ],
)
def test_weights_that_nothing_would_load_are_refused(weights, error, expected):
    file = str(DEMO_MODEL / "vae/diffusion_pytorch_model.safetensors")
    with pytest.raises(error, match=expected):
        InlinePipeline(load_plan("demo", None, {"weights": {k: v.replace("FILE", file) for k, v in weights.items()}}))
