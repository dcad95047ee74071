"""The zoo's video pipelines. They compress as the real models do, so the same size rules apply."""

import diffusers
import transformers
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE

from tests.support.checkpoints import WIDTH, _parts, _wan21, _wan_i2v
from tests.support.image_checkpoints import _Euler
from tests.support.omni_checkpoints import _ltx2
from tests.support.zoo.parts import HEADS, SHORT_TEXT, Entry, clip, llm, rebuilt, shorten_preamble, t5

_DIT = HEADS | {"in_channels": 4, "out_channels": 4, "num_layers": 2}
_WAN = _DIT | {"text_dim": WIDTH, "freq_dim": 32, "ffn_dim": 64}
_HUNYUAN = _DIT | {"num_refiner_layers": 1, "text_embed_dim": WIDTH, "rope_axes_dim": (4, 6, 6)}
_VAE = {"latent_channels": 4, "block_out_channels": (8,) * 4, "layers_per_block": 1, "norm_num_groups": 2}


def _hunyuan_video15():
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
    text = llm(transformers.Qwen2_5_VLTextModel, num_hidden_layers=3, rope_parameters=rope)
    # The pipeline cuts off 108 tokens, which the system message takes with the real vocabulary.
    text["tokenizer"].chat_template = "{{ messages[0].content[:108] }}[{{ messages[-1].content }}]"
    return diffusers.HunyuanVideo15Pipeline(
        **text,
        **t5("_2"),
        scheduler=_Euler(shift=5.0),
        guider=diffusers.ClassifierFreeGuidance(guidance_scale=6.0),
        vae=diffusers.AutoencoderKLHunyuanVideo15(latent_channels=4, block_out_channels=(8,) * 5, layers_per_block=1),
        transformer=diffusers.HunyuanVideo15Transformer3DModel(
            **_HUNYUAN | {"in_channels": 9, "num_layers": 1},
            text_embed_2_dim=WIDTH,
            image_embed_dim=8,
            target_size=64,
            task_type="t2v",
        ),
    )


def _hunyuan_video():
    text = llm(transformers.LlamaModel, num_hidden_layers=3, vocab_size=259)
    preamble = DEFAULT_PROMPT_TEMPLATE["template"].partition("{}")[0]
    shorten_preamble(text["tokenizer"], preamble, DEFAULT_PROMPT_TEMPLATE["crop_start"])
    return diffusers.HunyuanVideoPipeline(
        **text,
        **clip("_2"),
        scheduler=_Euler(shift=7.0),
        vae=diffusers.AutoencoderKLHunyuanVideo(**_VAE),
        transformer=diffusers.HunyuanVideoTransformer3DModel(
            **_HUNYUAN, num_single_layers=1, pooled_projection_dim=WIDTH
        ),
    )


def _cogvideox():
    schedule = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    return diffusers.CogVideoXPipeline(
        **t5(),
        scheduler=diffusers.CogVideoXDPMScheduler(**schedule, clip_sample=False, snr_shift_scale=1.0),
        vae=diffusers.AutoencoderKLCogVideoX(**_VAE),
        transformer=diffusers.CogVideoXTransformer3DModel(
            **_DIT,
            time_embed_dim=WIDTH,
            text_embed_dim=WIDTH,
            sample_width=6,
            sample_height=4,
            sample_frames=9,
            use_rotary_positional_embeddings=True,
        ),
    )


def _wan_vace():
    # The control stream carries the kept video, the repainted video and 8 by 8 pixels of the mask.
    transformer = diffusers.WanVACETransformer3DModel(**_WAN, vace_layers=[0, 1], vace_in_channels=4 + 4 + 64)
    return diffusers.WanVACEPipeline(**_parts(), transformer=transformer)


def _wan_first_last():
    parts = _wan_i2v().components
    # Each of the two pictures gives 16 patches and a class token.
    parts["transformer"] = rebuilt(parts["transformer"], pos_embed_seq_len=2 * 17)
    return diffusers.WanImageToVideoPipeline(**parts)


