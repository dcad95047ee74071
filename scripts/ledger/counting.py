"""Counts the arithmetic and the memory traffic of torch code on the `meta` device, as CUDA's kernels would do them."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stagepipe.worker.memory_trace import tracing

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_addmm_activation"}
_MOVES_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "_local_scalar_dense"}
_ONLY_WRITES = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "zero_", "fill_"}
_LOOKS_UP = {"embedding", "index", "index_select"}


@dataclass
class Work:
    flops: Counter[str] = field(default_factory=Counter)
    """By kind: attention, matrix or convolution, with ` float32` after those that are not in 16 bits."""
    traffic: float = 0
    """The bytes that all other kernels read and write."""
    fused_traffic: float = 0
    """The same, if all the kernels between two matrix products were one, as a compiler makes them."""
    peak: int = 0
    """The most bytes that are held beside the weights."""

    def plus(self, other: "Work", times: float = 1) -> "Work":
        flops = Counter({kind: self.flops[kind] + times * other.flops[kind] for kind in self.flops | other.flops})
        traffic, fused = self.traffic + times * other.traffic, self.fused_traffic + times * other.fused_traffic
        return Work(flops, traffic, fused, max(self.peak, other.peak))


def count(action: Callable[[], object]) -> Work:
    tally = _Tally()
    with tracing() as live_bytes, _Kernels(tally), _WholeKernels(tally):
        action()
    tally.end_fusion()
    tally.work.peak = live_bytes.peak
    return tally.work


class _Tally:
    def __init__(self) -> None:
        self.work = Work()
        self._read: dict[object, int] = {}
        self._views_written: set[object] = set()
        self._written: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

    def arithmetic(self, kind: str, dtype: torch.dtype, multiplications: int) -> None:
        self.end_fusion()
        self.work.flops[kind if dtype.itemsize <= 2 else f"{kind} float32"] += 2 * multiplications

    def move(self, read: Iterable[torch.Tensor], written: Iterable[torch.Tensor]) -> None:
        for tensor in read:
            self.work.traffic += _bytes(tensor)
            storage = tensor.untyped_storage()
            if self._written.get(storage) != storage.nbytes() and _view(tensor) not in self._views_written:
                self._read[_view(tensor)] = _bytes(tensor)
        for tensor in written:
            self.work.traffic += _bytes(tensor)
            storage = tensor.untyped_storage()
            self._views_written.add(_view(tensor))
            self._written[storage] = min(self._written.get(storage, 0) + _bytes(tensor), storage.nbytes())

    def copy(self, tensor: torch.Tensor) -> None:
        """A pass that a kernel makes inside itself, which no compiler can save."""
        self.work.traffic += 2 * tensor.nbytes
        self.work.fused_traffic += 2 * tensor.nbytes

    def end_fusion(self) -> None:
        """A fused kernel reads each of its inputs once, and writes only what is still alive."""
        self.work.fused_traffic += sum(self._read.values()) + sum(self._written.values())
        self._read.clear()
        self._written.clear()
        self._views_written.clear()


class _WholeKernels(TorchFunctionMode):
    """Counts the functions that are one kernel on a GPU, and which `tracing` keeps from being spelt out."""

    def __init__(self, tally: _Tally) -> None:
        super().__init__()
        self._tally = tally

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is functional.scaled_dot_product_attention and result.is_meta:
            given = dict(zip(("query", "key"), args, strict=False)) | (kwargs or {})
            pairs = (given["query"].numel() + result.numel()) * given["key"].shape[-2]
            self._tally.arithmetic("attention", result.dtype, pairs)
        elif func in (functional.rms_norm, torch.rms_norm) and result.is_meta:
            self._tally.move([args[0]], [result])
            if not args[0].is_contiguous():
                self._tally.copy(args[0])
        return result


class _Kernels(TorchDispatchMode):
    def __init__(self, tally: _Tally) -> None:
        super().__init__()
        self._tally = tally

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.__name__.partition(".")[0]
        made = _on_meta(result)
        if not made or func.is_view or name in _MOVES_NOTHING:
            return result
        given = _on_meta((args, {key: value for key, value in (kwargs or {}).items() if key != "out"}))
        if name in _PRODUCTS:
            self._tally.arithmetic("matrix", result.dtype, result.numel() * given[-1].shape[-2])
        elif name == "convolution":
            self._convolution(result, *args[:3], is_transposed=args[6])
        else:
            read = [] if name in _ONLY_WRITES else made if name in _LOOKS_UP else given[name == "copy_" :]
            self._tally.move(read, made)
        return result

    def _convolution(self, result, planes, kernel, bias, is_transposed) -> None:
        """Torch adds the bias in a pass of its own, and cuDNN transposes whatever does not have its channels last."""
        self._tally.arithmetic(
            "convolution", result.dtype, (planes if is_transposed else result).numel() * kernel[0].numel()
        )
        for tensor in (planes, kernel, result):
            if not tensor.movedim(1, -1).is_contiguous():
                self._tally.copy(tensor)
        if bias is not None:
            self._tally.move([result], [result])


def _on_meta(values: object) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if torch.is_tensor(value) and value.is_meta]


def _view(tensor: torch.Tensor) -> object:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), _bytes(tensor)


def _bytes(tensor: torch.Tensor) -> int:
    """A dimension that is only broadcast is read once."""
    return tensor.itemsize * math.prod(
        size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride
    )
