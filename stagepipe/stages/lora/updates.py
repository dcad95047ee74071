"""Defines what an adapter does to a model: for the length of one pass, or once and for good.

A job's adapter is hooked on and is never part of the model. So nothing that was loaded, failed or was abandoned earlier
can change a result. The arithmetic is PEFT's, in PEFT's order, and gives the same bits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from stagepipe.payload.flat import Flat
from stagepipe.stages.lora.files import UnusableAdapterError


@dataclass(frozen=True)
class LowRank:
    """Applies LoRA, which adds `(up @ down @ x + bias) * alpha / divisor`.

    With a `magnitude` for each row it is DoRA.
    """

    down: Tensor
    up: Tensor
    bias: Tensor | None
    alpha: float | Tensor
    """One that came as a tensor stays one, because PEFT then works out the scale in its dtype."""
    divisor: float
    magnitude: Tensor | None
    _last_ratio: dict[float, Tensor] = field(default_factory=dict, init=False)

    def added(self, layer: torch.nn.Linear, x: Tensor, output: Tensor, scale: float) -> Tensor:
        factor = scale * self.alpha / self.divisor
        change = linear(linear(x.to(self.down.dtype), self.down), self.up, self.bias)
        if self.magnitude is None:
            return change * factor
        if scale not in self._last_ratio:
            weight = _weight_of(layer, x).to(self.down.dtype) + factor * (self.up @ self.down)
            self._last_ratio.clear()
            self._last_ratio[scale] = self.magnitude / torch.linalg.norm(weight, dim=1)
        ratio = self._last_ratio[scale]
        unbiased = output if layer.bias is None else output - layer.bias.to(output.dtype)
        return (ratio - 1) * unbiased + ratio * change * factor

    def merged(self, weight: Tensor, scale: float) -> tuple[Tensor, Tensor | None]:
        factor = scale * float(self.alpha) / self.divisor
        weight = torch.addmm(weight, self.up.float(), self.down.float(), alpha=factor)
        ratio = weight.new_ones(len(weight)) if self.magnitude is None else self.magnitude / weight.norm(dim=1)
        return weight * ratio[:, None], None if self.bias is None else self.bias * ratio * factor


@dataclass(frozen=True)
class Kronecker:
    """Applies LoKr, which adds these `rows` of the Kronecker product of two small matrices."""

    left: Tensor
    right: Tensor
    rows: Tensor
    strength: float

    def added(self, layer: torch.nn.Linear, x: Tensor, output: Tensor, scale: float) -> Tensor:
        return linear(x.to(self.left.dtype), torch.kron(self.left, self.right)[self.rows] * (scale * self.strength))

    def merged(self, weight: Tensor, scale: float) -> tuple[Tensor, Tensor | None]:
        return weight + torch.kron(self.left.float(), self.right.float())[self.rows] * (scale * self.strength), None


@dataclass(frozen=True)
class Difference:
    """Applies a whole difference for a linear layer's weight, for its bias, or for both."""

    weight: Tensor | None
    bias: Tensor | None

    def added(self, layer: torch.nn.Linear, x: Tensor, output: Tensor, scale: float) -> Tensor:
        change = output.new_zeros(()) if self.weight is None else linear(x.to(self.weight.dtype), self.weight)
        return (change if self.bias is None else change + self.bias) * scale

    def merged(self, weight: Tensor, scale: float) -> tuple[Tensor, Tensor | None]:
        weight = weight if self.weight is None else weight + self.weight.float() * scale
        return weight, None if self.bias is None else self.bias.float() * scale


@dataclass(frozen=True)
class Offset:
    """Applies a difference for any other parameter, such as a norm's. These are small, so a pass is given the sum.

    `base` is a copy of the parameter on the device, where an offloaded model does not keep it between passes.
    """

    base: Tensor
    difference: Tensor


LinearUpdate = LowRank | Kronecker | Difference
Update = LinearUpdate | Offset
_KINDS = {kind.__name__: kind for kind in (LowRank, Kronecker, Difference, Offset)}


