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

Factor = float | torch.Tensor
"""An alpha that came as a tensor stays one, because PEFT then works out the scale in its dtype."""

TRANSFORMER = "transformer"
_KEY = re.compile(r"(?P<layer>.+)\.(?P<kind>lora_A\.weight|lora_B\.weight|lora_B\.bias|lora_alpha)")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LowRankUpdate:
    """At scale 1 it adds `(up @ down @ x + bias) * alpha / divisor`."""

    down: torch.Tensor
    up: torch.Tensor
    bias: torch.Tensor | None
    alpha: Factor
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


def read_adapter(file: LoraFile, model: Any, convert_keys: KeyConverter, device: torch.device, part: str) -> Adapter:
    """`device` is where the model computes, which is not where an offloaded one keeps its weights."""
    tensors, training = _read(file, part)
    try:
        tensors = convert_keys(tensors)
    except (LookupError, ValueError, ArithmeticError, AssertionError, NotImplementedError) as error:
        _log.warning("cannot convert the keys of %s: %.300r", file.path, error)
        raise refusal(file, "has keys in no format that this model knows, or some are missing") from None
    by_layer: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        if not key.startswith(f"{part}."):
            continue
        if not (found := _KEY.fullmatch(key.removeprefix(f"{part}."))):
            raise refusal(file, f"is not a plain LoRA: it holds '{key}'")
        by_layer.setdefault(found["layer"], {})[found["kind"]] = tensor
    layers = dict(model.named_modules())
    updates = {}
    for name, parts in by_layer.items():
        if (layer := layers.get(name)) is None:
            continue
        if not (isinstance(layer, torch.nn.Linear) and _fits(parts, layer)):
            raise refusal(file, f"does not fit the layer {name}; it was made for another model")
        dtype = model.dtype if layer.weight.itemsize == 1 else layer.weight.dtype  # fp8 is only for storage.
        alpha = parts.pop("lora_alpha", None)
        placed = {kind: tensor.to(device, dtype).contiguous() for kind, tensor in parts.items()}
        updates[layer] = _update(name, placed, training, alpha)
    if not updates and part == TRANSFORMER:
        raise refusal(file, "matches no layer of this model")
    return Adapter(updates, len(by_layer) - len(updates))


def _read(file: LoraFile, part: str) -> tuple[Tensors, _Training]:
    try:
        with safetensors.safe_open(file.path, "pt") as opened:
            # Copies, since the file is mapped and may be overwritten while they are in use.
            tensors = {key: opened.get_tensor(key).clone() for key in opened.keys()}  # noqa: SIM118
            saved = dict(json.loads((opened.metadata() or {}).get("lora_adapter_metadata", "{}")))
        settings = {key.removeprefix(f"{part}."): value for key, value in saved.items()}
        return tensors, msgspec.convert(settings, _Training)
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        _log.warning("cannot read %s: %s", file.path, error)
        raise refusal(file, "cannot be read as a safetensors file") from None


def _fits(parts: Tensors, layer: torch.nn.Linear) -> bool:
    down, up, bias = parts.get("lora_A.weight"), parts.get("lora_B.weight"), parts.get("lora_B.bias")
    if down is None or up is None or down.ndim != 2 or not down.numel():
        return False
    is_pair = down.shape[1] == layer.in_features and up.shape == (layer.out_features, len(down))
    has_one_alpha = "lora_alpha" not in parts or parts["lora_alpha"].numel() == 1
    return is_pair and has_one_alpha and (bias is None or bias.shape == (layer.out_features,))


def _update(name: str, placed: Tensors, training: _Training, alpha: torch.Tensor | None) -> LowRankUpdate:
    rank = len(placed["lora_A.weight"])
    return LowRankUpdate(
        down=placed["lora_A.weight"],
        up=placed["lora_B.weight"],
        bias=placed.get("lora_B.bias"),
        alpha=training.alpha_of(name, rank) if alpha is None else alpha.reshape(()),
        divisor=math.sqrt(rank) if training.use_rslora else rank,
    )
