"""The zoo's image pipelines."""

import diffusers
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

from tests.support.checkpoints import WIDTH, _parts
from tests.support.image_checkpoints import (
    _DIT,
    _LLM,
    _STACK,
    _Euler,
    _flux,
    _plain_vae,
    _qwen_image,
    _tokenizer,
    _z_image,
)
from tests.support.zoo.parts import HEADS, SHORT_TEXT, Entry, clip, llm, rebuilt, shorten_preamble, t5

_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
_VISION = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 32, "patch_size": 8}
_UNCHECKED = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
_CROSS = HEADS | {"num_layers": 2, "in_channels": 4, "cross_attention_dim": WIDTH, "caption_channels": WIDTH}


def _unet(**changes):
    config = {
        "sample_size": 8,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "block_out_channels": (16, 32),
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "attention_head_dim": 2,
        "cross_attention_dim": WIDTH,
    }
    return diffusers.UNet2DConditionModel(**config | changes)


def _unet_vae():
    return rebuilt(_plain_vae(), shift_factor=None, use_quant_conv=True, use_post_quant_conv=True)


def _sd15(scheduler, checker=_UNCHECKED):
    return diffusers.StableDiffusionPipeline(**clip(), unet=_unet(), vae=_unet_vae(), scheduler=scheduler, **checker)


def _sd15_checked():
    config = transformers.CLIPConfig(text_config=_STACK, vision_config=_VISION, projection_dim=WIDTH)
    extractor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    checker = {"safety_checker": StableDiffusionSafetyChecker(config), "feature_extractor": extractor}
    return _sd15(diffusers.PNDMScheduler(**_BETAS, skip_prk_steps=True), checker)


def _controlled(cls, **control):
    scheduler = diffusers.DDIMScheduler(**_BETAS, clip_sample=False)
    return cls(**clip(), **control, unet=_unet(), vae=_unet_vae(), scheduler=scheduler, **_UNCHECKED)


def _controlnet(count=1):
    nets = [diffusers.ControlNetModel.from_unet(_unet(), conditioning_embedding_out_channels=(4,) * 4)] * count
    return _controlled(diffusers.StableDiffusionControlNetPipeline, controlnet=nets if count > 1 else nets[0])


def _t2i_adapter():
    adapter = diffusers.T2IAdapter(
        channels=[16, 32], num_res_blocks=1, downscale_factor=16, adapter_type="full_adapter_xl"
    )
    return _controlled(diffusers.StableDiffusionAdapterPipeline, adapter=adapter)


def _ideogram4():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_heads": 2, "out_hidden_size": WIDTH}
    config = transformers.Qwen3VLConfig(
        text_config=_LLM | {"num_hidden_layers": 36, "rope_parameters": rope},
        vision_config=vision | {"deepstack_visual_indexes": [0]},
    )
    sizes = HEADS | {"in_channels": 16, "num_layers": 2, "intermediate_size": WIDTH, "adaln_dim": 16}
    tokenizer = _tokenizer(512)
    tokenizer.chat_template = "{{ messages[0]['content'][0]['text'] }}"
    return diffusers.Ideogram4Pipeline(
        scheduler=_Euler(),
        vae=_flux2_parts(guidance_embeds=False)["vae"],
        text_encoder=transformers.Qwen3VLModel(config),
        tokenizer=tokenizer,
        **{
            name: diffusers.Ideogram4Transformer2DModel(**sizes, llm_features_dim=13 * WIDTH, mrope_section=(4, 2, 2))
            for name in ("transformer", "unconditional_transformer")
        },
    )


def _lcm():
    models = clip() | {"unet": _unet(time_cond_proj_dim=WIDTH), "vae": _unet_vae()}
    return diffusers.LatentConsistencyModelPipeline(**models, scheduler=diffusers.LCMScheduler(), **_UNCHECKED)


def _instruct_pix2pix():
    models = clip() | {"unet": _unet(in_channels=8), "vae": _unet_vae()}
    scheduler = diffusers.EulerAncestralDiscreteScheduler(**_BETAS)
    return diffusers.StableDiffusionInstructPix2PixPipeline(**models, scheduler=scheduler, **_UNCHECKED)


def _sdxl():
    return diffusers.StableDiffusionXLPipeline(
        **clip(),
        **clip("_2", transformers.CLIPTextModelWithProjection),
        vae=_unet_vae(),
        scheduler=diffusers.EulerDiscreteScheduler(**_BETAS, timestep_spacing="leading"),
        unet=_unet(
            cross_attention_dim=2 * WIDTH,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=6 * 8 + WIDTH,
        ),
    )


