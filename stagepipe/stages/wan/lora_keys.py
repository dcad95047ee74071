"""Maps the names that Wan's own code, and so most trainers, use for Diffusers' layers."""

from stagepipe.stages.lora import Layout

_ATTENTION = {
    "q": "to_q",
    "k": "to_k",
    "v": "to_v",
    "o": "to_out.0",
    "k_img": "add_k_proj",
    "v_img": "add_v_proj",
    "norm_q": "norm_q",
    "norm_k": "norm_k",
    "norm_k_img": "norm_added_k",
}

LAYOUT = Layout(
    names={
        **{f"blocks.#.self_attn.{name}": f"blocks.#.attn1.{ours}" for name, ours in _ATTENTION.items()},
        **{f"blocks.#.cross_attn.{name}": f"blocks.#.attn2.{ours}" for name, ours in _ATTENTION.items()},
        "blocks.#.ffn.0": "blocks.#.ffn.net.0.proj",
        "blocks.#.ffn.2": "blocks.#.ffn.net.2",
        "blocks.#.norm3": "blocks.#.norm2",  # Diffusers' norm3 has no weights, so the name is not ambiguous.
        "blocks.#.modulation": "blocks.#.scale_shift_table",
        "head.head": "proj_out",
        "head.modulation": "scale_shift_table",
        "text_embedding.0": "condition_embedder.text_embedder.linear_1",
        "text_embedding.2": "condition_embedder.text_embedder.linear_2",
        "time_embedding.0": "condition_embedder.time_embedder.linear_1",
        "time_embedding.2": "condition_embedder.time_embedder.linear_2",
        "time_projection.1": "condition_embedder.time_proj",
        "img_emb.proj.0": "condition_embedder.image_embedder.norm1",
        "img_emb.proj.1": "condition_embedder.image_embedder.ff.net.0.proj",
        "img_emb.proj.3": "condition_embedder.image_embedder.ff.net.2",
        "img_emb.proj.4": "condition_embedder.image_embedder.norm2",
        "img_emb.emb_pos": "condition_embedder.image_embedder.pos_embed",
    }
)
