"""Sorts a worker's exceptions by what should be done about them, and ends the worker when it cannot go on."""

import gc
import logging
import os
import time
from collections.abc import Callable
from typing import ParamSpec

import torch

from stagepipe import schema
from stagepipe.errors import RequestError, StagepipeError, StorageError
from stagepipe.protocol.from_worker import FailureKind, Fatal

_NO_WORKSPACE = "unable to find an engine"  # What cuDNN says when no convolution's workspace fits.
_OUT_OF_MEMORY_SIGNS = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED", "bad_alloc", _NO_WORKSPACE)
_BROKEN_DEVICE_SIGNS = ("CUDA error", "CUDA driver error", "CUBLAS_STATUS_", "CUDNN_STATUS_EXECUTION_FAILED")
_LONGEST_MESSAGE, _LONGEST_NAME = 2000, 100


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


def as_name(value: object) -> str:
    """A stage's own code or field, as text that can be sent and stored."""
    return str(value)[:_LONGEST_NAME].encode(errors="replace").decode()


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _says(error: BaseException, signs: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


logger = logging.getLogger(__name__)

P = ParamSpec("P")

_DELIVERY_WAIT_S = 5


def run_or_exit(send: Callable[[Fatal], None], work: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
    try:
        work(*args, **kwargs)
    except BaseException as error:
        if not isinstance(error, StagepipeError):
            logger.exception("the worker cannot go on")
        send(Fatal(error.problem, error.path) if isinstance(error, schema.FieldError) else Fatal(explain(error)))
        time.sleep(_DELIVERY_WAIT_S)  # The front process ends this worker as soon as it has read the message.
        os._exit(1)
