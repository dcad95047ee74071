"""Maps the names that ComfyUI and Kohya use for Diffusers' layers of Z-Image."""

from stagepipe.stages.lora import Layout

_ATTENTION = {"qkv": ("to_q", "to_k", "to_v"), "out": ("to_out.0",), "q_norm": ("norm_q",), "k_norm": ("norm_k",)}

LAYOUT = Layout(
    names={
        **{
            f"{blocks}.#.attention.{name}": tuple(f"{blocks}.#.attention.{layer}" for layer in layers)
            for blocks in ("layers", "noise_refiner", "context_refiner")
            for name, layers in _ATTENTION.items()
        },
        "x_embedder": "all_x_embedder.2-1",
        "final_layer.linear": "all_final_layer.2-1.linear",
        "final_layer.adaLN_modulation.1": "all_final_layer.2-1.adaLN_modulation.1",
    }
)
