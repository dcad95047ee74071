"""Tiny FLUX.1, Qwen-Image and Z-Image checkpoints with random weights, and their stock pipelines."""

import zlib

import diffusers
import numpy as np
import safetensors.torch
import torch
import transformers

from tests.support.checkpoints import WIDTH, _byte_tokenizer, _randomise

PRESETS = {"flux_dev": "flux", "flux_schnell": "flux", "qwen_image": "qwen_image", "z_image": "z_image"}

_IDS = {"vocab_size": 258, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
_STACK = _IDS | {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_LLM = _STACK | {"num_key_value_heads": 1, "head_dim": 16}
_DIT = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 16, "joint_attention_dim": WIDTH}
_DIT |= {"axes_dims_rope": (4, 6, 6)}
_Euler = diffusers.FlowMatchEulerDiscreteScheduler
_QWEN_LONG_WORD = (
    "e by detailing the color, shape, size, texture, quantity, "
    "text, spatial relationships of the objects and background:"
)


def tiny_images(tmp_path_factory, name):
    """That checkpoint's folder, built once for a test session. Copy it before changing it."""
    folder = tmp_path_factory.getbasetemp() / f"tiny_{name}"
    if not folder.exists():
        pipeline, generator = _PIPELINES[name](), torch.Generator().manual_seed(0)
        for _, component in sorted(pipeline.components.items()):
            if isinstance(component, torch.nn.Module):
                _randomise(component, generator)
        pipeline.save_pretrained(folder)
    return folder


class StockImages:
    """Called with a request's fields. What a request leaves out is what our docs give as the default."""

    def __init__(self, folder, name, dtype=torch.float32, device="cpu"):
        self.pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype).to(device)
        self.pipeline.set_progress_bar_config(disable=True)
        self._scheduler = self.pipeline.scheduler
        self._defaults = {
            "flux_dev": {"negative_prompt": ""},
            "flux_schnell": {"negative_prompt": "", "max_sequence_length": 256},
            "qwen_image": {"negative_prompt": " "},
            "z_image": {"guidance_scale": 0.0},
        }[name]

    def __call__(self, prompt, seed, size, output_format=None, flow_shift=None, **fields):
        torch.set_num_threads(1)
        own = self._scheduler
        self.pipeline.scheduler = _Euler.from_config(own.config, shift=flow_shift) if flow_shift else own
        width, height = map(int, size.split("x"))
        fields = self._defaults | fields | {"width": width, "height": height}
        return np.array(self.pipeline(prompt, generator=torch.Generator().manual_seed(seed), **fields).images)


def save_lora(path, layers, down="lora_A.weight", up="lora_B.weight", alpha=None, rank=4):
    """`layers` gives each key's stem with its input and output widths. The weights follow from the file's name."""
    generator, tensors = torch.Generator().manual_seed(zlib.crc32(path.name.encode())), {}
    for stem, (inputs, outputs) in layers.items():
        tensors[f"{stem}.{down}"] = torch.randn(rank, inputs, generator=generator) / inputs**0.5
        tensors[f"{stem}.{up}"] = 0.5 * torch.randn(outputs, rank, generator=generator)
        if alpha:
            tensors[f"{stem}.alpha"] = torch.tensor(alpha)
    safetensors.torch.save_file(tensors, path)
    return path


def _tokenizer(length):
    tokenizer = _byte_tokenizer()
    tokenizer.model_max_length = length
    tokenizer.chat_template = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    return tokenizer


def _plain_vae():
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(8,) * 4,
        norm_num_groups=2,
        scaling_factor=0.36,
        shift_factor=0.12,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


def tiny_stable_diffusion():
    unet = diffusers.UNet2DConditionModel(
        sample_size=4,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        block_out_channels=(16,),
        norm_num_groups=2,
        cross_attention_dim=WIDTH,
    )
    models = {"unet": unet, "vae": _plain_vae()}
    models["text_encoder"] = transformers.CLIPTextModel(transformers.CLIPTextConfig(**_STACK))
    for model in models.values():
        _randomise(model.eval(), torch.Generator().manual_seed(0))
    torch.set_num_threads(1)
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return diffusers.StableDiffusionPipeline(**models, tokenizer=_tokenizer(77), scheduler=scheduler, **unchecked)


def _flux(is_dev):
    t5 = transformers.T5Config(**_IDS, d_model=WIDTH, d_kv=16, d_ff=64, num_layers=2, num_heads=2)
    return diffusers.FluxPipeline(
        scheduler=_Euler(shift=3.0, use_dynamic_shifting=True) if is_dev else _Euler(),
        vae=_plain_vae(),
        tokenizer=_tokenizer(77),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**_STACK)),
        tokenizer_2=_tokenizer(512),
        text_encoder_2=transformers.T5EncoderModel(t5),
        transformer=diffusers.FluxTransformer2DModel(
            **_DIT, num_layers=1, num_single_layers=2, pooled_projection_dim=WIDTH, guidance_embeds=is_dev
        ),
    )


def _qwen_image():
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}
    tokenizer = _tokenizer(1024)
    # At a token a byte the template would drown the prompt. As with the real vocabulary, 34 tokens come before it.
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", _QWEN_LONG_WORD])
    text = _LLM | {"rope_parameters": rope, "vocab_size": len(tokenizer)}
    return diffusers.QwenImagePipeline(
        scheduler=_Euler(use_dynamic_shifting=True, shift_terminal=0.02, max_image_seq_len=8192, max_shift=0.9),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=8,
            z_dim=4,
            dim_mult=[1, 1, 2, 2],
            num_res_blocks=1,
            latents_mean=[-0.7, 0.1, 0.9, -0.2],
            latents_std=[2.8, 1.4, 2.3, 1.2],
        ),
        tokenizer=tokenizer,
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(
            transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
        ),
        transformer=diffusers.QwenImageTransformer2DModel(**_DIT, out_channels=4, num_layers=2),
    )


def _z_image():
    return diffusers.ZImagePipeline(
        scheduler=_Euler(shift=3.0),
        vae=_plain_vae(),
        tokenizer=_tokenizer(512),
        text_encoder=transformers.Qwen3Model(transformers.Qwen3Config(**_LLM)),
        transformer=diffusers.ZImageTransformer2DModel(
            in_channels=4,
            dim=WIDTH,
            n_layers=2,
            n_refiner_layers=1,
            n_heads=2,
            n_kv_heads=2,
            cap_feat_dim=WIDTH,
            axes_dims=[4, 6, 6],
        ),
    )


_PIPELINES = {
    "flux_dev": lambda: _flux(is_dev=True),
    "flux_schnell": lambda: _flux(is_dev=False),
    "qwen_image": _qwen_image,
    "z_image": _z_image,
}
