"""The hub checkpoints' config values, with widths and depths shrunk.

Channels, patches, ratios and schedulers are the real ones. So is the age of the files: they lack the keys that the
libraries have added since, and hold some that the libraries have dropped.
"""

from tests.support.checkpoints import WIDTH

NULL = None
"""A component that model_index.json lists as `[null, null]`."""


def _diffusers(name, **values):
    return {"_class_name": name, "_diffusers_version": "0.33.0.dev0", **values}


def _transformers(name, model_type, **values):
    return {"architectures": [name], "model_type": model_type, "torch_dtype": "float32", **values}


def _t5(name, model_type):
    sizes = {"vocab_size": 128, "d_model": WIDTH, "d_kv": 16, "d_ff": 64, "num_heads": 2, "num_layers": 2}
    gates = {"feed_forward_proj": "gated-gelu", "dense_act_fn": "gelu_new", "is_gated_act": True}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
    leftovers = {"is_encoder_decoder": True, "num_decoder_layers": 2, "output_past": True, "tie_word_embeddings": False}
    return _transformers(name, model_type, **sizes, **gates, **ids, **leftovers)


def _spread(low, high, count):
    return [round(low + (high - low) * index / count, 4) for index in range(count)]


def _wan_vae(name="AutoencoderKLWan", z_dim=16, **values):
    shape = {"base_dim": 4, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 1, "temperal_downsample": [False, True, True]}
    scale = {"latents_mean": _spread(-0.9, 1.5, z_dim), "latents_std": _spread(1.1, 3.2, z_dim)}
    return _diffusers(name, z_dim=z_dim, attn_scales=[], **shape, **scale, **values)


def _wan_transformer(in_channels=16, out_channels=16, **values):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 64, "num_layers": 3, "text_dim": WIDTH}
    fixed = {"freq_dim": 256, "patch_size": [1, 2, 2], "qk_norm": "rms_norm_across_heads", "rope_max_seq_len": 1024}
    values = {"image_dim": None, "added_kv_proj_dim": None} | values
    channels = {"in_channels": in_channels, "out_channels": out_channels}
    return _diffusers("WanTransformer3DModel", **channels, **sizes, **fixed, **values)


def _unipc(shift):
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
    return _diffusers("UniPCMultistepScheduler", **flow, solver_order=2, solver_type="bh2", final_sigmas_type="zero")


def _euler(shift, is_dynamic, **values):
    return _diffusers("FlowMatchEulerDiscreteScheduler", shift=shift, use_dynamic_shifting=is_dynamic, **values)


def _wan(pipeline="WanPipeline", **parts):
    return {
        "_class_name": pipeline,
        "scheduler": _unipc(3.0),
        "tokenizer": "T5TokenizerFast",
        "text_encoder": _t5("UMT5EncoderModel", "umt5") | {"scalable_attention": True},
        "transformer": _wan_transformer(),
        "vae": _wan_vae(),
    } | parts


_STACK = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_LLM = _STACK | {"vocab_size": 259, "num_key_value_heads": 1, "rope_theta": 1e6, "rms_norm_eps": 1e-6}
_LLM |= {"bos_token_id": 256, "eos_token_id": 258}
_QWEN3 = _transformers("Qwen3ForCausalLM", "qwen3", **_LLM, head_dim=16, rope_scaling=None, tie_word_embeddings=True)
_VL_TEXT = _LLM | {"rope_scaling": {"mrope_section": [2, 3, 3], "rope_type": "default", "type": "default"}}
_VL_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}
_DIT = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 64, "joint_attention_dim": WIDTH}
_DIT |= {"axes_dims_rope": [4, 6, 6], "pooled_projection_dim": WIDTH}
_FLUX_VAE = _diffusers(
    "AutoencoderKL",
    down_block_types=["DownEncoderBlock2D"] * 4,
    up_block_types=["UpDecoderBlock2D"] * 4,
    block_out_channels=[8] * 4,
    norm_num_groups=2,
    latent_channels=16,
    latents_mean=None,
    latents_std=None,
    sample_size=1024,
    scaling_factor=0.3611,
    shift_factor=0.1159,
    use_quant_conv=False,
    use_post_quant_conv=False,
)


