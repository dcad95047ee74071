"""Sorts a stage's exception by what should be done about it."""

import gc

import torch

from stagepipe.errors import RequestError, StagepipeError, StorageError
from stagepipe.protocol.from_worker import FailureKind

_NO_WORKSPACE = "unable to find an engine"  # What cuDNN says when no convolution's workspace fits.
_OUT_OF_MEMORY_SIGNS = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED", "bad_alloc", _NO_WORKSPACE)
_BROKEN_DEVICE_SIGNS = ("CUDA error", "CUDA driver error", "CUBLAS_STATUS_", "CUDNN_STATUS_EXECUTION_FAILED")
_LONGEST_MESSAGE = 2000


class InputLostError(StagepipeError):
    """Neither the input nor a checkpoint can be read."""


def kind_of(error: BaseException) -> FailureKind:
    if isinstance(error, InputLostError):
        return "input_lost"
    if isinstance(error, RequestError):
        return "invalid_request"
    if isinstance(error, StorageError):
        return "storage"
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _says(error, _OUT_OF_MEMORY_SIGNS):
        return "out_of_memory"
    return "stage_error"


def breaks_the_device(error: BaseException) -> bool:
    """After such an error every later CUDA call in the process fails too."""
    return kind_of(error) == "stage_error" and _says(error, _BROKEN_DEVICE_SIGNS)


def explain(error: BaseException) -> str:
    text = str(error) if isinstance(error, StagepipeError) else f"{type(error).__name__}: {error}"
    prefix = "out of memory: " if kind_of(error) == "out_of_memory" else ""
    return prefix + text[:_LONGEST_MESSAGE].encode(errors="replace").decode()


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _says(error: BaseException, signs: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
