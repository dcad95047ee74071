"""Reads a LoRA file and fits it to a model's layers. No message names a path: clients read them."""

import json
import logging
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import safetensors
import torch

from stagepipe.errors import RequestError
from stagepipe.protocol.request import LoraFile

Tensors = dict[str, torch.Tensor]
KeyConverter = Callable[[Tensors], Tensors]
"""From any key format of a family to Diffusers': `transformer.<layer>.lora_A.weight` and so on."""

_PREFIX = "transformer."
_KEY = re.compile(r"transformer\.(?P<layer>.+)\.(?P<part>lora_A\.weight|lora_B\.weight|lora_B\.bias)")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LowRankUpdate:
    """At scale 1 it adds `(up @ down @ x + bias) * alpha / divisor`."""

    down: torch.Tensor
    up: torch.Tensor
    bias: torch.Tensor | None
    alpha: float
    divisor: float


@dataclass(frozen=True)
class Adapter:
    updates: dict[torch.nn.Linear, LowRankUpdate]
    unmatched: int
    """How many of the file's layers the model lacks."""


class _Training(msgspec.Struct):
    """The part of PEFT's config that sets an adapter's strength. Diffusers saves it in the file's header."""

    lora_alpha: float | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False

    def alpha_of(self, layer: str, rank: int) -> float:
        for pattern, alpha in (self.alpha_pattern or {}).items():
            if f".{layer}".endswith(f".{pattern}") or pattern == f"^{layer}":
                return alpha
        return rank if self.lora_alpha is None else self.lora_alpha


def refusal(file: LoraFile, problem: str) -> RequestError:
    return RequestError(f"lora: '{file.name}' {problem}", param="lora", code="invalid_lora")


def read_adapter(file: LoraFile, model: Any, convert_keys: KeyConverter, device: torch.device) -> Adapter:
    """`device` is where the model computes, which is not where an offloaded one keeps its weights."""
    tensors, training = _read(file)
    try:
        tensors = convert_keys(tensors)
    except (LookupError, ValueError, ArithmeticError, NotImplementedError) as error:
        _log.warning("cannot convert the keys of %s: %.300r", file.path, error)
        raise refusal(file, "has keys in no format that this model knows, or some are missing") from None
    by_layer: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        if found := _KEY.fullmatch(key):
            by_layer.setdefault(found["layer"], {})[found["part"]] = tensor
        elif key.startswith(_PREFIX):
            raise refusal(file, f"is not a plain LoRA: it holds '{key}'")
    layers = dict(model.named_modules())
    updates = {}
    for name, parts in by_layer.items():
        if (layer := layers.get(name)) is None:
            continue
        if not (isinstance(layer, torch.nn.Linear) and _fits(parts, layer)):
            raise refusal(file, f"does not fit the layer {name}; it was made for another model")
        dtype = model.dtype if layer.weight.itemsize == 1 else layer.weight.dtype  # fp8 is only for storage.
        placed = {part: tensor.to(device, dtype).contiguous() for part, tensor in parts.items()}
        updates[layer] = _update(name, placed, training)
    if not updates:
        raise refusal(file, "matches no layer of this model")
    return Adapter(updates, len(by_layer) - len(updates))


def _read(file: LoraFile) -> tuple[Tensors, _Training]:
    try:
        with safetensors.safe_open(file.path, "pt") as opened:
            # Copies, since the file is mapped and may be overwritten while they are in use.
            tensors = {key: opened.get_tensor(key).clone() for key in opened.keys()}  # noqa: SIM118
            saved = dict(json.loads((opened.metadata() or {}).get("lora_adapter_metadata", "{}")))
        settings = {key.removeprefix(_PREFIX): value for key, value in saved.items()}
        return tensors, msgspec.convert(settings, _Training)
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        _log.warning("cannot read %s: %s", file.path, error)
        raise refusal(file, "cannot be read as a safetensors file") from None


def _fits(parts: Tensors, layer: torch.nn.Linear) -> bool:
    down, up, bias = parts.get("lora_A.weight"), parts.get("lora_B.weight"), parts.get("lora_B.bias")
    if down is None or up is None or down.ndim != 2 or not down.numel():
        return False
    is_pair = down.shape[1] == layer.in_features and up.shape == (layer.out_features, len(down))
    return is_pair and (bias is None or bias.shape == (layer.out_features,))


def _update(name: str, placed: Tensors, training: _Training) -> LowRankUpdate:
    rank = len(placed["lora_A.weight"])
    return LowRankUpdate(
        down=placed["lora_A.weight"],
        up=placed["lora_B.weight"],
        bias=placed.get("lora_B.bias"),
        alpha=training.alpha_of(name, rank),
        divisor=math.sqrt(rank) if training.use_rslora else rank,
    )
