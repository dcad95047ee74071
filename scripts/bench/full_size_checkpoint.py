"""A checkpoint with the shapes of Wan2.1-T2V-1.3B and random weights, written a shard at a time."""

import json
import random
import shutil
from pathlib import Path

import diffusers
import safetensors.torch
import torch
import transformers

from tests.support.checkpoints import build_wan21

_SHARD_BYTES = 25 * 10**8
"""The hub's shards hold up to 5 GB of float32, so this splits bf16 weights as it does."""
_NOISE_LENGTH = 2**24 - 3
"""A prime, so that rows do not repeat."""
_DONE = "complete"


def components() -> dict[str, torch.nn.Module]:
    """On the meta device, each in the dtype in which it is stored."""
    text = transformers.UMT5Config(
        vocab_size=256384,
        d_model=4096,
        d_kv=64,
        d_ff=10240,
        num_layers=24,
        num_heads=64,
        architectures=["UMT5EncoderModel"],
    )
    with torch.device("meta"):
        transformer = diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30)
        return {
            "text_encoder": transformers.UMT5EncoderModel(text).bfloat16(),
            "transformer": transformer.bfloat16(),
            "vae": diffusers.AutoencoderKLWan(),
        }


def size_bytes() -> int:
    return sum(parameter.nbytes for module in components().values() for parameter in module.parameters())


def is_complete(folder: Path) -> bool:
    return (folder / _DONE).exists()


def build(folder: Path) -> None:
    build_wan21(folder)  # For its tokenizer, scheduler and index.
    noise = _Noise()
    for name, module in components().items():
        shutil.rmtree(folder / name)
        if isinstance(module, transformers.PreTrainedModel):
            module.config.save_pretrained(folder / name)
            _write_weights(module, folder / name / "model", noise)
        else:
            module.save_config(folder / name)
            _write_weights(module, folder / name / "diffusion_pytorch_model", noise)
    (folder / _DONE).touch()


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


def _write_weights(module: torch.nn.Module, stem: Path, noise: _Noise) -> None:
    """As on the hub, a tied weight is stored once."""
    parameters = {name: value for name, value in module.named_parameters() if name != "encoder.embed_tokens.weight"}
    shards: list[list[str]] = [[]]
    for name, parameter in parameters.items():
        if shards[-1] and parameter.nbytes + sum(parameters[other].nbytes for other in shards[-1]) > _SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = Path(f"{stem}{part}.safetensors")
        safetensors.torch.save_file(
            {name: noise.like(name, parameters[name]) for name in names}, path, {"format": "pt"}
        )
        files |= dict.fromkeys(names, path.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(value.nbytes for value in parameters.values())}, "weight_map": files}
        Path(f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))
