"""A hub cache of tiny checkpoints in the hub's own layout: its shards, its null components and its key names.

`save_pretrained` would write today's layout, which is not what people download, so every file is written here.
"""

import copy
import functools
import json
import re
import zlib

import diffusers
import safetensors.torch
import tokenizers
import torch
import transformers

from tests.support.checkpoints import WIDTH, _randomise, build_lora
from tests.support.hub_configs import CHECKPOINTS, LANGUAGE_MODELS
from tests.support.image_checkpoints import save_lora

_COMMIT = "c" * 40
_SETTINGS = ("_class_name", "boundary_ratio", "expand_timesteps")
_HUB_KEYS = {
    "UMT5EncoderModel": [(r"encoder\.embed_tokens\..*", "")],
    "T5EncoderModel": [(r"encoder\.embed_tokens\..*", "")],
    "CLIPTextModel": [(r"^(text_model\.)?", "text_model.")],
    "CLIPVisionModelWithProjection": [(r"^(?!vision_model|visual_projection)", "vision_model.")],
    "Qwen2_5_VLForConditionalGeneration": [(r"^model\.language_model\.", "model."), (r"^model\.visual\.", "visual.")],
    "Qwen3Model": [(r"^", "model.")],
}
"""How the hub names a class's weights. An empty name is a tied weight, which is not stored."""
_SPARE_WEIGHTS = {
    "FastVideo/FastWan2.1-T2V-1.3B-Diffusers": {
        "to_gate_compress.weight": (WIDTH, WIDTH),
        "to_gate_compress.bias": (WIDTH,),
    },
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": {"attn2.norm_added_q.weight": (WIDTH,)},
}
"""What each block of the transformer holds that Diffusers has no layer for."""
_QWEN_LAYERS = ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "attn.add_k_proj", "attn.add_v_proj")
_UNSHARDED = ("Autoencoder", "CLIP")
_BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())


class HubCache:
    """It builds each repository when that is first asked for."""

    def __init__(self, folder):
        self.folder = folder
        self._components = {}

    def checkpoint(self, hub_id):
        folder = self._snapshot(hub_id)
        if hub_id not in self._components:
            self._components[hub_id] = _write_checkpoint(folder, hub_id)
        return folder

    def stock(self, hub_id):
        """The pipeline of the modules that the files were written from, so that it owes nothing to any loader."""
        folder, entries = self.checkpoint(hub_id), CHECKPOINTS[hub_id]
        parts = {name: value for name, value in entries.items() if name != "_class_name"} | self._components[hub_id]
        for name, kind in parts.items():
            if isinstance(kind, str):
                parts[name] = getattr(transformers, kind).from_pretrained(folder / name)
        pipeline = getattr(diffusers, entries["_class_name"])(**parts)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def language_model(self, hub_id):
        folder = self._snapshot(hub_id)
        _write_model(folder, LANGUAGE_MODELS[hub_id], torch.bfloat16)
        _write_qwen_tokenizer(folder)

    def adapter(self, name):
        """It has the keys of the Lightning adapters."""
        owner, repository, file = name.split("/", 2)
        path = self._snapshot(f"{owner}/{repository}") / file
        path.parent.mkdir(exist_ok=True)
        if "Qwen" in repository:
            stems = [f"transformer_blocks.{block}.{layer}" for block in (0, 1) for layer in _QWEN_LAYERS]
            layers = dict.fromkeys(stems, (WIDTH, WIDTH))
            return save_lora(path, layers, "lora_down.weight", "lora_up.weight", alpha=4.0)
        return build_lora(path, "original")

    def _snapshot(self, hub_id):
        repository = self.folder / f"models--{hub_id.replace('/', '--')}"
        for part in ("refs", f"snapshots/{_COMMIT}"):
            (repository / part).mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(_COMMIT)
        return repository / "snapshots" / _COMMIT


def write_configs(folder, hub_id):
    """Only the JSON files of the models and the scheduler. Returns the folder."""
    index = {}
    for name, entry in CHECKPOINTS[hub_id].items():
        if name in _SETTINGS:
            index[name] = entry
        elif not isinstance(entry, dict):
            index[name] = [entry and "transformers", entry]
        else:
            index[name] = ["diffusers" if "_class_name" in entry else "transformers", _class_name(entry)]
            _write_json(folder / name / ("scheduler_config.json" if name == "scheduler" else "config.json"), entry)
    _write_json(folder / "model_index.json", index)
    return folder


