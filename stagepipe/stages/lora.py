"""Per-request LoRA on any model's linear layers.

An adapter is hooked on for the length of one step and is never part of the model. So nothing that was loaded, failed
or was abandoned earlier can change a result. The arithmetic is PEFT's, in PEFT's order, and gives the same bits.
"""

import importlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import linear

from stagepipe.protocol.request import LoraFile
from stagepipe.stages.lora_files import (
    TRANSFORMER,
    Adapter,
    Factor,
    KeyConverter,
    LowRankUpdate,
    Tensors,
    read_adapter,
    refusal,
)

ScaledAdapter = tuple[Adapter, float]


class LoraCache:
    """The adapters used last, on the device. A running job keeps its own alive after they leave."""

    def __init__(
        self, capacity: int, convert_keys: KeyConverter, device: torch.device, part: str = TRANSFORMER
    ) -> None:
        """`part` is the component whose layers it takes from each file."""
        self._part = part
        self._capacity = capacity
        self._convert_keys = convert_keys
        self._device = device
        self._adapters: OrderedDict[object, Adapter] = OrderedDict()

    def select(self, files: Sequence[LoraFile], model: torch.nn.Module, warnings: list[str]) -> list[ScaledAdapter]:
        """Raises RequestError for an adapter that this model cannot use, even at scale 0."""
        selected = []
        for file in files:
            adapter = self._adapter(file, model)
            warning = f"lora: this model lacks {adapter.unmatched} of the layers of '{file.name}'; those were ignored"
            if adapter.unmatched and warning not in warnings:
                warnings.append(warning)
            if file.scale:
                selected.append((adapter, file.scale))
        return selected

    def _adapter(self, file: LoraFile, model: torch.nn.Module) -> Adapter:
        try:
            stat = Path(file.path).stat()
        except OSError as error:
            raise refusal(file, f"cannot be read ({error.strerror})") from None
        key = model, file.path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        if key not in self._adapters:
            self._adapters[key] = read_adapter(file, model, self._convert_keys, self._device, self._part)
        self._adapters.move_to_end(key)
        adapter = self._adapters[key]
        while len(self._adapters) > self._capacity:
            self._adapters.popitem(last=False)
        return adapter


def key_converter(loader: str) -> KeyConverter:
    """`loader` names a class in `diffusers.loaders`, which is slow to import, and most jobs have no adapter."""

    def convert(tensors: Tensors) -> Tensors:
        return dict(getattr(importlib.import_module("diffusers.loaders"), loader).lora_state_dict(tensors))

    return convert


@contextmanager
def applied(adapters: Sequence[ScaledAdapter]) -> Iterator[None]:
    by_layer: dict[torch.nn.Linear, list[tuple[LowRankUpdate, Factor]]] = {}
    for adapter, scale in adapters:
        for layer, update in adapter.updates.items():
            by_layer.setdefault(layer, []).append((update, scale * update.alpha / update.divisor))
    with ExitStack() as hooks:
        for layer, updates in by_layer.items():
            hooks.enter_context(layer.register_forward_hook(partial(_add_updates, updates)))
        yield


def _add_updates(
    updates: Sequence[tuple[LowRankUpdate, Factor]], layer: object, inputs: tuple[torch.Tensor], output: torch.Tensor
) -> torch.Tensor:
    for update, scale in updates:
        output = output + linear(linear(inputs[0], update.down), update.up, update.bias) * scale
    return output
