"""Reads what a Z-Image checkpoint's config files say about it."""

from stagepipe.protocol.request import Settings
from stagepipe.stages.diffusion.checkpoint import read_index
from stagepipe.stages.diffusion.images import PATCH, ImageFamily, image_rules, plain_vae_shape
from stagepipe.stages.model_files import ModelFiles

_TEXT_TOKENS = 512


def read_family(model: ModelFiles) -> ImageFamily:
    read_index(model, "Z-Image", "ZImagePipeline")
    transformer = model.read_json("transformer/config.json")
    channels, ratio = plain_vae_shape(model)
    positions = min(transformer.get("axes_lens", (1024, 512, 512))[1:])
    defaults = Settings(num_inference_steps=50, guidance_scale=5.0, negative_prompt="")
    rules = image_rules(model, ratio, defaults, guided_above=0.0, max_side=min(positions * PATCH * ratio, 8192))
    return ImageFamily(channels, ratio, transformer.get("cap_feat_dim", 2560), _TEXT_TOKENS, rules)
