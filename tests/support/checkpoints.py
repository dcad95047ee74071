"""Tiny Wan checkpoints with random weights. They compress as the real models do, so the same size rules apply."""

import json
import zlib

import diffusers
import safetensors.torch
import tokenizers
import torch
import transformers

from stagepipe.protocol.files import FileLayout
from stagepipe.worker.io.folders import SharedFolders

WIDTH = 32
_BLOCKS = 3
_LORA_LAYERS = {
    **{
        f"{ours}.{layer}": (f"{theirs}.{letter}", WIDTH, WIDTH)
        for ours, theirs in (("attn1", "self_attn"), ("attn2", "cross_attn"))
        for layer, letter in (("to_q", "q"), ("to_k", "k"), ("to_v", "v"), ("to_out.0", "o"))
    },
    "ffn.net.0.proj": ("ffn.0", WIDTH, 64),
    "ffn.net.2": ("ffn.2", 64, WIDTH),
}
"""Diffusers' names, each with the original one and the layer's input and output widths."""


def build_wan21(folder, seed=0, scheduler=None):
    return _save(diffusers.WanPipeline(**_parts(scheduler), transformer=_transformer()), folder, seed)


def tiny(tmp_path_factory, name):
    """That checkpoint's folder, built once for a test session. Copy it before changing it."""
    folder = tmp_path_factory.getbasetemp() / f"tiny_{name}"
    if not folder.exists():
        _save(_PIPELINES[name](), folder, seed=0)
        if name.startswith("fastwan"):
            edit_json(folder / "model_index.json", _class_name="WanDMDPipeline")
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def build_lora(path, key_format="diffusers", rank=4, metadata=None):
    """Its weights follow from the file's name. The original format gets biases, as distilling adapters have."""
    generator, tensors = torch.Generator().manual_seed(zlib.crc32(path.name.encode())), {}
    for block in range(_BLOCKS):
        for layer, (original, inputs, outputs) in _LORA_LAYERS.items():
            down = torch.randn(rank, inputs, generator=generator) / inputs**0.5
            up = 0.3 * torch.randn(outputs, rank, generator=generator)
            if key_format == "diffusers":
                name, parts = f"transformer.blocks.{block}.{layer}", {"lora_A.weight": down, "lora_B.weight": up}
            elif key_format == "original":
                name = f"diffusion_model.blocks.{block}.{original}"
                parts = {"lora_down.weight": down, "lora_up.weight": up, "diff_b": 0.1 * up[:, 0]}
            else:
                name = f"lora_unet_blocks_{block}_{original.replace('.', '_')}"
                parts = {"lora_down.weight": down.half(), "lora_up.weight": up.half(), "alpha": torch.tensor(3.0)}
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    safetensors.torch.save_file(tensors, path, metadata and {"lora_adapter_metadata": json.dumps(metadata)})
    return path


def _wan21():
    return diffusers.WanPipeline(**_parts(), transformer=_transformer())


def _wan22():
    experts = {"transformer": _transformer(), "transformer_2": _transformer()}
    return diffusers.WanPipeline(**_parts(), **experts, boundary_ratio=0.875)


def _wan_ti2v():
    vae = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    return diffusers.WanPipeline(**_parts(**vae), transformer=_transformer(), expand_timesteps=True)


def _wan_i2v(**transformer):
    size = {"height": 32, "width": 32}
    clip = transformers.CLIPVisionConfig(
        hidden_size=WIDTH, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, image_size=32, patch_size=8
    )
    return diffusers.WanImageToVideoPipeline(
        **_parts(),
        transformer=_transformer(12, image_dim=WIDTH, added_kv_proj_dim=WIDTH, **transformer),
        image_encoder=transformers.CLIPVisionModelWithProjection(clip),
        image_processor=transformers.CLIPImageProcessorPil(size=size, crop_size=size),
    )


def _wan22_i2v():
    experts = {"transformer": _transformer(12), "transformer_2": _transformer(12)}
    return diffusers.WanImageToVideoPipeline(**_parts(), **experts, boundary_ratio=0.875)


_PIPELINES = {
    "wan21": _wan21,
    "wan22": _wan22,
    "wan_ti2v": _wan_ti2v,
    "wan_i2v": _wan_i2v,
    "wan_flf2v": lambda: _wan_i2v(pos_embed_seq_len=2 * 17),
    "wan22_i2v": _wan22_i2v,
    "fastwan": _wan21,
    "fastwan_ti2v": _wan_ti2v,
}


def _parts(scheduler=None, **vae):
    return {
        "tokenizer": _byte_tokenizer(),
        "text_encoder": transformers.UMT5EncoderModel(
            transformers.UMT5Config(vocab_size=258, d_model=WIDTH, d_kv=16, d_ff=64, num_layers=2, num_heads=2)
        ),
        "vae": diffusers.AutoencoderKLWan(
            base_dim=8,
            z_dim=4,
            dim_mult=[1, 1, 2, 2],
            num_res_blocks=1,
            latents_mean=[-0.7, 0.1, 0.9, -0.2],
            latents_std=[2.8, 1.4, 2.3, 1.2],
            **vae,
        ),
        "scheduler": scheduler
        or diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
    }


def _transformer(in_channels=4, **extra):
    return diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        in_channels=in_channels,
        out_channels=4,
        text_dim=WIDTH,
        freq_dim=32,
        ffn_dim=64,
        num_layers=_BLOCKS,
        **extra,
    )


def _save(pipeline, folder, seed):
    generator = torch.Generator().manual_seed(seed)
    for name in ("text_encoder", "transformer", "vae", "transformer_2", "image_encoder"):
        if (module := getattr(pipeline, name, None)) is not None:
            _randomise(module, generator)
    pipeline.save_pretrained(folder)
    return folder


def _byte_tokenizer():
    symbols = ["<pad>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: id_ for id_, symbol in enumerate(symbols)}, merges=[]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = tokenizers.processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


@torch.no_grad()
def _randomise(module, generator):
    """Stock initialisers leave gates at zero, and then the output ignores the prompt."""
    for name, parameter in sorted(module.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            parameter.copy_(0.05 * noise)
        elif parameter.squeeze().ndim <= 1:
            parameter.copy_(0.7 + 0.1 * noise)
        else:
            parameter.copy_(noise / parameter[0].numel() ** 0.5)


def folders_in(state):
    (layout := FileLayout(state, state / "work")).create_folders()
    return SharedFolders(layout)
