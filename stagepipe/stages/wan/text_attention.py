"""The fast path's cross-attention: a prompt's keys and values are computed once, not at every step."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from stagepipe.stages.wan import internals
from stagepipe.stages.wan.family import TEXT_TOKENS

_current: ContextVar["TextContext"] = ContextVar("text_context")


class TextContext:
    """One prompt as the transformer attends to it.

    Wan attends to all 512 rows with no mask, and the padding rows are identical. n identical keys weigh as much in a
    softmax as one whose logit is raised by log(n), so with `fold` one padding row stands for them all.
    """

    def __init__(self, embeddings: torch.Tensor, fold: bool) -> None:
        padding = TEXT_TOKENS - embeddings.shape[1]
        fold = fold and padding > 1
        self._rows = torch.nn.functional.pad(embeddings, (0, 0, 0, 1 if fold else padding))
        self.keys_and_values: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}
        self.bias: torch.Tensor | None = None
        if fold:
            # CUDA's kernels want the bias in the query's dtype; the CPU's can keep it exact.
            dtype = torch.float32 if embeddings.is_cpu else embeddings.dtype
            self.bias = embeddings.new_zeros((1, 1, 1, self._rows.shape[1]), dtype=dtype)
            self.bias[..., -1] = math.log(padding)

    @contextmanager
    def rows(self) -> Iterator[torch.Tensor]:
        """What to pass as `encoder_hidden_states`. Once the keys exist no row is read, so one is enough."""
        token = _current.set(self)
        try:
            yield self._rows[:, :1] if self.keys_and_values else self._rows
        finally:
            _current.reset(token)


class CachedTextAttention:
    """A Diffusers attention processor."""

    _attention_backend = None  # Diffusers' set_attention_backend writes this.

    def __call__(
        self, attention: Any, hidden_states: torch.Tensor, text: torch.Tensor, mask: None, rotary: None
    ) -> torch.Tensor:
        context, heads = _current.get(), (attention.heads, -1)
        if (cached := context.keys_and_values.get(attention)) is None:
            key, value = attention.norm_k(attention.to_k(text)), attention.to_v(text)
            cached = context.keys_and_values[attention] = key.unflatten(2, heads), value.unflatten(2, heads)
        query = attention.norm_q(attention.to_q(hidden_states)).unflatten(2, heads)
        attended = internals.attend(query, *cached, context.bias, self._attention_backend)
        projected: torch.Tensor = attention.to_out[0](attended.flatten(2, 3).type_as(query))
        return projected
