"""Reads what a FLUX.1 checkpoint's config files say about it."""

from stagepipe.errors import StartupError
from stagepipe.protocol.request import Settings
from stagepipe.stages.diffusion.checkpoint import read_index
from stagepipe.stages.diffusion.images import PATCH, ImageFamily, image_rules, plain_vae_shape
from stagepipe.stages.model_files import ModelFiles


def read_family(model: ModelFiles) -> ImageFamily:
    read_index(model, "FLUX.1", "FluxPipeline")
    transformer = model.read_json("transformer/config.json")
    channels, ratio = plain_vae_shape(model)
    if transformer.get("in_channels", 64) != channels * PATCH**2:
        raise StartupError("this FLUX.1 checkpoint needs a control image or a mask; only text-to-image is served")
    # dev has learnt its guidance and reads the scale as an embedding. schnell has none.
    steps, guidance, tokens = (28, 3.5, 512) if transformer.get("guidance_embeds") else (4, 0.0, 256)
    defaults = Settings(num_inference_steps=steps, guidance_scale=guidance, true_cfg_scale=1.0, negative_prompt="")
    rules = image_rules(model, ratio, defaults, guided_above=None)
    return ImageFamily(channels, ratio, transformer.get("joint_attention_dim", 4096), tokens, rules)


def pooled_width(model: ModelFiles) -> int:
    return int(model.read_json("transformer/config.json").get("pooled_projection_dim", 768))
