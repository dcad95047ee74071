"""Each trainer's layout against stock Diffusers with the update added to its weights."""

import copy
import itertools
import json

import diffusers
import peft
import pytest
import safetensors.torch
import torch
from diffusers.loaders import FluxLoraLoaderMixin
from diffusers.loaders.single_file_utils import convert_z_image_transformer_checkpoint_to_diffusers

from stagepipe.errors import RequestError
from stagepipe.stages.lora.flux_keys import TRANSFORMER_LAYOUT
from stagepipe.stages.lora.reader import read_adapter
from tests.support.adapters import KOHYA, PEFT, RANK, Draft, changed, generate, noise, wan_with_everything
from tests.support.checkpoints import edit_json, tiny
from tests.support.image_checkpoints import PRESETS, StockImages, tiny_images
from tests.support.stock import Ours, Stock, levels_apart, save_picture

SQUARE, SCALE = (32, 32), 0.8
CASE = {"prompt": "a red fox", "seed": 1, "size": "32x32", "num_inference_steps": 2}
DEFAULT = "lora_A.default.weight", "lora_B.default.weight"
DOTTED = "lora.down.weight", "lora.up.weight"

pytestmark = pytest.mark.filterwarnings("ignore:Already found a `peft_config`")


class Family:
    def __init__(self, factory, name):
        self.folder, self._numbers = factory.mktemp("loras"), itertools.count()
        folders = {"lora.folders": [str(self.folder)]}
        if name in PRESETS:
            model = tiny_images(factory, name)
            self.case = CASE | ({"true_cfg_scale": 1.0} if name == "qwen_image" else {})
            self.ours, stock = Ours(model, PRESETS[name], **folders), StockImages(model, name)
            self.stock = lambda: stock(**self.case)
        else:
            model, self.case = tiny(factory, name), CASE | {"num_frames": 1, "guidance_scale": 1.0}
            self.case["prompt"] = "The quick brown fox jumps over 12 lazy dogs! " * 10  # Padding would dull attention.
            if name == "wan_i2v":
                self.case |= {"size": "64x32", "image": save_picture(self.folder / "first.png")}
            self.ours, stock = Ours(model, numerics="fast", **folders), Stock(model)
            self.stock = lambda: stock.frames(**self.case)
        self.pipeline, self.model, self.base = stock.pipeline, stock.pipeline.transformer, self.stock()

    def save(self, draft):
        return draft.save(self.folder / f"{next(self._numbers)}.safetensors")

    def generate(self, path, scale=SCALE):
        return generate(self.ours, **self.case, lora=[{"name": "a", "path": str(path), "scale": scale}])

    def check(self, draft, path=None, model=None):
        """Returns the warnings."""
        frames, warnings = self.generate(path or self.save(draft))
        with changed(model or self.model, draft.changes, SCALE):
            expected = self.stock()
        assert levels_apart(expected, self.base) > 5, "the adapter must matter"
        assert levels_apart(frames, expected) <= 2
        return warnings

    def check_equals_stocks_loader(self, path):
        self.pipeline.load_lora_weights(path, adapter_name="a")
        try:
            self.pipeline.set_adapters("a", SCALE)
            expected = self.stock()
        finally:
            self.pipeline.unload_lora_weights()
        assert levels_apart(expected, self.base) > 5, "the adapter must matter"
        frames, warnings = self.generate(path)
        assert levels_apart(frames, expected) == 0
        return warnings


def family_fixture(name):
    return pytest.fixture(scope="module")(lambda tmp_path_factory: Family(tmp_path_factory, name))


wan, wan_i2v = family_fixture("wan21"), family_fixture("wan_i2v")
flux, qwen, z_image = family_fixture("flux_dev"), family_fixture("qwen_image"), family_fixture("z_image")


def spelled(prefix, layer):
    return prefix + (layer.replace(".", "_") if prefix.endswith("_") else layer)


@pytest.mark.parametrize(
    ("prefix", "endings", "alpha"),
    [
        ("", KOHYA, None),
        ("", DEFAULT, None),
        ("lora_unet__", KOHYA, 2.0),
        ("lora_unet_", KOHYA, 1.0),
        ("diffusion_model.", KOHYA, 6.0),
        ("model.diffusion_model.", PEFT, 2.0),
        ("transformer.", KOHYA, 2.0),
        ("base_model.model.", PEFT, None),
    ],
)
def test_wan_in_the_original_names(wan, prefix, endings, alpha):
    layers = {"blocks.0.self_attn.q": SQUARE, "blocks.0.self_attn.o": SQUARE, "blocks.2.cross_attn.v": SQUARE}
    layers |= {"head.head": (16, 32), "time_projection.1": (192, 32), "text_embedding.0": SQUARE}
    draft = Draft()
    for layer, shape in layers.items():
        draft.pair(spelled(prefix, layer), layer, shape, endings, alpha)
    assert wan.check(draft.in_wans_diffusers_names()) == []


