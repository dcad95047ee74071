"""Knows what other tools call a model's tensors, and which of their extra tensors are harmless."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from stagepipe.errors import StartupError

logger = logging.getLogger(__name__)

Tensors = dict[str, torch.Tensor]
Converter = Callable[[Tensors], Tensors]
"""Gives tensors the model's names. It may split and reorder their rows, and may empty its argument."""
Rules = list[tuple[str, str | Callable[[re.Match[str]], str]]]

PART_OF_BUNDLE = re.compile(
    r"(model\.diffusion_model|vae|first_stage_model|audio_vae|vocoder|text_encoders\.\w+(\.transformer)?)\."
)
"""How the keys of each component start in a file that holds several."""
_WRAPPER = re.compile(r"(diffusion_model|transformer|text_encoder|text_model|model|module|_orig_mod)\.")

_HARMLESS = re.compile(
    r"""(^|\.)(
        scaled_fp8 | comfy_quant | scale_input | input_scale  # They are for fp8 arithmetic, which is not used.
      | spiece_model | position_ids | rotary_emb\.inv_freq    # These come from the tokenizer and the config.
      | norm_added_q\.weight | norm_final\.weight             # Wan's and Z-Image's own code never calls these.
    )$""",
    re.VERBOSE,
)
_UNUSED_HEADS = re.compile(r"(decoder|lm_head|text_projection|visual_projection|logit_scale)(\.|$)")
_SPARSE_GATES = re.compile(r"\.to_gate_compress\.")

_ATTENTION, _FEED_FORWARD = r"encoder.block.\1.layer.0", r"encoder.block.\1.layer.1"
_T5: Rules = [
    # Wan's own implementation.
    (r"^token_embedding\.", "shared."),
    (r"^norm\.", "encoder.final_layer_norm."),
    (r"^blocks\.(\d+)\.norm1\.", rf"{_ATTENTION}.layer_norm."),
    (r"^blocks\.(\d+)\.attn\.", rf"{_ATTENTION}.SelfAttention."),
    (r"^blocks\.(\d+)\.pos_embedding\.embedding\.", rf"{_ATTENTION}.SelfAttention.relative_attention_bias."),
    (r"^blocks\.(\d+)\.norm2\.", rf"{_FEED_FORWARD}.layer_norm."),
    (r"^blocks\.(\d+)\.ffn\.gate\.0\.", rf"{_FEED_FORWARD}.DenseReluDense.wi_0."),
    (r"^blocks\.(\d+)\.ffn\.fc1\.", rf"{_FEED_FORWARD}.DenseReluDense.wi_1."),
    (r"^blocks\.(\d+)\.ffn\.fc2\.", rf"{_FEED_FORWARD}.DenseReluDense.wo."),
    # llama.cpp's, in GGUF files.
    (r"^token_embd\.", "shared."),
    (r"^enc\.output_norm\.", "encoder.final_layer_norm."),
    (r"^enc\.blk\.(\d+)\.attn_norm\.", rf"{_ATTENTION}.layer_norm."),
    (r"^enc\.blk\.(\d+)\.attn_([qkvo])\.", rf"{_ATTENTION}.SelfAttention.\2."),
    (r"^enc\.blk\.(\d+)\.attn_rel_b\.", rf"{_ATTENTION}.SelfAttention.relative_attention_bias."),
    (r"^enc\.blk\.(\d+)\.ffn_norm\.", rf"{_FEED_FORWARD}.layer_norm."),
    (r"^enc\.blk\.(\d+)\.ffn_gate\.", rf"{_FEED_FORWARD}.DenseReluDense.wi_0."),
    (r"^enc\.blk\.(\d+)\.ffn_up\.", rf"{_FEED_FORWARD}.DenseReluDense.wi_1."),
    (r"^enc\.blk\.(\d+)\.ffn_down\.", rf"{_FEED_FORWARD}.DenseReluDense.wo."),
]
_QWEN_VL: Rules = [(r"^model\.(?!visual\.|language_model\.)", "model.language_model."), (r"^visual\.", "model.visual.")]


def prefixes_of(key: str) -> Iterator[str]:
    """Each start of the key that may have been put before the tensor's own name."""
    yield ""
    end = 0
    while found := PART_OF_BUNDLE.match(key, end) or _WRAPPER.match(key, end):
        yield key[: (end := found.end())]


def converters_for(model: Any) -> Iterator[Converter]:
    """Each way in which a file may name this model's tensors, its own names first."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    yield dict
    match name := type(model).__name__:
        case "UMT5EncoderModel" | "T5EncoderModel":
            yield _renaming(_T5)
        case "Qwen2_5_VLForConditionalGeneration":
            yield _renaming(_QWEN_VL)
        case "AutoencoderKLWan" | "AutoencoderKLQwenImage":
            yield _renaming(_wan_vae(model.config.num_res_blocks))
        case _ if convert := SINGLE_FILE_LOADABLE_CLASSES.get(name, {}).get("checkpoint_mapping_fn"):
            yield lambda tensors: convert(checkpoint=tensors, config=model.config)


def refuse_extra_keys(keys: Iterable[str], model: Any, source: object) -> None:
    """Raise for keys that the model has no place for, unless they are known to change nothing."""
    is_transformers = type(model).__module__.startswith("transformers")
    extra = {key for key in keys if not (_HARMLESS.search(key) or (is_transformers and _UNUSED_HEADS.match(key)))}
    if gates := set(filter(_SPARSE_GATES.search, extra)):
        logger.warning("%s: %d gates of sparse attention are not used, as attention here is dense", source, len(gates))
    if unknown := sorted(extra - gates):
        raise StartupError(
            f"{source} has {len(unknown)} tensors that this {type(model).__name__} has no place for, among them "
            f"{', '.join(unknown[:3])}; it is for another variant of the model, or in a format that is not supported"
        )


def _wan_vae(resnets: int) -> Rules:
    """Diffusers' converter knows only Wan 2.1's VAE, whose layers are in one list. Those of 2.2 are in groups."""

    def up_block(found: re.Match[str]) -> str:
        block, place = divmod(int(found[1]), resnets + 2)
        return f"decoder.up_blocks.{block}." + (f"resnets.{place}." if place <= resnets else "upsamplers.0.")

    return [
        (r"^conv1\.", "quant_conv."),
        (r"^conv2\.", "post_quant_conv."),
        (r"coder\.conv1\.", "coder.conv_in."),
        (r"\.head\.0\.", ".norm_out."),
        (r"\.head\.2\.", ".conv_out."),
        (r"\.middle\.0\.", ".mid_block.resnets.0."),
        (r"\.middle\.1\.", ".mid_block.attentions.0."),
        (r"\.middle\.2\.", ".mid_block.resnets.1."),
        (r"\.(up|down)samples\.(\d+)\.\1samples\.\d+\.(?=resample|time_conv)", r".\1_blocks.\2.\1sampler."),
        (r"\.(up|down)samples\.(\d+)\.\1samples\.", r".\1_blocks.\2.resnets."),
        (r"^encoder\.downsamples\.", "encoder.down_blocks."),
        (r"^decoder\.upsamples\.(\d+)\.", up_block),
        (r"\.residual\.0\.", ".norm1."),
        (r"\.residual\.2\.", ".conv1."),
        (r"\.residual\.3\.", ".norm2."),
        (r"\.residual\.6\.", ".conv2."),
        (r"\.shortcut\.", ".conv_shortcut."),
    ]


def _renaming(rules: Rules) -> Converter:
    def rename(key: str) -> str:
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        return key

    return lambda tensors: {rename(key): tensor for key, tensor in tensors.items()}
