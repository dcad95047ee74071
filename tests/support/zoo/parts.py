"""What the zoo's entries share."""

import dataclasses
from collections.abc import Callable

import diffusers
import transformers

from tests.support.checkpoints import WIDTH
from tests.support.image_checkpoints import _IDS, _LLM, _STACK, _tokenizer

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
SHORT_TEXT = {"max_sequence_length": 64}


@dataclasses.dataclass(frozen=True)
class Entry:
    build: Callable[[], diffusers.DiffusionPipeline]
    """Returns the pipeline that is saved."""
    pipeline: str
    """The stock class that runs the case."""
    fields: dict
    """Our request fields."""
    extra: dict = dataclasses.field(default_factory=dict)
    """Further arguments of `__call__` that the tiny model needs."""
    inputs: dict = dataclasses.field(default_factory=dict)
    """Our kinds of input, each with its argument of `__call__`."""
    serve_as: str | None = None
    """The class, where the checkpoint's own and Diffusers' AutoPipeline mappings would not lead to it."""


def rebuilt(model, **changes):
    # The list of defaulted keys would make Diffusers drop a change to one of them.
    config = {key: value for key, value in model.config.items() if not key.startswith("_")}
    return type(model)(**config | changes)


def text_parts(encoder, suffix="", length=512):
    return {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": _tokenizer(length)}


def clip(suffix="", model=transformers.CLIPTextModel):
    return text_parts(model(transformers.CLIPTextConfig(**_STACK, projection_dim=WIDTH)), suffix, 77)


def t5(suffix="", width=WIDTH, length=512):
    config = transformers.T5Config(**_IDS, d_model=width, d_kv=16, d_ff=64, num_layers=2, num_heads=2)
    return text_parts(transformers.T5EncoderModel(config), suffix, length)


def llm(model, **changes):
    return text_parts(model(model.config_class(**_LLM | changes)))


def shorten_preamble(tokenizer, preamble, tokens):
    """Pipelines cut off a fixed number of tokens, so the preamble must take as many as with the real vocabulary."""
    tokenizer.add_tokens([preamble[tokens - 1 :]])
