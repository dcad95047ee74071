"""Reads what a Qwen-Image checkpoint's config files say about it."""

from stagepipe.errors import StartupError
from stagepipe.protocol.request import Settings
from stagepipe.stages.diffusion.checkpoint import read_index
from stagepipe.stages.diffusion.images import ImageFamily, image_rules
from stagepipe.stages.model_files import ModelFiles

_TEXT_TOKENS = 512


def read_family(model: ModelFiles) -> ImageFamily:
    read_index(model, "Qwen-Image", "QwenImagePipeline")
    vae, transformer = model.read_json("vae/config.json"), model.read_json("transformer/config.json")
    if transformer.get("guidance_embeds"):
        raise StartupError("this Qwen-Image checkpoint has a guidance embedding, which is not supported")
    ratio = 2 ** len(vae.get("temperal_downsample", (False, True, True)))
    rules = image_rules(model, ratio, Settings(num_inference_steps=50, true_cfg_scale=4.0, negative_prompt=" "))
    return ImageFamily(vae.get("z_dim", 16), ratio, transformer.get("joint_attention_dim", 3584), _TEXT_TOKENS, rules)
