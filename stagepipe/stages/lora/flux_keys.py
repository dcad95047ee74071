"""Maps FLUX.1 adapters' layer names to Diffusers': Black Forest Labs', which Kohya follows, and XLabs'."""

from stagepipe.stages.lora import TEXT_ENCODER, Layout

_Names = dict[str, str | tuple[str, ...]]

_QKV = "attn.to_q", "attn.to_k", "attn.to_v"
_ADDED_QKV = "attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"
_DOUBLE: _Names = {
    "img_attn.qkv": _QKV,
    "txt_attn.qkv": _ADDED_QKV,
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
    **{
        f"{stream}_attn.norm.{role}_norm{ending}": f"attn.norm_{added}{role[0]}"
        for stream, added in (("img", ""), ("txt", "added_"))
        for role in ("query", "key")
        for ending in ("", ".scale")
    },
    "processor.qkv_lora1": _QKV,
    "processor.qkv_lora2": _ADDED_QKV,
    "processor.proj_lora1": "attn.to_out.0",
    "processor.proj_lora2": "attn.to_add_out",
}
_SINGLE: _Names = {
    "linear1": (*_QKV, "proj_mlp"),
    "linear2": "proj_out",
    "modulation.lin": "norm.linear",
    **{f"norm.{role}_norm{ending}": f"attn.norm_{role[0]}" for role in ("query", "key") for ending in ("", ".scale")},
    "processor.qkv_lora": _QKV,
    "processor.proj_lora": "proj_out",
}


def _in_blocks(original: str, ours: str, names: _Names) -> _Names:
    return {
        f"{original}.#.{name}": tuple(f"{ours}.#.{each}" for each in ((layers,) if isinstance(layers, str) else layers))
        for name, layers in names.items()
    }


TRANSFORMER_LAYOUT = Layout(
    names={
        **_in_blocks("double_blocks", "transformer_blocks", _DOUBLE),
        **_in_blocks("single_blocks", "single_transformer_blocks", _SINGLE),
        **{
            f"{original}_in.{side}_layer": f"time_text_embed.{ours}_embedder.linear_{number}"
            for original, ours in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance"))
            for side, number in (("in", 1), ("out", 2))
        },
        "img_in": "x_embedder",
        "txt_in": "context_embedder",
        "final_layer.linear": "proj_out",
        "final_layer.adaLN_modulation.1": "norm_out.linear",
    },
    swapped=("final_layer.adaLN_modulation.1",),
    other_part=TEXT_ENCODER,
    kohya_fusion=True,
)

CLIP_LAYOUT = Layout(
    names={
        f"encoder.layers.#.self_attn.to_{role}": f"encoder.layers.#.self_attn.{role}_proj"
        for role in ("q", "k", "v", "out")
    },
    part=TEXT_ENCODER,
    other_part="transformer",
)