def _helios():
    scheduler = diffusers.HeliosScheduler(stages=1, stage_range=[0, 1], use_dynamic_shifting=True)
    transformer = diffusers.HeliosTransformer3DModel(**_WAN, rope_dim=(4, 6, 6))
    return diffusers.HeliosPipeline(**_parts(scheduler), transformer=transformer)


def _skyreels_v2():
    return diffusers.SkyReelsV2Pipeline(**_parts(), transformer=diffusers.SkyReelsV2Transformer3DModel(**_WAN))


def _ltx_video():
    return diffusers.LTXPipeline(
        **t5(),
        scheduler=_Euler(use_dynamic_shifting=True, shift_terminal=0.1),
        vae=diffusers.AutoencoderKLLTXVideo(
            latent_channels=4,
            block_out_channels=(8,) * 4,
            decoder_block_out_channels=(8,) * 4,
            layers_per_block=(1,) * 5,
            decoder_layers_per_block=(1,) * 5,
        ),
        transformer=diffusers.LTXVideoTransformer3DModel(**_DIT, cross_attention_dim=WIDTH, caption_channels=WIDTH),
    )


def _mochi():
    return diffusers.MochiPipeline(
        **t5(),
        scheduler=_Euler(invert_sigmas=True),
        # Its norms have 32 groups, and the pipeline takes 12 latent channels for granted.
        vae=diffusers.AutoencoderKLMochi(
            encoder_block_out_channels=(32,) * 4, decoder_block_out_channels=(32,) * 4, layers_per_block=(1,) * 5
        ),
        transformer=diffusers.MochiTransformer3DModel(
            **HEADS, num_layers=2, pooled_projection_dim=WIDTH, text_embed_dim=WIDTH, time_embed_dim=WIDTH
        ),
    )


_PLAIN = {"size": "48x32", "num_frames": 9, "num_inference_steps": 4, "negative_prompt": "blurry"}
_GUIDED = _PLAIN | {"guidance_scale": 4.0}
_LTX = _GUIDED | {"size": "96x64", "num_frames": 17}

ENTRIES = {
    "hunyuan_video15": Entry(_hunyuan_video15, "HunyuanVideo15Pipeline", _PLAIN),
    "cogvideox": Entry(_cogvideox, "CogVideoXPipeline", _GUIDED, SHORT_TEXT),
    "wan_vace": Entry(
        _wan_vace,
        "WanVACEPipeline",
        _GUIDED,
        SHORT_TEXT,
        {"video": "video", "mask": "mask", "image": "reference_images"},
    ),
    "wan_v2v": Entry(
        _wan21,
        "WanVideoToVideoPipeline",
        _GUIDED | {"num_inference_steps": 6, "strength": 0.7},
        SHORT_TEXT,
        {"video": "video"},
        serve_as="WanVideoToVideoPipeline",
    ),
    "wan_first_last": Entry(
        _wan_first_last, "WanImageToVideoPipeline", _GUIDED, inputs={"image": "image", "last_frame": "last_image"}
    ),
    # This makes two chunks of nine frames, so the denoising loop runs twice and the second sees the first.
    "helios": Entry(
        _helios,
        "HeliosPipeline",
        _GUIDED | {"size": "64x32", "num_frames": 17},
        SHORT_TEXT | {"num_latent_frames_per_chunk": 3},
    ),
    "skyreels_v2": Entry(_skyreels_v2, "SkyReelsV2Pipeline", _GUIDED, SHORT_TEXT),
    "ltx_video": Entry(_ltx_video, "LTXPipeline", _LTX, SHORT_TEXT),
    "ltx_image_to_video": Entry(_ltx_video, "LTXImageToVideoPipeline", _LTX, SHORT_TEXT, {"image": "image"}),
    "ltx2": Entry(_ltx2, "LTX2Pipeline", _LTX, SHORT_TEXT | {"spatio_temporal_guidance_blocks": [1]}),
    "mochi": Entry(_mochi, "MochiPipeline", _GUIDED | {"num_frames": 7}, SHORT_TEXT),
    "hunyuan_video": Entry(_hunyuan_video, "HunyuanVideoPipeline", _GUIDED | {"true_cfg_scale": 2.0}, SHORT_TEXT),
}
