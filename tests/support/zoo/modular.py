"""Tiny random checkpoints that have only a Modular index, and their stock pipelines."""

import functools
import tempfile
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers

from tests.support import zoo
from tests.support.checkpoints import WIDTH, _randomise, _wan21
from tests.support.image_checkpoints import _LLM, _flux, _tokenizer
from tests.support.zoo.images import _sdxl
from tests.support.zoo.parts import HEADS

_ARGUMENTS = {"image": "image", "last_frame": "last_image", "mask": "mask_image"}


def _minimax_h3():
    marks = {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>"}
    marks["vision_end_token"] = "<|vision_end|>"
    plain = _tokenizer(1024)
    tokenizer = type(plain)(
        tokenizer_object=plain.backend_tokenizer, **plain.special_tokens_map, extra_special_tokens=marks
    )
    # The blocks read the 50th layer, whatever the model.
    text = _LLM | {"num_hidden_layers": 51, "intermediate_size": 8, "vocab_size": len(tokenizer) + 1}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": WIDTH, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": WIDTH}
    vision |= {"patch_size": 14, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    ids = {f"{mark}_id": tokenizer.convert_tokens_to_ids(token) for mark, token in marks.items()}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids)
    # The real Qwen3VLProcessor needs torchvision for its video half. This one treats pictures in the same way.
    pictures = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 56 * 56, "longest_edge": 112 * 112})
    latents = {"latent_channels": 4, "latents_mean": [-0.7, 0.1, 0.9, -0.2], "latents_std": [1.8, 1.4, 0.6, 1.2]}
    return {
        "tokenizer": tokenizer,
        "processor": transformers.PaddleOCRVLProcessor(image_processor=pictures, tokenizer=tokenizer),
        "text_encoder": transformers.Qwen3VLForConditionalGeneration(config),
        "scheduler": diffusers.MiniMaxH3Scheduler(shift=12.0),
        "audio_scheduler": diffusers.MiniMaxH3Scheduler(shift=3.0),
        "vae": diffusers.AutoencoderKLMiniMaxH3(
            **latents,
            block_out_channels=(4,) * 6,
            layers_per_block=1,
            norm_num_groups=2,
            decoder_num_layers=1,
            decoder_num_attention_heads=2,
            decoder_attention_head_dim=16,
        ),
        "audio_vae": diffusers.AutoencoderKLMiniMaxH3Audio(
            **latents,
            encoder_dim=4,
            encoder_rates=(10, 20),
            latent_dim=16,
            num_attention_heads=2,
            decoder_dim=8,
            decoder_rates=(20, 10),
            decoder_kernel_sizes=(20, 10),
            resblock_kernel_sizes=(3,),
            resblock_dilation_sizes=((1,),),
            sampling_rate=8000,
        ),
        "transformer": diffusers.MiniMaxH3Transformer3DModel(
            **HEADS,
            **dict.fromkeys(("hidden_size", "ffn_dim", "text_dim", "time_embed_hidden_dim", "time_embed_dim"), WIDTH),
            num_layers=2,
            num_refiner_layers=1,
            in_channels=4,
            audio_in_channels=4,
            rope_freq_dim=2,
        ),
    }


_CHECKPOINTS = {
    "h3": ("MiniMaxH3ModularPipeline", _minimax_h3),
    "flux": ("FluxModularPipeline", lambda: _flux(is_dev=True).components),
    "wan": ("WanModularPipeline", lambda: _wan21().components),
    "sdxl": ("StableDiffusionXLModularPipeline", lambda: _sdxl().components),
}
_GAINS = {"h3": {"to_v.weight": 2.0, "norm_q.weight": 3.0}}
"""Flat attention would average away a prompt or a keyframe among a clip's tokens."""


def tiny(folder: Path, name) -> Path:
    """That checkpoint's folder, built once. Its index names the folder that it was saved in, which is gone."""
    if not (path := folder / name).exists():
        class_name, build = _CHECKPOINTS[name]
        pipeline, generator = getattr(diffusers, class_name)(), torch.Generator().manual_seed(0)
        parts = {key: part for key, part in sorted(build().items()) if part is not None}
        for part in parts.values():
            if isinstance(part, torch.nn.Module):
                _randomise(part, generator)
                for key, weight in part.named_parameters():
                    weight.data.mul_(next((by for end, by in _GAINS.get(name, {}).items() if key.endswith(end)), 1))
        pipeline.update_components(**parts)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            pipeline.save_pretrained(f"{scratch}/{name}")
            Path(scratch, name).rename(path)
    assert not (path / "model_index.json").exists()
    return path


def picture(kind, size, variant=0):
    size = zoo._size(size)
    return (
        zoo._mask(size, variant) if kind == "mask" else zoo._picture(size, np.random.default_rng([variant, len(kind)]))
    )


@functools.cache
def _loaded(path):
    pipeline = diffusers.ModularPipeline.from_pretrained(str(path))
    pipeline.load_components(dtype=torch.float32)
    return pipeline, getattr(pipeline, "guider", None)


def stock(path, seed, size, output_format=None, **fields):
    """Frames as uint8, and then the sound if there is any. Each input is a picture, under our name for it."""
    torch.set_num_threads(1)
    (pipeline, guider), (width, height) = _loaded(path), zoo._size(size)
    if guider:
        pipeline.guider = guider.new(guidance_scale=fields.pop("guidance_scale", guider.config.guidance_scale))
    arguments = {_ARGUMENTS.get(name, name): value for name, value in fields.items()}
    generator = torch.Generator().manual_seed(seed)
    state = pipeline(**arguments, width=width, height=height, generator=generator, output_type="np")
    pixels = state.get("images") if state.get("videos") is None else state.get("videos")[0]
    assert np.isfinite(pixels).all(), "Rounding to bytes would hide this."
    sounds = () if state.get("audio") is None else (state.get("audio")[0].numpy(),)
    return (255 * pixels.clip(0, 1)).round().astype(np.uint8), *sounds
