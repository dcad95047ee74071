"""Turns an adapter's file into updates for one model, and accounts for the tensors that it cannot use."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stagepipe import schema
from stagepipe.stages.lora import files
from stagepipe.stages.lora.files import Tensors, Training, UnusableAdapterError
from stagepipe.stages.lora.keys import LayerTensors, Layout, resolve
from stagepipe.stages.lora.updates import (
    Adapter,
    Difference,
    Kronecker,
    LinearUpdate,
    LowRank,
    Offset,
    Update,
    is_plain,
    is_quantised,
)

_LOW_RANK = {"down", "up", "up_bias", "magnitude"}
_KRONECKER = {f"lokr_w{side}{factor}" for side in "12" for factor in ("", "_a", "_b")}
_KNOWN = _LOW_RANK | _KRONECKER | {"alpha", "diff", "diff_b"}
_NAMES_IN_A_WARNING = 5

_log = logging.getLogger(__name__)


class _WrongShapeError(Exception):
    """A tensor does not fit its layer."""


def read_adapter(path: Path, model: Any, layout: Layout, device: torch.device, dtype: torch.dtype) -> Adapter:
    """`device` and `dtype` are those that the model computes with, however it stores its weights."""
    tensors, training = files.read(path, layout.part)
    resolved = resolve(tensors, model, layout)
    # Diffusers reads every alpha of such a file as it reads those of Kohya's fused layers.
    rounds_scales = any(key.startswith("lora_transformer_") for key in tensors)
    reader = _Reader(model, layout, training, device, dtype, rounds_scales)
    updates: list[tuple[str, Update]] = []
    misshapen: list[LayerTensors] = []
    for entry in resolved.matched:
        try:
            updates += reader.updates_of(entry)
        except _WrongShapeError:
            # A text-to-video adapter suits an image-to-video model in all but its patch embedding.
            if reader.is_linear(entry) or len(misshapen) + 1 == len(resolved.matched):
                layer = entry.weights[0].removesuffix(".weight")
                raise UnusableAdapterError(f"does not fit the layer {layer}; it was made for another model") from None
            misshapen.append(entry)
    unused = {
        "this model lacks {count} of the layers of '{name}'": resolved.unmatched,
        "{count} of the layers of '{name}' have another shape in this model": misshapen,
        "{count} of the layers of '{name}' are in its file under another name too": resolved.repeated,
        "{count} of the layers of '{name}' are for a text encoder that takes no adapter": resolved.for_text_encoders,
    }
    return Adapter(updates, tuple(_report(path, reason, entries) for reason, entries in unused.items() if entries))


def _report(path: Path, reason: str, entries: Sequence[LayerTensors]) -> str:
    reason, names = reason.replace("{count}", str(len(entries))), [str(entry) for entry in entries]
    _log.warning("%s: %s", reason.replace("{name}", str(path)), ", ".join(names))
    shown = ", ".join(name[:200] for name in names[:_NAMES_IN_A_WARNING])
    more = f" and {len(names) - _NAMES_IN_A_WARNING} more" if len(names) > _NAMES_IN_A_WARNING else ""
    return f"lora: {reason}; those were ignored: {shown}{more}"


@dataclass(frozen=True)
class _Reader:
    """Reads one file's tensors for one model."""

    model: Any
    layout: Layout
    training: Training
    device: torch.device
    dtype: torch.dtype
    rounds_scales: bool

    def is_linear(self, entry: LayerTensors) -> bool:
        return isinstance(self._owner(entry.weights[0]), torch.nn.Linear)

    def updates_of(self, entry: LayerTensors) -> list[tuple[str, Update]]:
        _check_tensors(entry, self.is_linear(entry))
        if not self.is_linear(entry):
            return self._offsets(entry)
        layers = [self._owner(weight) for weight in entry.weights]
        dtype = self.dtype if is_quantised(layers[0]) else layers[0].weight.dtype
        by_layer = self._linear(entry, layers[0].in_features, [layer.out_features for layer in layers], dtype)
        names = [weight.removesuffix(".weight") for weight in entry.weights]
        return [(name, update) for name, updates in zip(names, by_layer, strict=True) for update in updates]

    def _offsets(self, entry: LayerTensors) -> list[tuple[str, Update]]:
        """A parameter outside a linear layer is taken as a matrix, and the file's update to it is worked out now."""
        (name,) = entry.weights
        owner, weight = self._owner(name), self.model.get_parameter(name)
        if not is_plain(weight):
            raise UnusableAdapterError(f"changes {name}, which this model keeps quantised")
        if "magnitude" in entry.tensors:
            raise UnusableAdapterError(f"has DoRA magnitudes for {name}; only linear layers take them")
        base = weight.detach().to(self.device, copy=True)
        if (value := entry.tensors.pop("value", None)) is not None:
            _require(value.shape == base.shape)
            entry.tensors["diff"] = value.to(self.device, torch.float32) - base
        if (whole := entry.tensors.get("diff")) is not None:
            _require(whole.squeeze().shape == base.squeeze().shape)
            entry.tensors["diff"] = whole.reshape(len(base), -1)
        change, offsets = base.new_zeros(len(base), base[0].numel(), dtype=torch.float32), list[tuple[str, Update]]()
        for update in self._linear(entry, change.shape[1], [len(base)], torch.float32)[0]:
            change, of_bias = update.merged(change, 1.0)
            if of_bias is not None:
                _require(name.endswith(".weight") and getattr(owner, "bias", None) is not None)
                bias = owner.bias.detach().to(self.device, copy=True)
                offsets.append((name.removesuffix("weight") + "bias", Offset(bias, of_bias.to(bias.dtype))))
        return [(name, Offset(base, change.view_as(base).to(base.dtype))), *offsets]

    def _linear(
        self, entry: LayerTensors, inputs: int, widths: list[int], dtype: torch.dtype
    ) -> list[list[LinearUpdate]]:
        """The updates of each layer that the entry covers. `widths` are their numbers of rows."""
        tensors, outputs = dict(entry.tensors), sum(widths)
        _require("alpha" not in tensors or tensors["alpha"].numel() == 1)
        order = torch.arange(outputs).roll(outputs // 2 if entry.is_swapped else 0)
        parts = _Parts(order.split(widths), inputs, self.device, dtype)
        found: list[Sequence[LinearUpdate]] = []
        if tensors.keys() & _LOW_RANK:
            found.append(self._low_rank(entry, tensors, parts))
        if tensors.keys() & _KRONECKER:
            found.append(self._kronecker(entry, tensors, parts))
        if tensors.keys() & {"diff", "diff_b"}:
            weights, biases = parts.split(tensors.get("diff"), inputs), parts.split(tensors.get("diff_b"))
            found.append(list(map(Difference, weights, biases)))
        return [list(updates) for updates in zip(*found, strict=True)]

    def _low_rank(self, entry: LayerTensors, tensors: Tensors, parts: "_Parts") -> list[LowRank]:
        _require(all(kind in tensors and tensors[kind].ndim >= 2 and tensors[kind].numel() for kind in ("down", "up")))
        down, up, is_fused = tensors["down"].flatten(1), tensors["up"].flatten(1), len(parts.rows) > 1
        _require(down.shape[1] == parts.inputs)
        rank, is_kohya_fused = len(down), is_fused and self.layout.kohya_fusion
        alpha: float | Tensor | None = self.training.alpha_of(*_names_of(entry))
        divisor = math.sqrt(rank) if self.training.use_rslora else rank
        if "alpha" in tensors and entry.prefix == f"{self.layout.part}.":
            alpha = tensors["alpha"].reshape(())
        elif "alpha" in tensors:
            given = tensors["alpha"].reshape(())
            down, up = _scaled(down, up, (given if is_kohya_fused or self.rounds_scales else given.item()) / divisor)
            alpha = divisor
        alpha = rank if alpha is None else alpha
        magnitude, bias = tensors.get("magnitude"), tensors.get("up_bias")
        if magnitude is not None and magnitude.ndim > 1 and len(magnitude) == 1:
            raise UnusableAdapterError(
                f"is a DoRA with a magnitude for each input ({schema.show(entry.keys['magnitude'])}); "
                "only those with one for each output are applied"
            )
        if bias is None and magnitude is None and alpha == divisor:
            bias = tensors.pop("diff_b", None)  # Diffusers adds it within the second product.
        downs, ups = [parts.place(down)] * len(parts.rows), parts.split(up, rank)
        if is_kohya_fused:
            downs, ups = _without_zero_blocks(downs, ups)
        rest = zip(parts.split(bias), parts.split(magnitude), strict=True)
        return [
            LowRank(own_down, own_up, own_bias, alpha, divisor, own_magnitude)
            for own_down, own_up, (own_bias, own_magnitude) in zip(downs, ups, rest, strict=True)
        ]

    def _kronecker(self, entry: LayerTensors, tensors: Tensors, parts: "_Parts") -> list[Kronecker]:
        """Each of the two matrices is whole, or a product of two. LyCORIS uses its alpha only with a product."""
        _require(all(tensors[kind].ndim == 2 and tensors[kind].numel() for kind in tensors.keys() & _KRONECKER))
        names = _names_of(entry)
        alpha, rank = self.training.alpha_of(*names), self.training.rank_of(*names)
        strength = alpha / rank if alpha is not None and rank else 1.0
        if "alpha" in tensors:
            ranks = [len(tensors[kind]) for kind in ("lokr_w2_b", "lokr_w1_b") if kind in tensors]
            scaled, strength = "lokr_w1" if "lokr_w1" in tensors else "lokr_w1_a", 1.0
            tensors[scaled] = tensors[scaled] * (tensors["alpha"].item() / ranks[0] if ranks else 1.0)
        matrices = []
        for side in ("lokr_w1", "lokr_w2"):
            first, *second = (parts.place(tensors[kind]) for kind in sorted(tensors) if kind.startswith(side))
            _require(all(first.shape[1] == len(factor) for factor in second))
            matrices.append(first @ second[0] if second else first)
        left, right = matrices
        _require((len(left) * len(right), left.shape[1] * right.shape[1]) == (parts.outputs, parts.inputs))
        return [Kronecker(left, right, rows.to(self.device), strength) for rows in parts.rows]

    def _owner(self, parameter: str) -> Any:
        return self.model.get_submodule(parameter.rpartition(".")[0])


@dataclass(frozen=True)
class _Parts:
    """Deals out an entry's rows to the layers that it covers, and puts them where those compute."""

    rows: Sequence[Tensor]
    inputs: int
    device: torch.device
    dtype: torch.dtype

    @property
    def outputs(self) -> int:
        return sum(map(len, self.rows))

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype).contiguous()

    def split(self, tensor: Tensor | None, columns: int | None = None) -> list[Any]:
        """With no `columns` it has one value for each row."""
        if tensor is None:
            return [None] * len(self.rows)
        _require(tensor.shape[:1] == (self.outputs,) and tensor.numel() == self.outputs * (columns or 1))
        tensor = tensor.reshape(self.outputs, columns) if columns else tensor.flatten()
        return [self.place(tensor[rows]) for rows in self.rows]


