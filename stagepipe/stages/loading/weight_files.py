"""Lists the tensors in safetensors and GGUF files. Only headers are read until a tensor is asked for."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import torch

from stagepipe.errors import StartupError

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_USUAL_NAMES = ("diffusion_pytorch_model.safetensors", "model.safetensors")
_GIT_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class StoredTensor:
    """Describes a tensor as its file holds it. GGUF's quantised types are bytes, a whole number of blocks to a row."""

    shape: tuple[int, ...]
    """Of its values."""
    stored_shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]
    gguf_type: int | None = None


def tensors_in(*paths: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        try:
            with path.open("rb") as file:
                start = file.read(len(_GIT_LFS_POINTER))
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
        if start == _GIT_LFS_POINTER:
            raise StartupError(f"{path} is only a Git LFS pointer; run `git lfs pull` in its repository")
        try:
            is_gguf = start.startswith(b"GGUF")
            tensors |= _gguf_tensors(path, path.stat().st_mtime_ns) if is_gguf else _safetensors_tensors(path)
        except (OSError, ValueError, IndexError, safetensors.SafetensorError) as error:
            raise StartupError(f"{path} is truncated or corrupt ({error}); delete it and download it again") from None
    return tensors


def files_in(folder: Path) -> list[Path]:
    """The files that hold a component's weights: those that the libraries would pick, or the only one there is."""
    for name in _USUAL_NAMES:
        if (index := folder / f"{name}.index.json").is_file():
            try:
                shards = {folder / shard for shard in json.loads(index.read_bytes())["weight_map"].values()}
            except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                raise StartupError(f"cannot read {index}: {error!r}") from None
            if all(shard.is_file() for shard in shards) or not (folder / name).is_file():
                return sorted(shards)
        if (folder / name).is_file():
            return [folder / name]
    # macOS leaves a "._NAME" beside each file that it copies to another kind of disk.
    found = sorted(path for kind in ("safetensors", "gguf") for path in folder.glob(f"[!.]*.{kind}"))
    if not found:
        raise StartupError(f"the weights are missing: {folder} holds no .safetensors file (pickles are not loaded)")
    if len(found) > 1:
        names = ", ".join(path.name for path in found[:3])
        raise StartupError(f"{folder} holds several files ({names}) and no index; name one as weights.{folder.name}")
    return found


def has_usual_names(files: list[Path]) -> bool:
    """Whether `from_pretrained` would find these files of `files_in`."""
    return files[0].name in _USUAL_NAMES or any(files[0].with_name(f"{n}.index.json").is_file() for n in _USUAL_NAMES)


def _safetensors_tensors(path: Path) -> dict[str, StoredTensor]:
    file, tensors = safetensors.safe_open(path, "pt"), {}
    for name in file.keys():  # noqa: SIM118 - it is no mapping
        view = file.get_slice(name)
        if view.get_dtype() not in _DTYPES:
            raise StartupError(f"{path}: {name} is stored as {view.get_dtype()}, which is not supported")
        shape = tuple(view.get_shape())
        tensors[name] = StoredTensor(shape, shape, _DTYPES[view.get_dtype()], functools.partial(file.get_tensor, name))
    return tensors


@functools.lru_cache(maxsize=8)  # A text encoder's header holds its vocabulary, which is slow to parse.
def _gguf_tensors(path: Path, modified: int) -> dict[str, StoredTensor]:
    try:
        import gguf
    except ImportError:
        raise StartupError(f"{path} is a GGUF file, which needs the `gguf` extra: pip install gguf") from None
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES

    reader, tensors = gguf.GGUFReader(path), {}
    for tensor in reader.tensors:
        kind, shape = tensor.tensor_type, tuple(map(int, reversed(tensor.shape)))
        if kind.name in _DTYPES:
            dtype, stored_shape, gguf_type = _DTYPES[kind.name], shape, None
        elif kind in SUPPORTED_GGUF_QUANT_TYPES:
            dtype, stored_shape, gguf_type = torch.int8, tuple(tensor.data.shape), int(kind)
        else:
            supported = ", ".join(known.name for known in SUPPORTED_GGUF_QUANT_TYPES)
            raise StartupError(f"{path}: {tensor.name} is stored as {kind.name}; these are supported: {supported}")
        # ComfyUI-GGUF reshapes a tensor whose rows are not whole blocks, and records its true shape.
        if original := reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}"):
            shape = tuple(original.contents())
        read = functools.partial(_read_range, path, int(tensor.data_offset), int(tensor.n_bytes), dtype, stored_shape)
        tensors[tensor.name] = StoredTensor(shape, stored_shape, dtype, read, gguf_type)
    return tensors


def _read_range(path: Path, offset: int, size: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.fromfile(path, np.uint8, size, offset=offset)).view(dtype).reshape(shape)
