"""Lets several models take turns on a device that has room for only one."""

from itertools import chain

import torch


class ModelSwapper:
    """Copies a model to the device when it is called. The host keeps its own copy, so nothing is ever copied back."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_host: dict[torch.nn.Module, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        self._current: torch.nn.Module | None = None

    def add(self, model: torch.nn.Module) -> None:
        """The model must be on the host."""
        self._on_host[model] = [(tensor, tensor.data) for tensor in chain(model.parameters(), model.buffers())]
        model.register_forward_pre_hook(self._bring, prepend=True)

    def _bring(self, model: torch.nn.Module, inputs: object) -> None:
        if model is self._current:
            return
        self._current = None  # If the copy runs out of memory, the next call begins it again.
        with torch.inference_mode(False):  # The weights must stay usable outside the mode.
            for tensor, values in chain.from_iterable(self._on_host.values()):
                tensor.data = values
            for tensor, values in self._on_host[model]:
                tensor.data = values.to(self._device)
        self._current = model