def _check_tensors(entry: LayerTensors, is_linear: bool) -> None:
    """Tensors of eight bits are widened here, since torch has no arithmetic for them."""
    kinds = entry.tensors.keys()
    strange = kinds - _KNOWN - (set() if is_linear or "diff" in kinds else {"value"})
    for side in ("lokr_w1", "lokr_w2") if kinds & _KRONECKER else ():
        if {kind for kind in kinds if kind.startswith(side)} not in ({side}, {f"{side}_a", f"{side}_b"}):
            strange |= kinds & _KRONECKER
    if strange:
        raise UnusableAdapterError(f"is not a plain LoRA, DoRA or LoKr: it holds '{entry.keys[min(strange)]}'")
    if kinds & _KRONECKER and "magnitude" in kinds:
        raise UnusableAdapterError("is a LoKr with DoRA's magnitudes, which is not supported")
    for kind, tensor in entry.tensors.items():
        if kind == "alpha" and {"lokr_w1", "lokr_w2"} <= kinds:
            continue  # It has no effect on whole matrices, and trainers save one so large that float16 overflows.
        if tensor.is_floating_point() and not is_plain(tensor):
            tensor = entry.tensors[kind] = tensor.float()
        if not ((tensor.is_floating_point() or kind == "alpha") and tensor.isfinite().all()):
            raise UnusableAdapterError(f"is damaged: '{entry.keys[kind]}' must hold finite floating-point numbers")


def _names_of(entry: LayerTensors) -> list[str]:
    return [entry.name, *(weight.removesuffix(".weight") for weight in entry.weights)]


def _scaled(down: Tensor, up: Tensor, scale: float | Tensor) -> tuple[Tensor, Tensor]:
    """Diffusers puts a trainer's alpha into the two matrices, in their own dtype and shared so that none underflows."""
    of_up = 1.0
    while 0 < scale * 2 < of_up:
        scale, of_up = scale * 2, of_up / 2
    return down * scale, up * of_up


def _without_zero_blocks(downs: list[Tensor], ups: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Kohya can train the parts of a fused layer apart. Each then uses only its own share of the rank."""
    count = len(ups)
    if len(downs[0]) % count:
        return downs, ups
    blocks = [up.chunk(count, dim=1) for up in ups]
    if any(blocks[row][column].any() for row in range(count) for column in range(count) if row != column):
        return downs, ups
    return list(downs[0].chunk(count)), [blocks[row][row].contiguous() for row in range(count)]


def _require(fits: object) -> None:
    if not fits:
        raise _WrongShapeError