def _sd3():
    return diffusers.StableDiffusion3Pipeline(
        **clip("", transformers.CLIPTextModelWithProjection),
        **clip("_2", transformers.CLIPTextModelWithProjection),
        **t5("_3", width=3 * WIDTH),
        vae=_plain_vae(),
        scheduler=_Euler(shift=3.0),
        transformer=diffusers.SD3Transformer2DModel(
            **HEADS,
            sample_size=8,
            in_channels=4,
            out_channels=4,
            num_layers=2,
            joint_attention_dim=3 * WIDTH,
            caption_projection_dim=WIDTH,
            pooled_projection_dim=2 * WIDTH,
            pos_embed_max_size=16,
        ),
    )


def _flux_kontext():
    return diffusers.FluxKontextPipeline(**_flux(is_dev=True).components)


def _flux_fill():
    parts = {name: part for name, part in _flux(is_dev=True).components.items() if part is not None}
    # Each token carries its noise, the masked image and 16 by 16 pixels of the mask.
    parts["transformer"] = rebuilt(parts["transformer"], in_channels=16 + 16 + 256, out_channels=16)
    return diffusers.FluxFillPipeline(**parts)


def _flux2_parts(guidance_embeds):
    return {
        "scheduler": _Euler(shift=3.0, use_dynamic_shifting=True),
        "vae": diffusers.AutoencoderKLFlux2(
            block_out_channels=(8,) * 4, layers_per_block=1, latent_channels=4, norm_num_groups=2, sample_size=64
        ),
        "transformer": diffusers.Flux2Transformer2DModel(
            **HEADS,
            in_channels=16,
            num_layers=1,
            num_single_layers=2,
            joint_attention_dim=3 * WIDTH,
            timestep_guidance_channels=32,
            axes_dims_rope=(4, 4, 4, 4),
            guidance_embeds=guidance_embeds,
        ),
    }


def _flux2():
    config = transformers.Mistral3Config(
        text_config=_LLM | {"model_type": "mistral", "num_hidden_layers": 3},
        vision_config=_VISION | {"model_type": "pixtral"},
    )
    # The real PixtralProcessor needs torchvision. This one treats text in the same way.
    processor = transformers.LlavaProcessor(
        image_processor=transformers.CLIPImageProcessorPil(),
        tokenizer=_tokenizer(512),
        # At a token a byte the whole system message would drown the prompt.
        chat_template="[{{ messages[0].content[0].text[:8] }}][{{ messages[-1].content[0].text }}]",
    )
    encoder = transformers.Mistral3ForConditionalGeneration(config)
    return diffusers.Flux2Pipeline(**_flux2_parts(guidance_embeds=True), text_encoder=encoder, tokenizer=processor)


def _flux2_klein():
    text = llm(transformers.Qwen3ForCausalLM, num_hidden_layers=3)
    return diffusers.Flux2KleinPipeline(**_flux2_parts(guidance_embeds=False), **text)


def _qwen_image_edit(pipeline_class):
    parts, tokenizer = _qwen_image().components, _tokenizer(1024)
    marks = {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>"}
    marks["vision_end_token"] = "<|vision_end|>"
    tokenizer = type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer, **tokenizer.special_tokens_map, extra_special_tokens=marks
    )
    config = parts["text_encoder"].config
    config.update({f"{mark}_id": tokenizer.convert_tokens_to_ids(token) for mark, token in marks.items()})
    config.text_config.vocab_size = len(tokenizer) + 1
    parts |= {"tokenizer": tokenizer, "text_encoder": type(parts["text_encoder"])(config)}
    # Inputs always grow to a megapixel. A VAE that is thin and compresses 16 times, not 8, makes that bearable.
    parts["vae"] = rebuilt(
        parts["vae"], base_dim=4, dim_mult=[1, 1, 2, 2, 4], temperal_downsample=[False, False, True, True]
    )
    # The real Qwen2VLProcessor needs torchvision for its video half. This one expands image tokens in the same way.
    pictures = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 56 * 56, "longest_edge": 112 * 112})
    processor = transformers.PaddleOCRVLProcessor(image_processor=pictures, tokenizer=tokenizer)
    pipeline = pipeline_class(**parts, processor=processor)
    preamble = "".join(pipeline.prompt_template_encode.partition("<|im_start|>user\n")[:2])
    shorten_preamble(tokenizer, preamble, pipeline.prompt_template_encode_start_idx)
    return pipeline


