"""FLUX.1 adapters can hold an alpha for each layer, and layers of the CLIP text encoder."""

from stagepipe.stages.lora_files import Tensors

CLIP = "text_encoder"


def transformer_keys(tensors: Tensors) -> Tensors:
    from diffusers.loaders import FluxLoraLoaderMixin  # Slow to import, and most jobs have no adapter.

    weights, alphas = FluxLoraLoaderMixin.lora_state_dict(tensors, return_alphas=True)
    return dict(weights) | {f"{key.removesuffix('.alpha')}.lora_alpha": alpha for key, alpha in (alphas or {}).items()}


def clip_keys(tensors: Tensors) -> Tensors:
    from diffusers.utils import convert_state_dict_to_diffusers, convert_state_dict_to_peft

    own = {key: tensor for key, tensor in transformer_keys(tensors).items() if key.startswith(f"{CLIP}.")}
    converted = convert_state_dict_to_peft(convert_state_dict_to_diffusers(own)) if own else {}
    return {key.replace(".text_model.", "."): tensor for key, tensor in converted.items()}
