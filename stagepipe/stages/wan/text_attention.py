"""The fast path's cross-attention: a prompt's and an image's keys and values are computed once, not at every step."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from stagepipe.stages.wan import internals
from stagepipe.stages.wan.family import TEXT_TOKENS

KeysAndValues = dict[object, tuple[torch.Tensor, torch.Tensor]]

_current: ContextVar["TextContext"] = ContextVar("text_context")


class ImageContext:
    """The image's CLIP embedding, which both guidance branches share."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.rows = rows
        self.keys_and_values: KeysAndValues = {}


class TextContext:
    """One prompt as the transformer attends to it.

    Wan attends to all 512 rows with no mask, and the padding rows are identical. n identical keys weigh as much in a
    softmax as one whose logit is raised by log(n), so with `fold` one padding row stands for them all.
    """

    def __init__(self, embeddings: torch.Tensor, image: ImageContext | None, fold: bool) -> None:
        padding = TEXT_TOKENS - embeddings.shape[1]
        fold = fold and padding > 1
        self.rows = torch.nn.functional.pad(embeddings, (0, 0, 0, 1 if fold else padding))
        self.image = image
        self.keys_and_values: KeysAndValues = {}
        self.bias: torch.Tensor | None = None
        if fold:
            # CUDA's kernels want the bias in the query's dtype; the CPU's can keep it exact.
            dtype = torch.float32 if embeddings.is_cpu else embeddings.dtype
            self.bias = embeddings.new_zeros((1, 1, 1, self.rows.shape[1]), dtype=dtype)
            self.bias[..., -1] = math.log(padding)

    @contextmanager
    def inputs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
        """The text and image rows to pass to the transformer. Once the keys exist no row is read, so one is enough."""
        text = self.rows[:, :1] if self.keys_and_values else self.rows
        image = self.image.rows if self.image and not self.keys_and_values else None
        token = _current.set(self)
        try:
            yield text, image
        finally:
            _current.reset(token)


class CachedTextAttention:
    """A Diffusers attention processor."""

    _attention_backend = None  # Diffusers' set_attention_backend writes this.

    def __call__(
        self, attention: Any, hidden_states: torch.Tensor, rows: torch.Tensor, mask: None, rotary: None
    ) -> torch.Tensor:
        context = _current.get()
        if attention not in context.keys_and_values:
            _project(context, attention, rows)
        query = _split_heads(attention, attention.norm_q(attention.to_q(hidden_states)))
        backend = self._attention_backend
        attended = internals.attend(query, *context.keys_and_values[attention], context.bias, backend)
        if context.image:
            attended = attended + internals.attend(query, *context.image.keys_and_values[attention], None, backend)
        projected: torch.Tensor = attention.to_out[0](attended.flatten(2, 3).type_as(query))
        return projected


def _project(context: TextContext, attention: Any, rows: torch.Tensor) -> None:
    """The transformer puts the image's rows before the text's."""
    image, text = rows.tensor_split([-context.rows.shape[1]], dim=1)
    key, value = attention.norm_k(attention.to_k(text)), attention.to_v(text)
    context.keys_and_values[attention] = _split_heads(attention, key), _split_heads(attention, value)
    if context.image and attention not in context.image.keys_and_values:
        key, value = attention.norm_added_k(attention.add_k_proj(image)), attention.add_v_proj(image)
        context.image.keys_and_values[attention] = _split_heads(attention, key), _split_heads(attention, value)


def _split_heads(attention: Any, rows: torch.Tensor) -> torch.Tensor:
    split: torch.Tensor = rows.unflatten(2, (attention.heads, -1))
    return split
