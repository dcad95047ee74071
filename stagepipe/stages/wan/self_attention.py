"""Implements the fast path's self-attention: one projection, and a norm and a rotary embedding that round once."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stagepipe.stages.options import ulysses
from stagepipe.stages.wan import internals


class RotaryAttention:
    """Serves as a Diffusers attention processor."""

    _attention_backend = None  # Diffusers' set_attention_backend writes this.
    _parallel_config = None  # Set while ranks split a pass.

    def __init__(self, attention: Any, may_pack: bool, home: torch.device | None) -> None:
        """Weights that have a `home` are packed there once, and the three layers become views of them."""
        layers = _projections(attention)
        self._packs = may_pack and all(map(internals.is_plain, layers))
        self._packed: tuple[Tensor, Tensor] | None = None
        if self._packs and home:
            weight, bias = self._packed = _packed(layers, home)
            for layer, own_weight, own_bias in zip(layers, weight.chunk(3), bias.chunk(3), strict=True):
                layer.weight.data, layer.bias.data = own_weight, own_bias

    def __call__(self, attention: Any, tokens: Tensor, text: None, mask: None, turn: Tensor) -> Tensor:
        """`turn` holds the cosine and the sine for each pair of a head's channels."""
        query, key, value = (split_heads(attention, rows) for rows in self._projected(attention, tokens))
        query, key = _turned(attention.norm_q, query, turn), _turned(attention.norm_k, key, turn)
        mixed = ulysses.attend(query, key, value, self._attention_backend, self._parallel_config)
        projected: Tensor = attention.to_out[0](mixed.flatten(2, 3).type_as(query))
        return projected

    def _projected(self, attention: Any, tokens: Tensor) -> tuple[Tensor, ...]:
        layers = _projections(attention)
        if not self._packs or internals.has_adapters(*layers):
            return tuple(layer(tokens) for layer in layers)
        # Offloaded weights are packed at each call, so that offloading changes no kernel and no bit.
        return functional.linear(tokens, *(self._packed or _packed(layers, tokens.device))).chunk(3, dim=-1)


def split_heads(attention: Any, rows: Tensor) -> Tensor:
    split: Tensor = rows.unflatten(2, (attention.heads, -1))
    return split


def _projections(attention: Any) -> tuple[Any, Any, Any]:
    return attention.to_q, attention.to_k, attention.to_v


def _packed(layers: tuple[Any, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    weight, bias = torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])
    return weight.to(device), bias.to(device)


def _turned(norm: Any, heads: Tensor, turn: Tensor) -> Tensor:
    """The norm's gain comes first and its division last, so that they also make the casts to float32 and back.

    The result may take the place of `heads`.
    """
    length = torch.linalg.vector_norm(heads, dim=(2, 3), keepdim=True, dtype=torch.float32)
    inverse = torch.rsqrt(length.square() / norm.weight.numel() + norm.eps)
    scaled = heads * norm.weight.float().view(heads.shape[2:])
    pairs = scaled.unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # The compiler fuses real arithmetic, but not complex.
        (real, imaginary), (cosine, sine) = pairs.unbind(-1), turn.unbind(-1)
        pairs = torch.stack([real * cosine - imaginary * sine, real * sine + imaginary * cosine], dim=-1)
        turned: Tensor = (pairs.flatten(-2) * inverse).type_as(heads)
        return turned
    torch.view_as_complex(pairs).mul_(torch.view_as_complex(turn))
    return torch.mul(scaled, inverse, out=heads)
