"""Implements the fast path's cross-attention, whose keys and values are computed once and not at every step."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch

from stagepipe.stages.wan import internals
from stagepipe.stages.wan.family import TEXT_TOKENS
from stagepipe.stages.wan.self_attention import split_heads

KeysAndValues = tuple[torch.Tensor, torch.Tensor]

_current: ContextVar["TextContext"] = ContextVar("text_context")


class Attended(NamedTuple):
    """Holds what one block attends to.

    It is handed to the block in place of the text, so that the block can be compiled.
    """

    text: KeysAndValues
    bias: torch.Tensor | None
    image: KeysAndValues | None


class ImageContext:
    """Holds the images' CLIP embeddings. A job's guidance branches share one."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.rows = rows
        self.by_block: dict[object, KeysAndValues] = {}


class TextContext:
    """Holds the prompts of one pass, as the transformer attends to them.

    Wan attends to all 512 rows with no mask, and the padding rows are identical. n identical keys weigh as much in a
    softmax as k whose logits are raised by log(n / k). So with `fold` the prompts are padded only to one row more than
    the longest.
    """

    def __init__(self, prompts: Sequence[torch.Tensor], image: ImageContext | None, fold: bool) -> None:
        lengths = [prompt.shape[1] for prompt in prompts]
        rows = min(max(lengths) + 1, TEXT_TOKENS) if fold else TEXT_TOKENS
        self.rows = torch.cat([torch.nn.functional.pad(text, (0, 0, 0, rows - text.shape[1])) for text in prompts])
        self.prompts = prompts
        self.image = image
        self.by_block: dict[object, Attended] = {}
        self.bias: torch.Tensor | None = None
        if fold:
            # CUDA's kernels want the bias in the query's dtype; the CPU's can keep it exact.
            dtype = torch.float32 if self.rows.is_cpu else self.rows.dtype
            self.bias = self.rows.new_zeros((len(prompts), 1, 1, rows), dtype=dtype)
            for bias, length in zip(self.bias, lengths, strict=True):
                if length < rows:
                    bias[..., length:].fill_(math.log((TEXT_TOKENS - length) / (rows - length)))

    @contextmanager
    def inputs(self, blocks: int) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
        """The text and image rows to pass to the transformer. Once all its blocks have their keys, no row is read."""
        is_projected = len(self.by_block) == blocks
        text = self.rows[:, :1] if is_projected else self.rows
        image = self.image.rows if self.image and not is_projected else None
        token = _current.set(self)
        try:
            yield text, image
        finally:
            _current.reset(token)


class CachedTextAttention:
    """Serves as a Diffusers attention processor, for a block that `supply_keys` has wrapped."""

    _attention_backend = None  # Diffusers' set_attention_backend writes this.

    def __call__(self, attention: Any, tokens: torch.Tensor, to: Attended, mask: None, rotary: None) -> torch.Tensor:
        query = split_heads(attention, attention.norm_q(attention.to_q(tokens)))
        mixed = internals.attend(query, *to.text, to.bias, self._attention_backend)
        if to.image is not None:
            mixed = mixed + internals.attend(query, *to.image, None, self._attention_backend)
        projected: torch.Tensor = attention.to_out[0](mixed.flatten(2, 3).type_as(query))
        return projected


def supply_keys(block: Any) -> None:
    """They are projected during the block's own turn, because an offloaded block has its weights only then."""
    block.forward = partial(_forward_with_keys, block.attn2, block.forward)


def _forward_with_keys(
    attention: Any, forward: Callable[..., torch.Tensor], tokens: torch.Tensor, rows: torch.Tensor, *others: object
) -> torch.Tensor:
    context = _current.get()
    if attention not in context.by_block:
        context.by_block[attention] = _project(context, attention, rows)
    return forward(tokens, context.by_block[attention], *others)


def _project(context: TextContext, attention: Any, rows: torch.Tensor) -> Attended:
    """The transformer puts the image's rows before the text's."""
    image, text = rows.tensor_split([-context.rows.shape[1]], dim=1)
    if context.image and attention not in context.image.by_block:
        key, value = attention.norm_added_k(attention.add_k_proj(image)), attention.add_v_proj(image)
        context.image.by_block[attention] = split_heads(attention, key), split_heads(attention, value)
    key, value = attention.norm_k(attention.to_k(text)), attention.to_v(text)
    of_image = context.image.by_block[attention] if context.image else None
    return Attended((split_heads(attention, key), split_heads(attention, value)), context.bias, of_image)