def _sana_parts(**transformer):
    stages = {
        f"{half}_{key}": value
        for half in ("encoder", "decoder")
        for key, value in {
            "block_out_channels": (8,) * 6,
            "layers_per_block": (1,) * 6,
            "qkv_multiscales": ((),) * 6,
        }.items()
    }
    return llm(transformers.Gemma2Model, query_pre_attn_scalar=16) | {
        "vae": diffusers.AutoencoderDC(**stages, latent_channels=4, scaling_factor=0.41),
        "transformer": diffusers.SanaTransformer2DModel(
            **_CROSS, out_channels=4, num_cross_attention_heads=2, cross_attention_head_dim=16, **transformer
        ),
    }


def _sana():
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    return diffusers.SanaPipeline(**_sana_parts(), scheduler=diffusers.DPMSolverMultistepScheduler(**flow))


def _sana_sprint():
    parts = _sana_parts(guidance_embeds=True, qk_norm="rms_norm_across_heads")
    return diffusers.SanaSprintPipeline(**parts, scheduler=diffusers.SCMScheduler())


def _pixart_sigma():
    transformer = diffusers.PixArtTransformer2DModel(**_CROSS, sample_size=32)
    scheduler = diffusers.DPMSolverMultistepScheduler()
    return diffusers.PixArtSigmaPipeline(**t5(), vae=_unet_vae(), transformer=transformer, scheduler=scheduler)


def _lumina2():
    return diffusers.Lumina2Pipeline(
        **llm(transformers.Gemma2Model, query_pre_attn_scalar=16),
        vae=_plain_vae(),
        scheduler=_Euler(shift=6.0),
        transformer=diffusers.Lumina2Transformer2DModel(
            sample_size=8,
            in_channels=4,
            hidden_size=WIDTH,
            num_layers=2,
            num_refiner_layers=1,
            num_attention_heads=2,
            num_kv_heads=1,
            multiple_of=16,
            axes_dim_rope=(4, 6, 6),
            cap_feat_dim=WIDTH,
        ),
    )


def _chroma():
    approximator = {"approximator_num_channels": 16, "approximator_hidden_dim": WIDTH, "approximator_layers": 1}
    transformer = diffusers.ChromaTransformer2DModel(**_DIT, **approximator, num_layers=1, num_single_layers=2)
    return diffusers.ChromaPipeline(**t5(), vae=_plain_vae(), transformer=transformer, scheduler=_Euler(shift=3.0))


def _cogview4():
    return diffusers.CogView4Pipeline(
        **llm(transformers.GlmModel),
        vae=_unet_vae(),
        scheduler=_Euler(use_dynamic_shifting=True, time_shift_type="linear", base_shift=0.25, max_shift=0.75),
        transformer=diffusers.CogView4Transformer2DModel(
            **HEADS,
            in_channels=4,
            out_channels=4,
            num_layers=2,
            text_embed_dim=WIDTH,
            time_embed_dim=WIDTH,
            condition_dim=8,
            sample_size=8,
        ),
    )


def _auraflow():
    return diffusers.AuraFlowPipeline(
        text_encoder=_parts()["text_encoder"],
        tokenizer=_tokenizer(512),
        vae=_unet_vae(),
        scheduler=_Euler(shift=1.73),
        transformer=diffusers.AuraFlowTransformer2DModel(
            **HEADS,
            sample_size=8,
            num_mmdit_layers=1,
            num_single_dit_layers=2,
            joint_attention_dim=WIDTH,
            caption_projection_dim=WIDTH,
            pos_embed_max_size=256,
        ),
    )


_PLAIN = {"size": "96x64", "num_inference_steps": 4}
_GUIDED = _PLAIN | {"guidance_scale": 4.0}
_NEGATED = _GUIDED | {"negative_prompt": "blurry"}
_PARTLY = _NEGATED | {"num_inference_steps": 6, "strength": 0.7}
_TRUE_CFG = _PLAIN | {"true_cfg_scale": 3.0, "negative_prompt": "blurry"}
_UNBINNED = SHORT_TEXT | {"use_resolution_binning": False}
_THREE_LAYERS = SHORT_TEXT | {"text_encoder_out_layers": [1, 2, 3]}
_IMAGE = {"image": "image"}
_MASKED = _IMAGE | {"mask": "mask_image"}

