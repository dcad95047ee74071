"""Config files with the real models' shapes, and no weights. They are all that counting memory reads."""

import json

_UMT5 = {
    **{"d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_heads": 64, "num_layers": 24, "vocab_size": 256384},
    **{"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
}
_WAN_1_3B = {"num_layers": 30, "num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960}
_WAN_5B = _WAN_1_3B | {"num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48}
_WAN_14B = _WAN_1_3B | {"num_layers": 40, "num_attention_heads": 40, "ffn_dim": 13824}
_TI2V_VAE = {
    **{"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2},
    **{"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16},
    **{"latents_mean": [0.0] * 48, "latents_std": [1.0] * 48},
}
_CLIP_VISION = {
    **{"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16},
    **{"image_size": 224, "patch_size": 14, "projection_dim": 1024},
}
_T5 = _UMT5 | {"vocab_size": 32128}
_CLIP_TEXT = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_QWEN25_VL = {
    "text_config": {
        **{"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064},
        **{"num_attention_heads": 28, "num_key_value_heads": 4},
    }
}
_QWEN3_4B = {
    **{"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "vocab_size": 151936},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
}
_FLUX_VAE = {
    **{"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "latent_channels": 16},
    **{"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4},
    **{"use_quant_conv": False, "use_post_quant_conv": False, "scaling_factor": 0.3611, "shift_factor": 0.1159},
}
_EULER = ("diffusers", "FlowMatchEulerDiscreteScheduler", {})


def _wan(transformer, vae=None, pipeline="WanPipeline", **others):
    scheduler = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    parts = {
        "_class_name": pipeline,
        "text_encoder": ("transformers", "UMT5EncoderModel", _UMT5),
        "transformer": ("diffusers", "WanTransformer3DModel", transformer),
        "vae": ("diffusers", "AutoencoderKLWan", vae or {}),
        "scheduler": ("diffusers", "UniPCMultistepScheduler", scheduler),
    }
    return parts | ({"transformer_2": parts["transformer"]} if "boundary_ratio" in others else {}) | others


MODELS = {
    "wan21_1_3b": _wan(_WAN_1_3B),
    "wan21_14b": _wan(_WAN_14B),
    "wan21_i2v_14b": _wan(
        _WAN_14B | {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120},
        pipeline="WanImageToVideoPipeline",
        image_encoder=("transformers", "CLIPVisionModelWithProjection", _CLIP_VISION),
    ),
    "wan22_ti2v_5b": _wan(_WAN_5B, _TI2V_VAE, expand_timesteps=True),
    "wan22_t2v_a14b": _wan(_WAN_14B, boundary_ratio=0.875),
    "wan22_i2v_a14b": _wan(_WAN_14B | {"in_channels": 36}, pipeline="WanImageToVideoPipeline", boundary_ratio=0.9),
    "fastwan21_1_3b": _wan(_WAN_1_3B, pipeline="WanDMDPipeline"),
    # These three transformers, and Qwen-Image's VAE, have the shapes that are their classes' defaults.
    "flux1_schnell": {
        "_class_name": "FluxPipeline",
        "text_encoder": ("transformers", "CLIPTextModel", _CLIP_TEXT),
        "text_encoder_2": ("transformers", "T5EncoderModel", _T5),
        "transformer": ("diffusers", "FluxTransformer2DModel", {}),
        "vae": ("diffusers", "AutoencoderKL", _FLUX_VAE),
        "scheduler": _EULER,
    },
    "qwen_image": {
        "_class_name": "QwenImagePipeline",
        "text_encoder": ("transformers", "Qwen2_5_VLForConditionalGeneration", _QWEN25_VL),
        "transformer": ("diffusers", "QwenImageTransformer2DModel", {}),
        "vae": ("diffusers", "AutoencoderKLQwenImage", {}),
        "scheduler": _EULER,
    },
    "z_image_turbo": {
        "_class_name": "ZImagePipeline",
        "text_encoder": ("transformers", "Qwen3Model", _QWEN3_4B),
        "transformer": ("diffusers", "ZImageTransformer2DModel", {}),
        "vae": ("diffusers", "AutoencoderKL", _FLUX_VAE),
        "scheduler": _EULER,
    },
}


def write_configs(folder, parts):
    """`parts` is one of MODELS."""
    index = {}
    for name, part in parts.items():
        index[name] = part[:2] if isinstance(part, tuple) else part
        if isinstance(part, tuple):
            (folder / name).mkdir(parents=True, exist_ok=True)
            file = "scheduler_config.json" if name == "scheduler" else "config.json"
            (folder / name / file).write_text(json.dumps({"_class_name": part[1], **part[2]}))
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder
