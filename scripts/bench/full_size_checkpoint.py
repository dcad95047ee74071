"""A checkpoint laid out as Wan-AI/Wan2.1-T2V-1.3B-Diffusers is on the hub, with random weights.

Its config files are as old as the hub's, so they lack the keys that Diffusers has added since.
"""

import json
import random
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import safetensors.torch
import torch
import transformers

PROMPT = "a red fox trots through deep snow at dawn, seen from a low angle"
NEGATIVE_PROMPT = "blurred, static, overexposed, subtitles, low quality, deformed"

_TEXT_ENCODER = {
    "architectures": ["UMT5EncoderModel"],
    "model_type": "umt5",
    "transformers_version": "4.48.0.dev0",
    "torch_dtype": "float32",
    "vocab_size": 256384,
    "num_layers": 24,
    "num_decoder_layers": 24,
    "d_model": 4096,
    "d_ff": 10240,
    "d_kv": 64,
    "num_heads": 64,
    "feed_forward_proj": "gated-gelu",
    "dense_act_fn": "gelu_new",
    "is_encoder_decoder": True,
    "scalable_attention": True,
    "tie_word_embeddings": False,
}
_TRANSFORMER = {
    "num_layers": 30,
    "num_attention_heads": 12,
    "attention_head_dim": 128,
    "ffn_dim": 8960,
    "text_dim": 4096,
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": [1, 2, 2],
    "image_dim": None,
    "added_kv_proj_dim": None,
}
_VAE = {"base_dim": 96, "z_dim": 16, "dim_mult": [1, 2, 4, 4], "temperal_downsample": [False, True, True]}
_SCHEDULER = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
_SHRUNK = {
    "text_encoder": {"vocab_size": 512, "num_layers": 6, "d_model": 64, "d_ff": 160, "d_kv": 16, "num_heads": 4},
    "transformer": {"num_layers": 3, "num_attention_heads": 1, "ffn_dim": 256, "text_dim": 64},
    "vae": {"base_dim": 8},
}
_CLASSES = {
    "scheduler": ["diffusers", "UniPCMultistepScheduler"],
    "text_encoder": ["transformers", "UMT5EncoderModel"],
    "tokenizer": ["transformers", "T5TokenizerFast"],
    "transformer": ["diffusers", "WanTransformer3DModel"],
    "transformer_2": [None, None],  # Diffusers has saved this, and `boundary_ratio`, since Wan 2.2.
    "vae": ["diffusers", "AutoencoderKLWan"],
}
_SHARD_PARAMETERS = 125 * 10**7
"""The hub's shards hold up to 5 GB of float32."""
_NOISE_LENGTH = 2**24 - 3
"""A prime, so that rows do not repeat."""
_DONE = "complete"


@dataclass(frozen=True)
class Checkpoint:
    shrunk: bool = False
    """Narrow and shallow, but with the same files, key names and compression."""
    stored_as: str = "float32"
    """The hub has float32. bfloat16 halves the files of the text encoder and the transformer."""

    def __str__(self) -> str:
        return f"{'shrunk' if self.shrunk else 'full-size'} checkpoint, stored as {self.stored_as}"

    def models(self) -> dict[str, torch.nn.Module]:
        """On the meta device, each in the dtype in which it is stored."""
        configs, dtype = self._configs(), getattr(torch, self.stored_as)
        with torch.device("meta"):
            models = {
                "text_encoder": transformers.UMT5EncoderModel(transformers.UMT5Config(**configs["text_encoder"])),
                "transformer": diffusers.WanTransformer3DModel(**configs["transformer"]),
                "vae": diffusers.AutoencoderKLWan(**configs["vae"]),
            }
        return {name: model if name == "vae" else torch.nn.Module.to(model, dtype) for name, model in models.items()}

    def size_bytes(self) -> int:
        return sum(weight.nbytes for model in self.models().values() for weight in _stored_weights(model).values())

    def is_in(self, folder: Path) -> bool:
        return (folder / _DONE).exists() and (folder / _DONE).read_text() == str(self)

    def build(self, folder: Path) -> None:
        """It holds one shard in memory at a time."""
        configs, noise, full_size = self._configs(), _Noise(), Checkpoint().models()
        _write_json(folder / "model_index.json", _saved_by_diffusers("WanPipeline", boundary_ratio=None, **_CLASSES))
        scheduler = _saved_by_diffusers(_CLASSES["scheduler"][1], **_SCHEDULER)
        _write_json(folder / "scheduler/scheduler_config.json", scheduler)
        _tokenizer(configs["text_encoder"]["vocab_size"]).save_pretrained(folder / "tokenizer")
        for name, model in self.models().items():
            config, stem = configs[name], "model"
            if name != "text_encoder":
                scale = {key: value for key, value in model.config.items() if key.startswith("latents_")}
                config, stem = _saved_by_diffusers(_CLASSES[name][1], **config, **scale), "diffusion_pytorch_model"
            _write_json(folder / name / "config.json", config)
            shard_parameters = _SHARD_PARAMETERS * model.num_parameters() // full_size[name].num_parameters()
            _write_weights(_stored_weights(model), folder / name / stem, shard_parameters, noise)
        (folder / _DONE).write_text(str(self))

    def _configs(self) -> dict[str, dict[str, Any]]:
        real = {"text_encoder": _TEXT_ENCODER, "transformer": _TRANSFORMER, "vae": _VAE}
        return {name: config | (_SHRUNK[name] if self.shrunk else {}) for name, config in real.items()}