ENTRIES = {
    "sdxl": Entry(_sdxl, "StableDiffusionXLPipeline", _NEGATED),
    "sdxl_img2img": Entry(_sdxl, "StableDiffusionXLImg2ImgPipeline", _PARTLY, inputs=_IMAGE),
    "sdxl_inpaint": Entry(_sdxl, "StableDiffusionXLInpaintPipeline", _PARTLY, inputs=_MASKED),
    "sd3": Entry(_sd3, "StableDiffusion3Pipeline", _NEGATED, SHORT_TEXT),
    # Without these two, Kontext scales both its output and its input to a megapixel.
    "flux_kontext": Entry(
        _flux_kontext, "FluxKontextPipeline", _GUIDED, SHORT_TEXT | {"max_area": 96 * 64, "_auto_resize": False}, _IMAGE
    ),
    "flux_fill": Entry(_flux_fill, "FluxFillPipeline", _GUIDED, SHORT_TEXT, _MASKED),
    "flux2": Entry(_flux2, "Flux2Pipeline", _GUIDED, _THREE_LAYERS, _IMAGE),
    "flux2_klein": Entry(_flux2_klein, "Flux2KleinPipeline", _GUIDED, _THREE_LAYERS),
    "qwen_image_edit": Entry(
        lambda: _qwen_image_edit(diffusers.QwenImageEditPipeline), "QwenImageEditPipeline", _TRUE_CFG, inputs=_IMAGE
    ),
    "qwen_image_edit_plus": Entry(
        lambda: _qwen_image_edit(diffusers.QwenImageEditPlusPipeline),
        "QwenImageEditPlusPipeline",
        _TRUE_CFG,
        inputs={"images": "image"},
    ),
    "flux": Entry(lambda: _flux(is_dev=True), "FluxPipeline", _GUIDED, SHORT_TEXT),
    "qwen_image": Entry(_qwen_image, "QwenImagePipeline", _TRUE_CFG),
    "z_image": Entry(_z_image, "ZImagePipeline", _NEGATED, SHORT_TEXT),
    "sana": Entry(_sana, "SanaPipeline", _NEGATED, _UNBINNED),
    "sd15": Entry(_sd15_checked, "StableDiffusionPipeline", _NEGATED),
    "sd15_dpm": Entry(
        lambda: _sd15(diffusers.DPMSolverMultistepScheduler(**_BETAS)), "StableDiffusionPipeline", _NEGATED
    ),
    "sd15_ancestral": Entry(
        lambda: _sd15(diffusers.EulerAncestralDiscreteScheduler(**_BETAS)), "StableDiffusionPipeline", _NEGATED
    ),
    "sd15_heun": Entry(lambda: _sd15(diffusers.HeunDiscreteScheduler(**_BETAS)), "StableDiffusionPipeline", _NEGATED),
    "sd15_kdpm2": Entry(lambda: _sd15(diffusers.KDPM2DiscreteScheduler(**_BETAS)), "StableDiffusionPipeline", _NEGATED),
    "sd15_controlnet": Entry(_controlnet, "StableDiffusionControlNetPipeline", _NEGATED, inputs=_IMAGE),
    "sd15_adapter": Entry(_t2i_adapter, "StableDiffusionAdapterPipeline", _NEGATED, inputs=_IMAGE),
    "ideogram4": Entry(_ideogram4, "Ideogram4Pipeline", _GUIDED, SHORT_TEXT | {"guidance_schedule": None}),
    "lcm": Entry(_lcm, "LatentConsistencyModelPipeline", _GUIDED),
    "instruct_pix2pix": Entry(_instruct_pix2pix, "StableDiffusionInstructPix2PixPipeline", _NEGATED, inputs=_IMAGE),
    "pixart_sigma": Entry(_pixart_sigma, "PixArtSigmaPipeline", _NEGATED, _UNBINNED | {"clean_caption": False}),
    # At a token a byte the stock system prompt would push the prompt out.
    "lumina2": Entry(_lumina2, "Lumina2Pipeline", _NEGATED, SHORT_TEXT | {"system_prompt": "Draw."}),
    "chroma": Entry(_chroma, "ChromaPipeline", _NEGATED, SHORT_TEXT),
    "cogview4": Entry(_cogview4, "CogView4Pipeline", _NEGATED),
    "auraflow": Entry(_auraflow, "AuraFlowPipeline", _NEGATED, SHORT_TEXT),
    # The stock intermediate timestep is only allowed with exactly two steps.
    "sana_sprint": Entry(_sana_sprint, "SanaSprintPipeline", _GUIDED, _UNBINNED | {"intermediate_timesteps": None}),
}
