"""The demo's architecture with random weights, and the folder that it becomes."""

import shutil
from pathlib import Path

from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from torch import Tensor, nn
from transformers import AutoTokenizer, UMT5Config, UMT5EncoderModel

from scripts.train_demo.fast_text import FoldedAttention

CONFIGS = Path(__file__).parents[2] / "stagepipe" / "demo_model"


def untrained() -> WanPipeline:
    """Only configs and the vocabulary are read from the packaged model."""
    vae = AutoencoderKLWan.from_config(AutoencoderKLWan.load_config(CONFIGS / "vae"))
    transformer = WanTransformer3DModel.from_config(WanTransformer3DModel.load_config(CONFIGS / "transformer"))
    transformer.set_attn_processor(FoldedAttention())
    # The VAE's attention is never trained, so with no output it stays an identity.
    for layer in (vae.encoder.mid_block.attentions[0].proj, vae.decoder.mid_block.attentions[0].proj):
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
    nn.init.zeros_(transformer.proj_out.weight)
    return WanPipeline(
        tokenizer=AutoTokenizer.from_pretrained(CONFIGS / "tokenizer"),
        text_encoder=UMT5EncoderModel(UMT5Config.from_pretrained(CONFIGS / "text_encoder")),
        transformer=transformer,
        vae=vae,
        scheduler=UniPCMultistepScheduler.from_pretrained(CONFIGS / "scheduler"),
    )


def export(pipeline: WanPipeline, latents_mean: Tensor, latents_std: Tensor, folder: Path) -> None:
    pipeline.vae.register_to_config(latents_mean=latents_mean.tolist(), latents_std=latents_std.tolist())
    pipeline.save_pretrained(folder)
    shutil.copyfile(CONFIGS / "stagepipe.json", folder / "stagepipe.json")
