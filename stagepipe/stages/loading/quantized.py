"""Defines layers that keep fp8 or GGUF weights as their file holds them, and expand them for each call."""

from dataclasses import dataclass

import torch
from torch.nn import functional


@dataclass(frozen=True)
class Fp8:
    """Expands fp8 bytes to a dtype."""

    dtype: torch.dtype

    def expand(self, packed: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        values = packed.view(self.dtype).to(dtype)
        # In place, the product is taken in the scale's float32 and rounded once.
        return values if scale is None else values.mul_(scale)


class Gguf:
    """Expands GGUF blocks to a dtype."""

    def __init__(self, gguf_type: int) -> None:
        from diffusers.quantizers.gguf.utils import GGML_QUANT_SIZES, dequantize_functions

        self._block_values, self._block_bytes = GGML_QUANT_SIZES[gguf_type]
        self._dequantize = dequantize_functions[gguf_type]

    def expand(self, packed: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        blocks = packed.view(torch.uint8).reshape(-1, self._block_bytes)
        values: torch.Tensor = self._dequantize(blocks, self._block_values, self._block_bytes)
        return values.reshape(*packed.shape[:-1], -1).to(dtype)


class QuantizedLayer(torch.nn.Module):
    """Stands for a layer whose `weight` holds bytes, one row for each row of values.

    They are typed int8, which both libraries take to mean quantised: `model.dtype` skips such a parameter,
    `module.to(dtype)` leaves it alone, and T5 does not cast its activations to it.
    """

    weight: torch.Tensor
    weight_scale: torch.Tensor | None
    """In float32, with a row for each of the weight's."""
    encoding: Fp8 | Gguf
    compute_dtype: torch.dtype

    def dequantized(self) -> torch.Tensor:
        return self.encoding.expand(self.weight, self.weight_scale, self.compute_dtype)


class QuantizedLinear(QuantizedLayer, torch.nn.Linear):
    """Computes a linear layer from quantised weights."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functional.linear(input, self.dequantized(), self.bias)


class QuantizedEmbedding(QuantizedLayer, torch.nn.Embedding):
    """Looks rows up in a quantised table."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        scale = None if self.weight_scale is None else self.weight_scale[input]
        return self.encoding.expand(self.weight[input], scale, self.compute_dtype)


QUANTIZED_CLASSES: dict[type, type[QuantizedLayer]] = {
    torch.nn.Linear: QuantizedLinear,
    torch.nn.Embedding: QuantizedEmbedding,
}


def quantize(
    layer: torch.nn.Module,
    packed: torch.nn.Parameter,
    scale: torch.Tensor | None,
    encoding: Fp8 | Gguf,
    compute_dtype: torch.dtype,
) -> None:
    """Turn a plain layer into its quantised kind, in place, so that whatever refers to it still does."""
    layer.__class__ = QUANTIZED_CLASSES[type(layer)]
    assert isinstance(layer, QuantizedLayer)
    layer.weight, layer.encoding, layer.compute_dtype = packed, encoding, compute_dtype
    layer.register_buffer("weight_scale", scale)