@pytest.mark.parametrize(
    ("key", "parameter", "shape"),
    [
        ("blocks.1.norm3.diff", "blocks.1.norm3.weight", [32]),
        ("blocks.1.norm3.diff_b", "blocks.1.norm3.bias", [32]),
        ("blocks.0.diff_m", "blocks.0.modulation", [1, 6, 32]),
        ("head.modulation.diff", "head.modulation", [1, 2, 32]),
        ("patch_embedding.diff", "patch_embedding.weight", [32, 4, 1, 2, 2]),
        ("patch_embedding.diff_b", "patch_embedding.bias", [32]),
        ("blocks.0.cross_attn.norm_k.diff", "blocks.0.cross_attn.norm_k.weight", [32]),
        ("time_projection.1.diff_b", "time_projection.1.bias", [192]),
        ("head.head.diff", "head.head.weight", [16, 32]),
    ],
)
def test_each_of_wans_differences_is_applied(wan, key, parameter, shape):
    draft = Draft().whole(f"diffusion_model.{key}", parameter, shape, 40.0 if "norm" in key else 0.5)
    assert wan.check(draft.in_wans_diffusers_names()) == []
    assert levels_apart(wan.ours.frames(**wan.case), wan.base) <= 2


def test_a_pair_on_a_convolution(wan):
    draft = Draft().pair("transformer.patch_embedding", "patch_embedding", (32, 16))
    down, up = draft.tensors
    draft.tensors = {down: draft.tensors[down].view(RANK, 4, 1, 2, 2), up: draft.tensors[up].view(32, RANK, 1, 1, 1)}
    draft.changes = {name: change.view(32, 4, 1, 2, 2) for name, change in draft.changes.items()}
    assert wan.check(draft) == []


def test_the_image_layers_apply_and_another_models_patch_embedding_is_named(wan_i2v):
    draft = wan_with_everything()
    del draft.changes["patch_embedding.weight"]
    image = Draft().whole("diffusion_model.img_emb.proj.4.diff", "img_emb.proj.4.weight", [32])
    for layer in ("blocks.0.cross_attn.k_img", "blocks.0.cross_attn.v_img", "img_emb.proj.1", "img_emb.proj.3"):
        image.pair(f"diffusion_model.{layer}", layer, SQUARE)
    draft.tensors |= image.tensors
    draft.changes |= image.in_wans_diffusers_names().changes
    assert wan_i2v.check(draft) == [
        "lora: 1 of the layers of 'a' have another shape in this model; those were ignored: "
        "diffusion_model.patch_embedding"
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_alpha": 1},
        {"lora_alpha": 1, "use_rslora": True, "rank_pattern": {"to_q": 2}, "alpha_pattern": {r"2\.attn\d\.to_v": 7}},
    ],
)
def test_a_folder_that_peft_saved_has_its_own_strength(wan, tmp_path, settings):
    config = peft.LoraConfig(r=4, target_modules=["to_q", "to_v"], **settings)
    trained, folder = peft.get_peft_model(copy.deepcopy(wan.model), config), wan.folder / tmp_path.name
    for name, parameter in trained.named_parameters():
        if ".lora_" in name:
            parameter.data = 0.3 * noise(name, *parameter.shape)
    trained.save_pretrained(folder)
    draft, before = Draft(), wan.model.state_dict()
    draft.changes = {name: weight - before[name] for name, weight in trained.merge_and_unload().state_dict().items()}
    assert wan.check(draft, folder) == []

    edit_json(folder / "adapter_config.json", lora_alpha=2, alpha_pattern=dict.fromkeys(config.alpha_pattern, 14))
    draft.changes = {name: 2 * change for name, change in draft.changes.items()}
    assert wan.check(draft, folder) == []


