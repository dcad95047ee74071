"""Tiny LTX-2, Stable Audio 3 and Cosmos 3 checkpoints with random weights. They compress as the real models do."""

import diffusers
import torch
import transformers
from diffusers.pipelines.ltx2 import LTX2Vocoder, LTX2VocoderWithBWE

from tests.support.checkpoints import WIDTH, _byte_tokenizer, _parts

_STACK = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_LANGUAGE = _STACK | {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": 260}
_GEMMA = _LANGUAGE | {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}


def tiny(tmp_path_factory, name):
    """That checkpoint's folder, built once for a test session. Copy it before changing it."""
    folder = tmp_path_factory.getbasetemp() / f"tiny_{name}"
    if not folder.exists():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            pipeline = _PIPELINES[name]()
            for _, module in sorted(pipeline.components.items()):
                if isinstance(module, torch.nn.Module):
                    _randomise(module)
        pipeline.save_pretrained(folder)
    return folder


def _ltx2(connectors=None, transformer=None, vocoder=None, **vae):
    vision = _STACK | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    gemma = transformers.Gemma3Config(text_config=dict(_GEMMA), vision_config=vision, mm_tokens_per_image=4)
    connector = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "num_learnable_registers": 4}
    both = {f"{side}_connector_{key}": value for side in ("video", "audio") for key, value in connector.items()}
    shifts = {"base_image_seq_len": 1024, "base_shift": 0.95, "max_shift": 2.05, "shift_terminal": 0.1}
    return diffusers.LTX2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **shifts),
        tokenizer=_byte_tokenizer(),
        text_encoder=transformers.Gemma3ForConditionalGeneration(gemma),
        connectors=diffusers.LTX2TextConnectors(WIDTH, text_proj_in_factor=3, **both | (connectors or {})),
        transformer=diffusers.LTX2VideoTransformer3DModel(
            **{"in_channels": 4, "out_channels": 4, "audio_in_channels": 4, "audio_out_channels": 4},
            **{"num_attention_heads": 2, "attention_head_dim": 16, "cross_attention_dim": WIDTH},
            **{"audio_num_attention_heads": 2, "audio_attention_head_dim": 8, "audio_cross_attention_dim": 16},
            **{"caption_channels": WIDTH, "num_layers": 2, **(transformer or {})},
        ),
        vae=diffusers.AutoencoderKLLTX2Video(
            latent_channels=4,
            block_out_channels=(8, 16, 32, 64),
            layers_per_block=(1,) * 5,
            decoder_block_out_channels=(8, 16, 32),
            decoder_layers_per_block=(1,) * 4,
            spatial_compression_ratio=32,
            temporal_compression_ratio=8,
            **vae,
        ),
        audio_vae=diffusers.AutoencoderKLLTX2Audio(base_channels=4, num_res_blocks=1, latent_channels=2, mel_bins=8),
        vocoder=vocoder or LTX2Vocoder(16, hidden_channels=64, resnet_kernel_sizes=[3], resnet_dilations=[[1]]),
    )


def _ltx23():
    """What later releases changed: a text for each stream, gated and modulated attention, and sound at 48 kHz."""
    connectors = {"per_modality_projections": True, "video_hidden_dim": WIDTH, "audio_hidden_dim": 16}
    switches = "gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn"
    stack = {"in_channels": 16, "hidden_channels": 64, "resnet_kernel_sizes": [3], "resnet_dilations": [[1]]}
    return _ltx2(
        connectors | {"audio_connector_attention_head_dim": 8},
        dict.fromkeys(switches, True) | {"use_prompt_embeddings": False},
        LTX2VocoderWithBWE(**stack, **{f"bwe_{key}": value for key, value in stack.items()}, num_mel_channels=8),
        timestep_conditioning=True,
    )


def _stable_audio(distilled=True, **vae):
    config = transformers.T5GemmaConfig(
        encoder={**_GEMMA}, decoder={**_GEMMA}, is_encoder_decoder=False, vocab_size=260
    )
    shape = {"encoder_channels": 16, "encoder_c_mults": (2,), "encoder_transformer_depths": (2,)} | vae
    return diffusers.StableAudio3Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(num_train_timesteps=1, stochastic_sampling=distilled),
        tokenizer=_byte_tokenizer(),
        text_encoder=transformers.T5GemmaEncoderModel(config),
        duration_embedder=diffusers.StableAudio3DurationEmbedder(output_dim=WIDTH, fourier_dim=16),
        transformer=diffusers.StableAudio3DiTModel(
            **{"io_channels": 8, "embed_dim": 64, "depth": 2, "num_heads": 2, "num_memory_tokens": 4},
            **{"cond_token_dim": WIDTH, "global_cond_dim": WIDTH, "timestep_features_dim": 16},
        ),
        # With random weights the two halves of differential attention cancel, which mutes the latents.
        vae=diffusers.AutoencoderSAME(latent_dim=8, dim_heads=16, use_differential_attention=False, **shape),
    )


def _stable_audio_base():
    levels = {"encoder_c_mults": (1, 2), "encoder_strides": (4, 4), "encoder_transformer_depths": (1, 2)}
    return _stable_audio(distilled=False, sliding_window=2, **levels)


def _cosmos(scheduler=None, **pipeline):
    tokenizer = _byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|vision_start|>"]})
    tokenizer.chat_template = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    patches = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "decoder_base_dim": 8}
    parts = _parts(scheduler, **patches, scale_factor_spatial=16)
    transformer = diffusers.Cosmos3OmniTransformer(
        **_LANGUAGE, latent_channel=4, patch_latent_dim=16, rope_axes_dim=[4, 2, 2], action_gen=True, action_dim=12
    )
    return diffusers.Cosmos3OmniPipeline(
        transformer, tokenizer, parts["vae"], parts["scheduler"], enable_safety_checker=False, **pipeline
    )


def _cosmos_karras():
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
    scheduler = diffusers.UniPCMultistepScheduler(**flow, use_karras_sigmas=True, sigma_min=0.1, sigma_max=200)
    return _cosmos(scheduler, default_use_system_prompt=False)


_PIPELINES = {
    "ltx2": _ltx2,
    "ltx23": _ltx23,
    "stable_audio": _stable_audio,
    "stable_audio_base": _stable_audio_base,
    "cosmos": _cosmos,
    "cosmos_karras": _cosmos_karras,
    "cosmos_native": lambda: _cosmos(use_native_flow_schedule=True),
}


@torch.no_grad()
def _randomise(module):
    """Stock initialisers leave gates at zero and statistics neutral, so that inputs and mistakes would not show."""
    statistics = [(name, buffer) for name, buffer in module.named_buffers() if name.startswith("latents_")]
    for name, tensor in sorted([*module.named_parameters(), *statistics]):
        noise = torch.randn(tensor.shape)
        if name.endswith(("bias", "beta", "new_tokens", "latents_mean")):
            tensor.copy_(0.05 * noise)
        elif tensor.squeeze().ndim <= 1:
            tensor.copy_(0.7 + 0.1 * noise)
        else:
            tensor.copy_(noise / tensor[0].numel() ** 0.5)
