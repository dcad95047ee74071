"""Implements the fast path's self-attention, in which the rotary embedding is one complex product."""

from typing import Any

import torch

from stagepipe.stages.options import ulysses


class RotaryAttention:
    """Serves as a Diffusers attention processor."""

    _attention_backend = None  # Diffusers' set_attention_backend writes this.
    _parallel_config = None  # Set while ranks split a pass.

    def __call__(
        self, attention: Any, tokens: torch.Tensor, text: None, mask: None, rotary: tuple[torch.Tensor, torch.Tensor]
    ) -> torch.Tensor:
        query, key = attention.norm_q(attention.to_q(tokens)), attention.norm_k(attention.to_k(tokens))
        query, key, value = (split_heads(attention, rows) for rows in (query, key, attention.to_v(tokens)))
        cosine, sine = (table[..., ::2].float() for table in rotary)  # Each value is there twice.
        if torch.compiler.is_compiling():  # The compiler fuses real arithmetic, but not complex.
            query, key = _rotated_by_parts(query, cosine, sine), _rotated_by_parts(key, cosine, sine)
        else:
            turn = torch.complex(cosine, sine)
            query, key = _rotated(query, turn), _rotated(key, turn)
        client_job = ulysses.attend(query, key, value, self._attention_backend, self._parallel_config)
        projected: torch.Tensor = attention.to_out[0](client_job.flatten(2, 3).type_as(query))
        return projected


def split_heads(attention: Any, rows: torch.Tensor) -> torch.Tensor:
    split: torch.Tensor = rows.unflatten(2, (attention.heads, -1))
    return split


def _rotated(heads: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turn).flatten(-2).type_as(heads)


def _rotated_by_parts(heads: torch.Tensor, cosine: torch.Tensor, sine: torch.Tensor) -> torch.Tensor:
    real, imaginary = heads.unflatten(-1, (-1, 2)).unbind(-1)
    parts = [real * cosine - imaginary * sine, real * sine + imaginary * cosine]
    return torch.stack(parts, dim=-1).flatten(-2).type_as(heads)
