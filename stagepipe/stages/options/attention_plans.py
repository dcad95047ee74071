"""Keeps cuDNN's attention away from sequences whose length changes with every call."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def varying_lengths() -> Iterator[None]:
    """Attention uses torch's other kernels meanwhile.

    cuDNN builds a plan for each new length, which takes far longer than attending to a prompt does.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
