"""Keeps library code from making the host wait for the device. No result changes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def no_waiting(device: torch.device) -> AbstractContextManager[object]:
    return nullcontext() if device.type == "cpu" else _NoWaiting()


class _NoWaiting(TorchFunctionMode):
    """Keeps a scheduler's small calls off the GPU's queue.

    Diffusers' schedulers upload a few scalars and solve a tiny system at every step. Each drains the GPU's queue.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.linalg.solve:
            return torch.linalg.solve_ex(*args, **kwargs).result  # The same, less the check for a singular matrix.
        if func is torch.Tensor.to and args[0].is_cpu:
            target = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.device)), None)
            if target is not None and target.type == "cuda":
                args, kwargs = (args[0].pin_memory(), *args[1:]), kwargs | {"non_blocking": True}
        return func(*args, **kwargs)
