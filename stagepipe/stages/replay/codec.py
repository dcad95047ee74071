"""Turns what a model returns into payload values and back: nested tuples, each of which begins with its kind."""

import importlib
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from stagepipe.errors import PayloadError

Encoded = Any

_SEQUENCES: dict[str, Callable[[Any], Any]] = {"list": list, "tuple": tuple, "Size": torch.Size}
_LIBRARIES = ("diffusers", "transformers")
_DATA_CLASSES = ("Distribution", "Cache", "CacheLayer", "DynamicLayer", "WindowLayer")
"""Endings of the names of the libraries' classes that only hold tensors. No other is ever made from a tape."""


def encode(value: Any) -> Encoded:
    """It copies every tensor, because pipelines change results in place."""
    if isinstance(value, torch.Tensor):
        dense = value.clone(memory_format=torch.contiguous_format)
        return "tensor", dense, None if value.is_contiguous() else value.stride(), value.is_cpu
    if value is None or type(value) in (bool, int, float, str):
        return value
    if (kind := type(value).__name__) in _SEQUENCES:
        return kind, *map(encode, value)
    if isinstance(value, np.ndarray | np.generic):
        return "array", torch.from_numpy(np.array(value)), isinstance(value, np.generic)
    if isinstance(value, Image.Image):
        return "image", torch.from_numpy(np.array(value))
    if isinstance(value, torch.dtype):
        return "dtype", str(value).removeprefix("torch.")
    if isinstance(value, torch.device):
        return "device", value.type == "cpu"
    if type(value) is dict:
        return "dict", *((encode(key), encode(item)) for key, item in value.items())
    if _is_allowed(type(value)):
        fields = value if isinstance(value, Mapping) else vars(value)
        return "object", type(value).__module__, kind, *((key, encode(item)) for key, item in fields.items())
    raise PayloadError(f"a {kind} cannot be put on the tape")


def decode(encoded: Encoded, device: torch.device, cast: Mapping[torch.dtype, torch.dtype]) -> Any:
    """Each tensor is new, and has its original strides: kernels round differently on other layouts."""
    if not isinstance(encoded, tuple):
        return encoded
    match encoded:
        case "tensor", dense, strides, is_on_host:
            place, dtype = "cpu" if is_on_host else device, cast.get(dense.dtype, dense.dtype)
            if strides is None:
                return dense.to(place, dtype, copy=True)
            once = tuple(slice(None if stride else 1) for stride in strides)  # An expanded value is stored once.
            narrow = torch.empty_strided(dense[once].shape, strides, dtype=dtype, device=place)
            return narrow.copy_(dense[once]).expand(dense.shape)
        case "blank", shape, name, is_on_host:
            dtype = cast.get(getattr(torch, name), getattr(torch, name))
            return blank_tensor(shape, dtype, torch.device("cpu") if is_on_host else device)
        case "array", dense, is_scalar:
            array = dense.cpu().numpy().copy()
            return array[()] if is_scalar else array
        case "image", pixels:
            return Image.fromarray(pixels.cpu().numpy())
        case "dtype", name:
            return getattr(torch, name)
        case "device", is_host:
            return torch.device("cpu") if is_host else device
        case "dict", *items:
            return {decode(key, device, cast): decode(item, device, cast) for key, item in items}
        case "object", module, name, *items:
            return _build(module, name, {key: decode(item, device, cast) for key, item in items})
        case kind, *items:
            return _SEQUENCES[kind](decode(item, device, cast) for item in items)
    raise PayloadError("the tape is damaged")


def blank(encoded: Encoded) -> Encoded:
    """The same value with only the shapes of its tensors. It compares equal to another of the same shapes."""
    if not isinstance(encoded, tuple):
        return encoded
    if len(encoded) == 4 and isinstance(dense := encoded[1], torch.Tensor):
        shape = tuple(dense.shape)
        return "blank", shape, str(dense.dtype).removeprefix("torch."), encoded[3]
    return tuple(blank(item) for item in encoded)


def blank_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """It is full of NaN, so that whatever depends on it shows."""
    return torch.full(shape, torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple | deque) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def map_tensors(value: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Containers are rebuilt, and the libraries' output classes are changed in place."""
    if isinstance(value, torch.Tensor):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, convert) for item in value)
    if type(value) is dict:
        return {key: map_tensors(item, convert) for key, item in value.items()}
    if _is_allowed(type(value)):
        fields = value if isinstance(value, dict) else vars(value)
        for key, item in list(fields.items()):
            fields[key] = map_tensors(item, convert)
    return value


def has_nan(value: Any) -> bool:
    return any(bool(tensor.isnan().any()) for tensor in tensors_in(value) if tensor.is_floating_point())


def _is_allowed(cls: Any) -> bool:
    if not isinstance(cls, type) or cls.__module__.partition(".")[0] not in _LIBRARIES:
        return False
    return cls.__name__.endswith(_DATA_CLASSES) or any(base.__name__.endswith("Output") for base in cls.__mro__)


def _build(module: str, name: str, fields: dict[str, Any]) -> Any:
    cls = getattr(importlib.import_module(module), name, None) if module.partition(".")[0] in _LIBRARIES else None
    if cls is None or not _is_allowed(cls):
        raise PayloadError(f"the tape names {module}.{name}, which is no output class")
    if issubclass(cls, Mapping):
        return cls(**fields)
    value = object.__new__(cls)
    vars(value).update(fields)
    return value
