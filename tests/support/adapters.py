"""Adapter files in any layout, and their oracle: stock Diffusers with the same update added to its weights."""

import contextlib
import zlib

import safetensors.torch
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

from tests.support.stock import START, frames_of

PEFT = "lora_A.weight", "lora_B.weight"
KOHYA = "lora_down.weight", "lora_up.weight"
RANK = 4


def noise(name, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


class Draft:
    """A file's tensors, and in `changes` what they add to each weight at scale 1."""

    def __init__(self):
        self.tensors, self.changes = {}, {}

    def pair(self, stem, layer, shape, endings=PEFT, alpha=None, strength=None):
        """`shape` is the weight's. `strength` is what settings outside the tensors make of the pair."""
        down, up = noise(f"{stem} down", RANK, shape[1]) / shape[1] ** 0.5, 0.5 * noise(f"{stem} up", shape[0], RANK)
        self.tensors |= {f"{stem}.{endings[0]}": down, f"{stem}.{endings[1]}": up}
        if alpha:
            self.tensors[f"{stem}.alpha"] = torch.tensor(alpha)
        self.changes[f"{layer}.weight"] = (strength or (alpha or RANK) / RANK) * up @ down
        return self

    def whole(self, key, parameter, shape, size=0.5):
        self.tensors[key] = self.changes[parameter] = size * noise(key, *shape)
        return self

    def save(self, path):
        path.parent.mkdir(exist_ok=True)
        safetensors.torch.save_file(self.tensors, path)
        return path

    def in_wans_diffusers_names(self):
        """The names are those that Diffusers gives a whole checkpoint of the original model."""
        self.changes = convert_wan_transformer_to_diffusers(dict(self.changes))
        return self


def wan_with_everything():
    """As adapters that are extracted from a distilled model: pairs, biases, norms, modulation and the patches."""
    draft = Draft()
    for layer in ("blocks.1.self_attn.v", "blocks.1.cross_attn.k", "blocks.2.cross_attn.v"):
        draft.pair(f"diffusion_model.{layer}", layer, (32, 32), KOHYA, alpha=2.0)
        draft.whole(f"diffusion_model.{layer}.diff_b", f"{layer}.bias", [32], 0.2)
    draft.pair("diffusion_model.head.head", "head.head", (16, 32), KOHYA, alpha=1.0)
    draft.pair("diffusion_model.text_embedding.2", "text_embedding.2", (32, 32), KOHYA)
    for key, parameter, shape in (
        ("blocks.1.norm3.diff", "blocks.1.norm3.weight", [32]),
        ("blocks.0.cross_attn.norm_k.diff", "blocks.0.cross_attn.norm_k.weight", [32]),
        ("blocks.2.diff_m", "blocks.2.modulation", [1, 6, 32]),
        ("head.diff_m", "head.modulation", [1, 2, 32]),
        ("patch_embedding.diff", "patch_embedding.weight", [32, 4, 1, 2, 2]),
    ):
        draft.whole(f"diffusion_model.{key}", parameter, shape, 0.2)
    return draft.in_wans_diffusers_names()


@contextlib.contextmanager
def changed(model, changes, scale=1.0):
    parameters = {name: model.get_parameter(name) for name in changes}
    before = {name: parameter.data for name, parameter in parameters.items()}
    try:
        for name, parameter in parameters.items():
            parameter.data = before[name] + scale * changes[name]
        yield
    finally:
        for name, parameter in parameters.items():
            parameter.data = before[name]


def generate(ours, **fields):
    """The frames and the warnings."""
    jobs = ours.jobs(**fields)
    return frames_of(ours.runner.run(jobs, START)), jobs[0].warnings
