"""Saves a model's tensors as other tools do: under the original names, in fp8, or as GGUF."""

import re

import pytest
import safetensors.torch
import torch

_BLOCK = r"^encoder\.block\.(\d+)\.layer\."
WAN_TRANSFORMER = [
    (r"^condition_embedder\.(time|text)_embedder\.linear_1", r"\1_embedding.0"),
    (r"^condition_embedder\.(time|text)_embedder\.linear_2", r"\1_embedding.2"),
    (r"^condition_embedder\.time_proj", "time_projection.1"),
    (r"^scale_shift_table", "head.modulation"),
    (r"^proj_out", "head.head"),
    (r"scale_shift_table", "modulation"),
    (r"attn1", "self_attn"),
    (r"attn2", "cross_attn"),
    (r"to_(q|k|v|o)(ut\.0)?", r"\1"),
    (r"ffn\.net\.(\d)(\.proj)?", r"ffn.\1"),
    (r"norm2", "norm3"),
]
WAN_T5 = [
    (r"^shared", "token_embedding"),
    (r"^encoder\.final_layer_norm", "norm"),
    (_BLOCK + r"0\.SelfAttention\.relative_attention_bias", r"blocks.\1.pos_embedding.embedding"),
    (_BLOCK + r"0\.SelfAttention", r"blocks.\1.attn"),
    (_BLOCK + r"0\.layer_norm", r"blocks.\1.norm1"),
    (_BLOCK + r"1\.layer_norm", r"blocks.\1.norm2"),
    (_BLOCK + r"1\.DenseReluDense", r"blocks.\1.ffn"),
    ("wi_0", "gate.0"),
    ("wi_1", "fc1"),
    (r"\.wo\.", ".fc2."),
]
LLAMA_CPP_T5 = [
    (r"^shared", "token_embd"),
    (r"^encoder\.final_layer_norm", "enc.output_norm"),
    (_BLOCK, r"enc.blk.\1.#"),
    (r"#0\.SelfAttention\.relative_attention_bias", "attn_rel_b"),
    (r"#0\.SelfAttention\.", "attn_"),
    (r"#0\.layer_norm", "attn_norm"),
    (r"#1\.layer_norm", "ffn_norm"),
    (r"#1\.DenseReluDense\.wi_0", "ffn_gate"),
    (r"#1\.DenseReluDense\.wi_1", "ffn_up"),
    (r"#1\.DenseReluDense\.wo", "ffn_down"),
]

LDM_VAE = [
    (r"down_blocks\.(\d)\.resnets", r"down.\1.block"),
    (r"down_blocks\.(\d)\.downsamplers\.0", r"down.\1.downsample"),
    (r"up_blocks\.(\d)\.resnets", lambda m: f"up.{3 - int(m[1])}.block"),
    (r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"up.{3 - int(m[1])}.upsample"),
    (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
    (r"mid_block\.attentions\.0", "mid.attn_1"),
    (r"to_([qkv])", r"\1"),
    (r"to_out\.0", "proj_out"),
    ("group_norm", "norm"),
    ("conv_shortcut", "nin_shortcut"),
    ("conv_norm_out", "norm_out"),
]


def wan_vae(resnets, is_grouped):
    """Wan 2.2's VAE groups its layers by resolution."""
    flat = [
        (r"down_blocks", "downsamples"),
        (r"up_blocks\.(\d)\.resnets\.(\d)", lambda m: f"upsamples.{int(m[1]) * (resnets + 2) + int(m[2])}"),
        (r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"upsamples.{int(m[1]) * (resnets + 2) + resnets + 1}"),
    ]
    grouped = [
        (r"(up|down)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples"),
        (r"down_blocks\.(\d)\.downsampler", rf"downsamples.\1.downsamples.{resnets}"),
        (r"up_blocks\.(\d)\.upsampler", rf"upsamples.\1.upsamples.{resnets + 1}"),
    ]
    inner = {"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6"}
    outer = {"conv_in": "conv1", "norm_out": "head.0", "conv_out": "head.2", "conv_shortcut": "shortcut"}
    middle = {"resnets.0": "0", "attentions.0": "1", "resnets.1": "2"}
    return [
        *inner.items(),
        *outer.items(),
        *((f"mid_block.{ours}", f"middle.{theirs}") for ours, theirs in middle.items()),
        ("^quant_conv", "conv1"),
        ("^post_quant_conv", "conv2"),
        *(grouped if is_grouped else flat),
    ]


def tensors_of(checkpoint, component):
    (path,) = (checkpoint / component).glob("*.safetensors")
    return safetensors.torch.load(path.read_bytes())


def renamed(tensors, rules=(), prefix=""):
    def rename(key):
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        return prefix + key

    return {rename(key): tensor for key, tensor in tensors.items()}


def save(tensors, path):
    safetensors.torch.save_file({key: one.contiguous().clone() for key, one in tensors.items()}, path, {"format": "pt"})
    return path


def in_fp8(tensors, scale_name=None, dtype=torch.float8_e4m3fn, by_row=False):
    """What to store, and the values that it stands for."""
    stored, values = dict(tensors), dict(tensors)
    for key, tensor in tensors.items():
        if scale_name is None:
            stored[key] = tensor.to(dtype)
            values[key] = stored[key].float()
        elif key.endswith(".weight") and tensor.ndim >= 2:
            scale = tensor.abs().amax(tuple(range(by_row, tensor.ndim)), keepdim=by_row).clamp(min=1e-6) / 448
            stored[key], stored[f"{key.removesuffix('weight')}{scale_name}"] = (tensor / scale).to(dtype), scale
            values[key] = stored[key].float() * scale
    return stored, values


def save_gguf(tensors, path, kind, rules=()):
    """Matrices are quantised, and the rest kept in float32. Returns the values that the file stands for."""
    gguf = pytest.importorskip("gguf")
    writer, kind, values = gguf.GGUFWriter(path, "wan"), gguf.GGMLQuantizationType[kind], {}
    for (key, tensor), name in zip(tensors.items(), renamed(tensors, rules), strict=True):
        if tensor.ndim == 2 and tensor.shape[1] % 32 == 0:
            blocks = gguf.quants.quantize(tensor.numpy(), kind)
            writer.add_tensor(name, blocks, raw_dtype=kind)
            values[key] = torch.from_numpy(gguf.quants.dequantize(blocks, kind))
        else:
            writer.add_tensor(name, tensor.numpy())
            values[key] = tensor
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values