class _Noise:
    """Cuts weights from one ring of noise: drawing seven billion numbers would take minutes."""

    def __init__(self) -> None:
        self._ring = torch.randn(_NOISE_LENGTH, generator=torch.Generator().manual_seed(0)).repeat(2)
        self._random = random.Random(0)

    def like(self, name: str, shape: torch.Tensor) -> torch.Tensor:
        """Scaled so that activations stay near 1: overflows and denormals would change the timings."""
        if name.endswith("bias"):
            mean, deviation = 0.0, 0.05
        elif shape.squeeze().ndim <= 1:
            mean, deviation = 0.7, 0.1
        else:
            mean, deviation = 0.0, shape[0].numel() ** -0.5
        weight = torch.empty(shape.shape, dtype=shape.dtype)
        for piece in weight.view(-1).split(_NOISE_LENGTH):
            start = self._random.randrange(_NOISE_LENGTH)
            piece.copy_(self._ring[start : start + len(piece)]).mul_(deviation).add_(mean)
        return weight


def _tokenizer(rows: int) -> transformers.T5Tokenizer:
    """A unigram vocabulary about as large as the real one. The prompts' words come last, and take a token each."""
    words = dict.fromkeys(f"▁{word}" for word in f"{PROMPT} {NEGATIVE_PROMPT}".replace(",", "").split())
    first = ["<pad>", "</s>", "<unk>", "▁", *string.printable.strip()]
    filler = (f"<piece_{number}>" for number in range(rows - len(first) - len(words)))
    return transformers.T5Tokenizer([(piece, -1.0) for piece in (*first, *filler, *words)], extra_ids=0)


def _saved_by_diffusers(class_name: str, **values: object) -> dict[str, object]:
    return {"_class_name": class_name, "_diffusers_version": "0.33.0.dev0", **values}


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values, indent=2))


def _stored_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """As on the hub, the text encoder's embedding is stored once, as `shared.weight`."""
    return {name: weight for name, weight in model.named_parameters() if name != "encoder.embed_tokens.weight"}


def _write_weights(weights: dict[str, torch.Tensor], stem: Path, shard_parameters: int, noise: _Noise) -> None:
    shards: list[list[str]] = [[]]
    for name, weight in weights.items():
        if shards[-1] and weight.numel() + sum(weights[other].numel() for other in shards[-1]) > shard_parameters:
            shards.append([])
        shards[-1].append(name)
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = Path(f"{stem}{part}.safetensors")
        safetensors.torch.save_file({name: noise.like(name, weights[name]) for name in names}, path, {"format": "pt"})
        files |= dict.fromkeys(names, path.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(weight.nbytes for weight in weights.values())}, "weight_map": files}
        _write_json(Path(f"{stem}.safetensors.index.json"), index)
