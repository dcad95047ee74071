"""Follows the bytes that torch code holds. On the `meta` device that takes neither weights nor a GPU."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten


class LiveBytes(TorchDispatchMode):
    """Counts each storage from the operation that makes it until nothing refers to it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = 0
        self.peak = 0

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is _aten._local_scalar_dense.default and args[0].is_meta:
            return 0  # There is no value to read, and no shape depends on one.
        result = func(*args, **(kwargs or {}))
        if func is _aten.convolution.default and result.is_meta and _has_channels_last(args[0]):
            result = result.movedim(1, -1).contiguous().movedim(-1, 1)  # A real device keeps that layout.
        known = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in known:
                known.add(id(storage))
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, count: int) -> None:
        self.live += count
        self.peak = max(self.peak, self.live)


class _FusedKernels(TorchFunctionMode):
    """Stands in for fused kernels while tracing.

    On `meta`, torch spells these out with large intermediates that a real device's kernel never holds.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
            query, width = given["query"].transpose(-2, -3), given["value"].shape[-1]
            return query.new_empty(*query.shape[:-1], width).transpose(-2, -3)
        if func in (functional.rms_norm, torch.rms_norm):
            return torch.empty_like(args[0])
        return func(*args, **kwargs)


@contextmanager
def tracing() -> Iterator[LiveBytes]:
    with torch.no_grad(), _FusedKernels(), LiveBytes() as live_bytes:
        yield live_bytes


def _has_channels_last(planes: torch.Tensor) -> bool:
    return planes.ndim > 3 and planes.movedim(1, -1).is_contiguous() and not planes.is_contiguous()


def _storages(values: object) -> list[torch.UntypedStorage]:
    return [value.untyped_storage() for value in tree_leaves(values) if torch.is_tensor(value) and value.is_meta]
