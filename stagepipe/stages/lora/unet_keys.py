"""Maps the names that Kohya and ComfyUI use for a UNet's layers, which are Stability's own, to Diffusers'."""

import functools
import re

from stagepipe.stages.lora import Layout

_BLOCK = re.compile(r"(input_blocks|output_blocks|middle_block)_(?:([0-9]+)_)?([0-9]+)_(.+)")
_IN_A_RESNET = {
    "in_layers_2": "conv1",
    "out_layers_3": "conv2",
    "emb_layers_1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
}
_OUTSIDE_THE_BLOCKS = {
    "input_blocks_0_0": "conv_in",
    "out_2": "conv_out",
    "time_embed_0": "time_embedding_linear_1",
    "time_embed_2": "time_embedding_linear_2",
    "label_emb_0_0": "add_embedding_linear_1",
    "label_emb_0_2": "add_embedding_linear_2",
}


def layout(layers_per_block: int) -> Layout:
    return Layout(rename=functools.partial(_diffusers_name, layers_per_block + 1))


def _diffusers_name(per_level: int, flat: str) -> str:
    """Stability numbers the blocks straight through, where Diffusers numbers them within each level of resolution."""
    if not (found := _BLOCK.fullmatch(flat)):
        return _OUTSIDE_THE_BLOCKS.get(flat, flat)
    side, number, part, rest = found.groups()
    if side == "middle_block":
        block, index = "mid_block", int(part) // 2
    else:
        is_down = side == "input_blocks"
        level, index = divmod(int(number or 0) - is_down, per_level)
        block = f"{'down' if is_down else 'up'}_blocks_{level}"
    if rest in ("op", "conv"):
        return f"{block}_{'down' if rest == 'op' else 'up'}samplers_0_conv"
    if rest in _IN_A_RESNET:
        return f"{block}_resnets_{index}_{_IN_A_RESNET[rest]}"
    return f"{block}_attentions_{index}_{rest}"
