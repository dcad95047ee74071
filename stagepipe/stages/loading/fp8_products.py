"""Has torchao compute the matrix products of a transformer's blocks in fp8."""

from typing import Any

import torch

from stagepipe.schema import FieldError

_KEY = ("options", "fp8_matmul")
_TILE = 16
_LEAST_RANGE = 1e-12
"""Without a floor, a token of zeros would get a scale of 0, and turn to NaN."""


def suits(layer: torch.nn.Module, name: str) -> bool:
    """Modulation is left out. It sees one row a pass, so there is no time to gain, and its errors reach every token."""
    if type(layer) is not torch.nn.Linear or layer.in_features % _TILE or layer.out_features % _TILE:
        return False
    is_in_block = name.split(".")[0].endswith(("blocks", "layers"))
    return is_in_block and "norm" not in name and "mod" not in name and layer.weight.dtype == torch.bfloat16


def convert(model: Any, device: torch.device) -> None:
    """The layers go to the device one at a time, so it needs no room for the whole model in bfloat16.

    Each token and each row of weights has a scale of its own. So a job's result does not depend on those in its batch.
    """
    try:
        from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_
    except ImportError:
        raise FieldError(_KEY, "needs the `fp8` extra: pip install torchao") from None
    layers = [layer for name, layer in model.named_modules() if suits(layer, name)]
    if not layers:
        raise FieldError(_KEY, "needs blocks in bfloat16, but these have another dtype or come from a quantised file")
    # Its settings for the compiler would choose kernels by timing them, and allow TF32 everywhere.
    config = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), activation_value_lb=_LEAST_RANGE, set_inductor_config=False
    )
    try:
        for layer in layers:
            quantize_(layer.to(device), config)
    except AssertionError as error:
        raise FieldError(_KEY, f"does not work here: {error}") from None
