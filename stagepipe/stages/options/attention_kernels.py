"""Says when a card is not getting the fastest exact attention kernel that torch has for it."""

import logging

import torch
from torch.nn.attention import SDPBackend

from stagepipe.stages.base import StageContext

logger = logging.getLogger(__name__)

_AMPERE, _HOPPER, _BLACKWELL = 8, 9, 10
_TRIAL_SHAPE = 1, 2, 1024, 128


def warn_of_a_slow_kernel(context: StageContext, dtype: torch.dtype) -> None:
    """A backend that the options name is the user's own choice."""
    if context.device.type != "cuda" or context.options.attention_backend not in (None, "native"):
        return
    heads = torch.empty(_TRIAL_SHAPE, dtype=dtype, device=context.device)
    kernel = SDPBackend(torch._fused_sdp_choice(heads, heads, heads))
    if advice := advice_for(kernel, torch.cuda.get_device_capability(context.device)[0], dtype):
        logger.warning("attention gets torch's %s kernel, which is not this card's fastest; %s", kernel.name, advice)


def advice_for(kernel: SDPBackend, generation: int, dtype: torch.dtype) -> str | None:
    """`generation` is the first number of the card's compute capability."""
    if kernel == SDPBackend.CUDNN_ATTENTION or (generation < _AMPERE and kernel != SDPBackend.MATH):
        return None
    if dtype == torch.float32:
        return "the fast kernels need `dtype: bfloat16` or `float16`"
    if generation in (_HOPPER, _BLACKWELL):
        return "set `attention_backend: _native_cudnn`, or install torch 2.11 or later with cuDNN above 9.15"
    if generation < _AMPERE:
        return "on a card this old, the fused kernel needs `dtype: float16`"
    return None if kernel == SDPBackend.FLASH_ATTENTION else "install a build of torch that has FlashAttention"