def _write_checkpoint(folder, hub_id):
    write_configs(folder, hub_id)
    components, dtype = {}, torch.float32 if "Wan" in hub_id else torch.bfloat16
    for name, entry in CHECKPOINTS[hub_id].items():
        if name == "scheduler":
            components[name] = getattr(diffusers, entry["_class_name"]).from_config(entry)
        elif isinstance(entry, dict):
            spare = _SPARE_WEIGHTS.get(hub_id) if name == "transformer" else None
            components[name] = _write_model(folder / name, entry, dtype, spare)
        elif entry and name not in _SETTINGS:
            _WRITERS[entry](folder / name)
    return components


def _class_name(config):
    """Z-Image's index names the bare Qwen3, though its files are those of the whole language model."""
    return config.get("_class_name") or config["architectures"][0].replace("ForCausalLM", "Model")


@functools.cache
def _model(config_json, name, dtype):
    """Checkpoints share a component where their configs do, as Wan's share their text encoder."""
    config = json.loads(config_json)
    if "_class_name" in config:
        model = getattr(diffusers, config["_class_name"]).from_config(config)
    else:
        cls = getattr(transformers, _class_name(config))
        model = cls(cls.config_class.from_dict(copy.deepcopy(config)))
        if hasattr(model, "shared"):
            model.encoder.embed_tokens = model.shared
    _randomise(model, torch.Generator().manual_seed(zlib.crc32(name.encode())))
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype).float()
    return model.eval()


def _write_model(folder, config, dtype, spare=None):
    model, kind, tensors = _model(json.dumps(config), folder.name, dtype), _class_name(config), {}
    for key, tensor in model.state_dict().items():
        for pattern, replacement in _HUB_KEYS.get(kind, ()):
            key = re.sub(pattern, replacement, key, count=1)
        if key:
            tensors[key] = tensor.to(dtype, copy=True)
    for key, shape in (spare or {}).items():
        tensors |= {f"blocks.{block}.{key}": torch.ones(shape) for block in range(config["num_layers"])}
    _write_json(folder / "config.json", config)
    stem = "diffusion_pytorch_model" if "_class_name" in config else "model"
    count, files, keys = 1 if kind.startswith(_UNSHARDED) else 3, {}, list(tensors)
    for shard in range(count):
        file = f"{stem}-{shard + 1:05}-of-{count:05}.safetensors" if count > 1 else f"{stem}.safetensors"
        own = keys[shard * len(keys) // count : (shard + 1) * len(keys) // count]
        safetensors.torch.save_file({key: tensors[key] for key in own}, folder / file, {"format": "pt"})
        files |= dict.fromkeys(own, file)
    if count > 1:
        index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())}, "weight_map": files}
        _write_json(folder / f"{stem}.safetensors.index.json", index)
    return model


def _write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def _write_t5_tokenizer(folder):
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    pieces = [*special.values(), "▁", *map(chr, range(33, 127))]
    core = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    core.post_processor = tokenizers.processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    settings = {"tokenizer_class": "T5Tokenizer", "extra_ids": 0, "model_max_length": 512}
    _write_json(folder / "tokenizer_config.json", settings | special)
    core.save(str(folder / "tokenizer.json"))


def _write_bpe(folder, symbols, settings):
    """These have no tokenizer.json."""
    _write_json(folder / "vocab.json", {symbol: number for number, symbol in enumerate(symbols)})
    _write_json(folder / "tokenizer_config.json", settings)
    (folder / "merges.txt").write_text("#version: 0.2\n")


def _write_clip_tokenizer(folder):
    symbols = [*_BYTES, *(f"{symbol}</w>" for symbol in _BYTES), "<|startoftext|>", "<|endoftext|>"]
    _write_bpe(folder, symbols, {"tokenizer_class": "CLIPTokenizer", "model_max_length": 77})


def _write_qwen_tokenizer(folder):
    added = enumerate(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], len(_BYTES))
    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": {number: {"content": token, "special": True} for number, token in added},
        "eos_token": "<|im_end|>",
        "chat_template": "{% for message in messages %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}",
    }
    _write_bpe(folder, _BYTES, settings)


def _write_image_processor(folder):
    size = {"height": 224, "width": 224}
    settings = {"image_processor_type": "CLIPImageProcessor", "size": size, "crop_size": size, "do_center_crop": False}
    _write_json(folder / "preprocessor_config.json", settings)


_WRITERS = {
    "T5TokenizerFast": _write_t5_tokenizer,
    "CLIPTokenizer": _write_clip_tokenizer,
    "Qwen2Tokenizer": _write_qwen_tokenizer,
    "CLIPImageProcessor": _write_image_processor,
}