def test_a_peft_config_among_several_adapters_is_not_theirs(wan):
    draft = Draft().pair("proj_out", "proj_out", (16, 32))
    path, _ = (draft.save(wan.folder / f"several/{name}.safetensors") for name in ("a", "adapter_model"))
    path.with_name("adapter_config.json").write_text('{"lora_alpha": 1}')
    assert wan.check(draft, path) == []


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ("{", "cannot be read: the adapter_config.json"),
        (json.dumps({"lora_alpha": "big"}), "adapter_config.json.*lora_alpha"),
        (json.dumps({"alpha_pattern": {"(": 1}}), "cannot be read: the adapter_config.json"),
        (json.dumps({"init_lora_weights": "pissa_niter_4"}), "convert it to a plain LoRA"),
    ],
)
def test_a_peft_config_that_cannot_be_followed_is_refused(wan, config, problem):
    path = Draft().pair("blocks.0.attn1.to_v", "", SQUARE).save(wan.folder / "bad/adapter_model.safetensors")
    path.with_name("adapter_config.json").write_text(config)
    with pytest.raises(RequestError, match=f"'a' .*{problem}"):
        wan.generate(path.parent)


@pytest.mark.parametrize(
    ("more", "problem"),
    [
        ({"hada_w1_a": torch.ones(32, 2)}, "not a plain LoRA.*hada_w1_a"),
        ({"weight": torch.ones(SQUARE)}, "not a plain LoRA"),
        ({"lora_A.other.weight": torch.ones(RANK, 32)}, "more than one adapter"),
        ({"lora_B.weight": torch.full((32, RANK), torch.nan)}, "is damaged"),
        ({"lora_B.weight": torch.ones(32, RANK, dtype=torch.int8)}, "is damaged"),
        ({"lora_B.weight": torch.ones(32, RANK + 1)}, "does not fit"),
        ({"alpha": torch.ones(2)}, "does not fit"),
        ({"diff_b": torch.ones(7)}, "does not fit"),
        ({"diff": torch.ones(())}, "does not fit"),
        ({"dora_scale": torch.ones(1, 32)}, "a magnitude for each input"),
    ],
)
def test_a_tensor_that_cannot_be_applied_to_its_layer_is_refused(wan, more, problem):
    draft = Draft().pair(layer := "blocks.0.self_attn.v", layer, SQUARE)
    draft.tensors |= {f"{layer}.{ending}": tensor for ending, tensor in more.items()}
    with pytest.raises(RequestError, match=f"'a' .*{problem}"):
        wan.generate(wan.save(draft))


def test_every_tensor_that_is_left_out_is_named(wan):
    draft = Draft().pair("transformer.blocks.0.attn1.to_v", "blocks.0.attn1.to_v", SQUARE, alpha=-3.0)
    for stem in ("lora_unet_blocks_0_self_attn_v", "lora_te_encoder_block_0", "blocks.9.self_attn.v"):
        draft.tensors |= Draft().pair(stem, "", SQUARE, KOHYA).tensors
    draft.tensors |= {"emb_params": torch.ones(2), "head.head.alpha": torch.tensor(1)}
    lacking, repeated, for_text = (warning.partition("; those were ignored: ") for warning in wan.check(draft))
    assert lacking[::2] == (
        "lora: this model lacks 3 of the layers of 'a'",
        "blocks.9.self_attn.v, emb_params, head.head",
    )
    assert "under another name" in repeated[0] and repeated[2] == "lora_unet_blocks_0_self_attn_v"
    assert "text encoder" in for_text[0] and for_text[2] == "lora_te_encoder_block_0"


def test_a_file_in_fp8_with_a_negative_whole_alpha(wan):
    draft = Draft().pair(layer := "blocks.0.self_attn.v", layer, SQUARE, KOHYA)
    down, up = (tensor.to(torch.float8_e4m3fn) for tensor in draft.tensors.values())
    draft.tensors = dict(zip(draft.tensors, (down, up), strict=True)) | {f"{layer}.alpha": torch.tensor(-3)}
    draft.changes = {"blocks.0.attn1.to_v.weight": -3 / RANK * up.float() @ down.float()}
    assert wan.check(draft) == []


@pytest.mark.parametrize(
    ("prefix", "endings", "alpha"),
    [("", KOHYA, 2.0), ("", DEFAULT, None), ("lora_unet_", KOHYA, 2.0), ("transformer.", DOTTED, None)],
)
def test_qwen_image(qwen, prefix, endings, alpha):
    draft = Draft()
    block = ("attn.to_out.0", "attn.add_v_proj", "img_mlp.net.0.proj", "txt_mod.1")
    for layer in ("img_in", "norm_out.linear", *(f"transformer_blocks.0.{name}" for name in block)):
        draft.pair(spelled(prefix, layer), layer, qwen.model.get_submodule(layer).weight.shape, endings, alpha)
    assert qwen.check(draft) == []


