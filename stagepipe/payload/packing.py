"""Lays flat payload values out in one buffer, and reads them back as views of it."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from stagepipe.errors import PayloadError
from stagepipe.payload.flat import Flat
from stagepipe.protocol.manifest import Entry, Manifest, SequenceEntry, TensorEntry

# Kernels choose their code by alignment, so a view must be as aligned as a fresh tensor to round the same way.
ALIGNMENT = 512
_TWO_THREADS_BYTES = 32 * 2**20
_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for name, dtype in vars(torch).items()
    if isinstance(dtype, torch.dtype) and not name.startswith("q")  # Using a view of a quantised kind crashes torch.
}

Pieces = list[tuple[int, torch.Tensor]]
"""Offsets, each with the bytes that belong there."""


def lay_out(flat: Mapping[str, Any]) -> tuple[Manifest, Pieces]:
    pieces: Pieces = []
    entries = {key: _place(value, pieces) for key, value in flat.items()}
    return Manifest(entries, _end_of(pieces)), pieces


def copy_pieces(pieces: Pieces, buffer: torch.Tensor) -> None:
    """Copy into a host buffer."""
    host = buffer.numpy()
    for offset, piece in pieces:
        if piece.is_cpu:
            _memcpy(host[offset : offset + piece.numel()], piece.numpy())
        else:
            buffer[offset : offset + piece.numel()].copy_(piece)


def _memcpy(target: np.ndarray, source: np.ndarray) -> None:
    """NumPy's copy is a plain memcpy, which torch's is not. One core cannot use all of the memory's bandwidth."""
    if source.size < _TWO_THREADS_BYTES:
        np.copyto(target, source)
        return
    half = source.size // 2
    with ThreadPoolExecutor(1) as helper:
        other_half = helper.submit(np.copyto, target[half:], source[half:])
        np.copyto(target[:half], source[:half])
        other_half.result()


def views(manifest: Manifest, buffer: torch.Tensor) -> Flat:
    return {key: _view(key, entry, buffer) for key, entry in manifest.entries.items()}


# These two are not closures, because a closure that calls itself would keep its tensors alive until a collection.
def _place(value: Any, pieces: Pieces) -> Entry:
    if isinstance(value, list | tuple):
        return SequenceEntry(tuple(_place(item, pieces) for item in value), isinstance(value, tuple))
    if not isinstance(value, torch.Tensor):
        scalar: Entry = value
        return scalar
    offset = 0
    if value.numel():
        offset = -(-_end_of(pieces) // ALIGNMENT) * ALIGNMENT
        pieces.append((offset, _bytes_of(value)))
    return TensorEntry(str(value.dtype).removeprefix("torch."), tuple(value.shape), offset, value.nbytes)


def _view(key: str, entry: Entry, buffer: torch.Tensor) -> Any:
    if isinstance(entry, SequenceEntry):
        items = [_view(key, item, buffer) for item in entry.items]
        return tuple(items) if entry.is_tuple else items
    if not isinstance(entry, TensorEntry):
        return entry
    dtype = _DTYPES.get(entry.dtype)
    if dtype is None or math.prod(entry.shape) * dtype.itemsize != entry.nbytes:
        raise PayloadError(f"{key}: {entry.nbytes} bytes are no {entry.dtype} tensor of shape {entry.shape}")
    if entry.offset % ALIGNMENT or entry.offset + entry.nbytes > buffer.numel():
        raise PayloadError(f"{key}: does not lie within the payload's {buffer.numel()} bytes")
    try:
        if not entry.nbytes:
            return torch.empty(entry.shape, dtype=dtype, device=buffer.device)
        return buffer[entry.offset : entry.offset + entry.nbytes].view(dtype).view(entry.shape)
    except (RuntimeError, TypeError):
        raise PayloadError(f"{key}: there is no {entry.dtype} tensor of shape {entry.shape}") from None


def _end_of(pieces: Pieces) -> int:
    return pieces[-1][0] + pieces[-1][1].numel() if pieces else 0


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    dense = tensor.contiguous()
    # A dimension of size 1 counts as contiguous with any stride, which view(dtype) refuses.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