def _flux(is_dev):
    ids = {"vocab_size": 514, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    blocks = {"num_layers": 1, "num_single_layers": 2}
    return {
        "_class_name": "FluxPipeline",
        "scheduler": _euler(3.0 if is_dev else 1.0, is_dev, max_image_seq_len=4096, max_shift=1.15),
        "tokenizer": "CLIPTokenizer",
        "tokenizer_2": "T5TokenizerFast",
        "text_encoder": _transformers("CLIPTextModel", "clip_text_model", **_STACK, **ids, hidden_act="quick_gelu"),
        "text_encoder_2": _t5("T5EncoderModel", "t5"),
        "transformer": _diffusers("FluxTransformer2DModel", **_DIT, **blocks, patch_size=1, guidance_embeds=is_dev),
        "vae": _FLUX_VAE,
    }


CHECKPOINTS = {
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": _wan(),
    "FastVideo/FastWan2.1-T2V-1.3B-Diffusers": _wan("WanDMDPipeline"),
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": _wan(
        "WanImageToVideoPipeline",
        transformer=_wan_transformer(36, image_dim=WIDTH, added_kv_proj_dim=WIDTH),
        image_encoder=_transformers(
            "CLIPVisionModelWithProjection", "clip_vision_model", **_STACK, image_size=224, patch_size=14
        ),
        image_processor="CLIPImageProcessor",
    ),
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": _wan(boundary_ratio=0.875, transformer_2=_wan_transformer()),
    "Wan-AI/Wan2.2-I2V-A14B-Diffusers": _wan(
        "WanImageToVideoPipeline",
        boundary_ratio=0.9,
        transformer=_wan_transformer(36, pos_embed_seq_len=None),
        transformer_2=_wan_transformer(36, pos_embed_seq_len=None),
        image_encoder=NULL,
        image_processor=NULL,
    ),
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": _wan(
        boundary_ratio=None,
        expand_timesteps=True,
        scheduler=_unipc(5.0),
        transformer=_wan_transformer(48, 48),
        transformer_2=NULL,
        vae=_wan_vae(
            z_dim=48,
            decoder_base_dim=8,
            is_residual=True,
            patch_size=2,
            in_channels=12,
            out_channels=12,
            scale_factor_spatial=16,
            scale_factor_temporal=4,
            clip_output=False,
        ),
    ),
    "black-forest-labs/FLUX.1-schnell": _flux(is_dev=False),
    "black-forest-labs/FLUX.1-dev": _flux(is_dev=True),
    "Qwen/Qwen-Image": {
        "_class_name": "QwenImagePipeline",
        "scheduler": _euler(1.0, True, max_image_seq_len=8192, max_shift=0.9, shift_terminal=0.02),
        "tokenizer": "Qwen2Tokenizer",
        "text_encoder": _transformers(
            "Qwen2_5_VLForConditionalGeneration",
            "qwen2_5_vl",
            **_VL_TEXT,
            text_config=_VL_TEXT | {"model_type": "qwen2_5_vl_text", "image_token_id": None, "sliding_window": None},
            vision_config=_VL_VISION | {"model_type": "qwen2_5_vl", "in_chans": 3, "fullatt_block_indexes": [0]},
            tie_word_embeddings=False,
        ),
        "transformer": _diffusers(
            "QwenImageTransformer2DModel", **_DIT, out_channels=16, num_layers=2, patch_size=2, guidance_embeds=False
        ),
        "vae": _wan_vae("AutoencoderKLQwenImage"),
    },
    "Tongyi-MAI/Z-Image-Turbo": {
        "_class_name": "ZImagePipeline",
        "scheduler": _euler(3.0, False),
        "tokenizer": "Qwen2Tokenizer",
        "text_encoder": _QWEN3,
        "transformer": _diffusers(
            "ZImageTransformer2DModel",
            in_channels=16,
            dim=WIDTH,
            n_layers=2,
            n_refiner_layers=1,
            n_heads=2,
            n_kv_heads=2,
            cap_feat_dim=WIDTH,
            axes_dims=[4, 6, 6],
            axes_lens=[1536, 512, 512],
        ),
        "vae": _FLUX_VAE,
    },
}
"""By hub id: the entries of model_index.json, where a model is its config and a tokenizer or processor its class."""

LANGUAGE_MODELS = {"Qwen/Qwen3-4B-Instruct-2507": _QWEN3}