@dataclass(frozen=True, eq=False)
class Adapter:
    """Holds all the updates of one file."""

    updates: list[tuple[str, Update]]
    """Each with the name of its linear layer or, for an Offset, of its parameter."""
    ignored: tuple[str, ...] = ()
    """Sentences about the tensors that were not used, with `{name}` for the adapter's name."""

    def to_flat(self) -> Flat:
        return {
            str(index): (name, type(update).__name__, *(getattr(update, f.name) for f in fields(update) if f.init))
            for index, (name, update) in enumerate(self.updates)
        }

    @staticmethod
    def from_flat(values: Flat) -> "Adapter":
        in_order = (values[str(index)] for index in range(len(values)))
        return Adapter([(name, _KINDS[kind](*arguments)) for name, kind, *arguments in in_order])


ScaledAdapter = tuple[Adapter, float]


@contextmanager
def applied(model: torch.nn.Module, adapters: Sequence[ScaledAdapter]) -> Iterator[None]:
    by_layer: dict[str, list[tuple[LinearUpdate, float]]] = {}
    sums: dict[str, Tensor] = {}
    for adapter, scale in adapters:
        for name, update in adapter.updates:
            if isinstance(update, Offset):
                sums[name] = torch.add(sums.get(name, update.base), update.difference, alpha=scale)
            else:
                by_layer.setdefault(name, []).append((update, scale))
    with ExitStack() as undo:
        for name, updates in by_layer.items():
            # It goes first, since another hook may gather the output from several ranks.
            hook = model.get_submodule(name).register_forward_hook(partial(_add_updates, updates), prepend=True)
            undo.enter_context(hook)
        for name, value in sums.items():
            # A plain attribute hides the parameter from the module's arithmetic, but not from offloading.
            owner, _, attribute = name.rpartition(".")
            attributes = vars(model.get_submodule(owner))
            attributes[attribute] = value
            undo.callback(attributes.pop, attribute)
        yield


def merge(model: torch.nn.Module, adapter: Adapter, scale: float, device: torch.device) -> None:
    """The model may be on the host. Each sum is taken on `device`, in float32, and rounded once."""
    for name, update in adapter.updates:
        if isinstance(update, Offset):
            _store(model.get_parameter(name), torch.add(update.base, update.difference, alpha=scale))
            continue
        layer: Any = model.get_submodule(name)
        if is_quantised(layer):
            if isinstance(update, LowRank) and update.magnitude is not None:
                raise UnusableAdapterError("is a DoRA, which cannot be merged into quantised weights; leave out merge")
            # A hook would not do: a block that was compiled without one is reused for blocks that have one.
            layer.forward = partial(_forward_with, update, scale, layer, layer.forward)
            continue
        weight, bias = update.merged(layer.weight.to(device, torch.float32), scale)
        _store(layer.weight, weight)
        if bias is not None:
            if layer.bias is None:
                layer.bias = torch.nn.Parameter(layer.weight.new_zeros(len(bias)), requires_grad=False)
            _store(layer.bias, layer.bias.to(device, torch.float32) + bias)


def is_plain(parameter: Tensor) -> bool:
    """Whether it holds its values as they are used, and not in eight bits or packed."""
    is_wrapped = type(parameter) not in (Tensor, torch.nn.Parameter)  # torchao's claim the dtype that they stand for.
    return parameter.is_floating_point() and parameter.itemsize > 1 and not is_wrapped


def is_quantised(layer: torch.nn.Linear) -> bool:
    return not (is_plain(layer.weight) and layer.weight.shape == (layer.out_features, layer.in_features))


def _add_updates(
    updates: Sequence[tuple[LinearUpdate, float]], layer: torch.nn.Linear, inputs: tuple[Tensor], output: Tensor
) -> Tensor:
    for update, scale in updates:
        output = (output + update.added(layer, inputs[0], output, scale)).to(output.dtype)
    return output


def _forward_with(
    update: LinearUpdate, scale: float, layer: torch.nn.Linear, forward: Callable[[Tensor], Tensor], x: Tensor
) -> Tensor:
    return _add_updates([(update, scale)], layer, (x,), forward(x))


def _weight_of(layer: torch.nn.Linear, x: Tensor) -> Tensor:
    """Only a quantised layer knows how to unpack its weight, so it is given the identity."""
    if not is_quantised(layer):
        return layer.weight
    rows = layer.forward(torch.eye(layer.in_features + 1, layer.in_features, dtype=x.dtype, device=x.device))
    return (rows[:-1] - rows[-1]).T


def _store(parameter: Tensor, value: Tensor) -> None:
    parameter.data = value.to(parameter.device, parameter.dtype)