@pytest.mark.parametrize(
    ("prefix", "endings", "alpha"),
    [("diffusion_model.", PEFT, None), ("transformer.", KOHYA, 2.0), ("lora_unet__", KOHYA, 2.0)],
)
def test_z_image_with_fused_attention(z_image, prefix, endings, alpha):
    layers = {f"{block}.attention.qkv": (96, 32) for block in ("layers.0", "noise_refiner.0", "context_refiner.0")}
    layers |= {"layers.1.attention.out": SQUARE, "layers.1.attention.to_v": SQUARE, "final_layer.linear": (16, 32)}
    draft = Draft()
    for layer, shape in layers.items():
        draft.pair(spelled(prefix, layer), layer, shape, endings, alpha)
    draft.changes = convert_z_image_transformer_checkpoint_to_diffusers(draft.changes)
    assert z_image.check(draft) == []


def test_z_image_with_fused_and_split_attention_uses_the_split(z_image):
    draft = Draft().pair("lora_unet_layers_0_attention_qkv", "", (96, 32), KOHYA, 2.0)
    for layer in ("to_q", "to_k", "to_v", "to_out_0", "out"):
        draft.pair(f"lora_unet_layers_0_attention_{layer}", "", SQUARE, KOHYA, 2.0)
    (warning,) = z_image.check_equals_stocks_loader(z_image.save(draft))
    assert warning.endswith("ignored: lora_unet_layers_0_attention_out, lora_unet_layers_0_attention_qkv")


def test_lokr(z_image):
    draft, stem = Draft(), "diffusion_model.layers.0.attention"
    left, first, second = noise("left", 4, 4), 0.2 * noise("first", 8, 2), noise("second", 2, 8)
    parts = {"lokr_w1": left, "lokr_w2_a": first, "lokr_w2_b": second, "alpha": torch.tensor(1.0)}
    draft.tensors = {f"{stem}.to_v.{ending}": tensor for ending, tensor in parts.items()}
    assert z_image.check_equals_stocks_loader(z_image.save(draft)) == []

    parts = {"lokr_w1": left, "lokr_w2": 0.2 * noise("whole", 24, 8), "alpha": torch.tensor(1e10).half()}
    draft.tensors = {f"{stem}.qkv.{ending}": tensor for ending, tensor in parts.items()}
    change = torch.einsum("ab,cd->acbd", left, parts["lokr_w2"]).reshape(96, 32)
    draft.changes = convert_z_image_transformer_checkpoint_to_diffusers({"layers.0.attention.qkv.weight": change})
    assert z_image.check(draft) == []


def test_dora_in_pefts_layout_and_in_kohyas(flux):
    layer, magnitude = "transformer_blocks.0.attn.to_out.0", 2 + noise("magnitude", 32).abs()
    draft = Draft().pair(f"transformer.{layer}", layer, SQUARE)
    draft.tensors[f"transformer.{layer}.lora_magnitude_vector"] = magnitude
    assert flux.check_equals_stocks_loader(flux.save(draft)) == []

    draft = Draft().pair(stem := "lora_unet_double_blocks_0_img_attn_proj", layer, SQUARE, KOHYA, 2.0)
    draft.tensors[f"{stem}.dora_scale"] = magnitude[:, None]
    weight = flux.model.get_submodule(layer).weight.detach()
    direction = torch.nn.functional.normalize(weight + SCALE * draft.changes[f"{layer}.weight"])
    draft.changes[f"{layer}.weight"] = (magnitude[:, None] * direction - weight) / SCALE
    assert flux.check(draft) == []


