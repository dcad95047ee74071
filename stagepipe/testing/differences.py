"""Says where two sets of payload values differ."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stagepipe import schema


def between(expected: Any, found: Any, name: str) -> str | None:
    """The first difference, or None. Numbers are compared by their bits, so a NaN equals itself."""
    if type(expected) is not type(found):
        return f"{name} is of type {type(found).__name__}, not {type(expected).__name__}"
    if isinstance(expected, Mapping):
        if odd := sorted(expected.keys() ^ found.keys()):
            return f"{name}.{odd[0]} is {'missing' if odd[0] in expected else 'there, but was not before'}"
        return next(filter(None, (between(expected[key], found[key], f"{name}.{key}") for key in expected)), None)
    if isinstance(expected, list | tuple):
        return _between_sequences(expected, found, name)
    if isinstance(expected, torch.Tensor):
        return _between_tensors(expected.cpu(), found.cpu(), name)
    return None if repr(expected) == repr(found) else f"{name} is {schema.show(found)}, not {schema.show(expected)}"


def _between_sequences(expected: Sequence[Any], found: Sequence[Any], name: str) -> str | None:
    if len(expected) != len(found):
        return f"{name} has {len(found)} items, not {len(expected)}"
    pairs = enumerate(zip(expected, found, strict=True))
    return next(filter(None, (between(one, other, f"{name}[{index}]") for index, (one, other) in pairs)), None)


def _between_tensors(expected: torch.Tensor, found: torch.Tensor, name: str) -> str | None:
    if (expected.dtype, expected.shape) != (found.dtype, found.shape):
        return f"{name} is {found.dtype} of {tuple(found.shape)}, not {expected.dtype} of {tuple(expected.shape)}"
    unequal = (_bits(expected) != _bits(found)).any(dim=-1)
    if not unequal.any():
        return None
    wide = torch.complex128 if expected.is_complex() else torch.float64
    largest = (expected.to(wide) - found.to(wide)).abs().max()
    return f"{name} differs in {int(unequal.sum())} of {expected.numel()} values, by up to {float(largest):.3g}"


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """A row of bytes for each value."""
    return tensor.flatten().unsqueeze(1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