@pytest.mark.parametrize(
    ("prefix", "endings", "alpha"),
    [("lora_unet_", KOHYA, 2.0), ("diffusion_model.", PEFT, None), ("base_model.model.", PEFT, None)],
)
def test_flux_in_the_original_names(flux, prefix, endings, alpha):
    layers = {"double_blocks.0.txt_attn.qkv": (96, 32), "single_blocks.1.linear1": (224, 32)}
    layers |= {"final_layer.adaLN_modulation.1": (64, 32), "time_in.out_layer": SQUARE}
    draft = Draft()
    for layer, shape in layers.items():
        draft.pair(spelled(prefix, layer), layer, shape, endings, alpha)
    text, single, final, time = draft.changes.values()
    names = [f"transformer_blocks.0.attn.add_{role}_proj" for role in "qkv"]
    names += [f"single_transformer_blocks.1.{name}" for name in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")]
    names += ["norm_out.linear", "time_text_embed.timestep_embedder.linear_2"]
    changes = [*text.chunk(3), *single.split([32, 32, 32, 128]), torch.cat([final[32:], final[:32]]), time]
    draft.changes = {f"{name}.weight": change for name, change in zip(names, changes, strict=True)}
    assert flux.check(draft) == []


def test_flux_from_xlabs_and_onetrainer_equals_stocks_loader(flux):
    xlabs, endings = Draft(), ("down.weight", "up.weight")
    for name, rows in {"qkv_lora1": 96, "qkv_lora2": 96, "proj_lora1": 32, "proj_lora2": 32}.items():
        xlabs.pair(f"double_blocks.0.processor.{name}", "", (rows, 32), endings)
    xlabs.pair("single_blocks.0.processor.qkv_lora", "", (96, 32), endings)
    xlabs.pair("single_blocks.0.processor.proj_lora", "", (32, 160), endings)
    onetrainer = Draft().pair("lora_transformer_transformer_blocks_0_attn_to_out_0", "", SQUARE, KOHYA, 3.0)
    onetrainer.pair("lora_te1_text_model_encoder_layers_0_mlp_fc1", "", (64, 32), KOHYA, 3.0)
    onetrainer.pair("lora_te1_text_model_encoder_layers_0_self_attn_q_proj", "", SQUARE, KOHYA, 3.0)
    for draft in (xlabs, onetrainer):
        assert flux.check_equals_stocks_loader(flux.save(draft)) == []


@pytest.mark.parametrize(
    ("stem", "endings"),
    [
        ("text_encoders.clip_l.transformer.text_model.encoder.layers.0.self_attn.v_proj", KOHYA),
        ("text_encoder.text_model.encoder.layers.0.self_attn.v_proj.lora_linear_layer", ("down.weight", "up.weight")),
        ("text_encoder.text_model.encoder.layers.0.self_attn.to_v_lora", ("down.weight", "up.weight")),
    ],
)
def test_a_flux_adapter_for_clip_alone_with_t5_named(flux, stem, endings):
    draft = Draft().pair(stem, "encoder.layers.0.self_attn.v_proj", SQUARE, endings)
    draft.tensors |= Draft().pair("lora_te3_encoder_block_0_layer_0_SelfAttention_q", "", SQUARE, KOHYA).tensors
    clip = flux.pipeline.text_encoder
    (warning,) = flux.check(draft, model=getattr(clip, "text_model", clip))
    assert "text encoder" in warning and "lora_te3_" in warning


def test_a_flux_norm_that_is_given_whole(flux):
    name, value = "single_transformer_blocks.0.attn.norm_q.weight", 6 * noise("norm", 16)
    draft = Draft()
    draft.tensors = {"single_blocks.0.norm.query_norm.scale": value}
    draft.changes = {name: value - flux.model.get_parameter(name).detach()}
    assert flux.check(draft) == []


def test_kohyas_flux_layers_at_the_real_width_have_stocks_bits(tmp_path):
    """Diffusers' reader knows only that width. The rank and the alpha's dtype are such that the scale rounds."""
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1)
    shapes = {"attn_qkv": (3, 1), "attn_proj": (1, 1), "mlp_0": (4, 1), "mlp_2": (1, 4), "mod_lin": (6, 1)}
    shapes = {f"double_blocks_0_{side}_{name}": shape for side in ("img", "txt") for name, shape in shapes.items()}
    shapes |= {"single_blocks_0_linear1": (7, 1), "single_blocks_0_linear2": (1, 5)}
    shapes |= {"single_blocks_0_modulation_lin": (3, 1)}
    tensors = {}
    for name, (outputs, inputs) in shapes.items():
        down, up = noise(name, 3, inputs * 3072), noise(f"{name} up", outputs * 3072, 3)
        if "txt_attn_qkv" in name:
            up = torch.block_diag(*up[:, :1].chunk(3))
        parts = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(1.0)}
        tensors |= {f"lora_unet_{name}.{ending}": tensor.bfloat16() for ending, tensor in parts.items()}
    safetensors.torch.save_file(tensors, path := tmp_path / "a.safetensors")
    adapter = read_adapter(path, model.bfloat16(), TRANSFORMER_LAYOUT, torch.device("cpu"), torch.bfloat16)
    ours = {f"transformer.{name}.lora_A.weight": update.down for name, update in adapter.updates}
    ours |= {f"transformer.{name}.lora_B.weight": update.up for name, update in adapter.updates}
    torch.testing.assert_close(ours, FluxLoraLoaderMixin.lora_state_dict(tensors), rtol=0, atol=0)
    assert adapter.ignored == () and all(update.alpha == update.divisor for _, update in adapter.updates)
