"""Decides at which steps a guided job takes its negative pass, and combines the passes of a step."""

from collections.abc import Sequence

import torch
from msgspec.structs import replace

from stagepipe.protocol.request import ResolvedRequest
from stagepipe.stages.options.step_cache import StepCacheMemory
from stagepipe.stages.wan.options import WanDenoiserOptions


class Guidance:
    """Applies `guidance_interval` and `guidance_reuse`. Both place step `index` at `index / steps`."""

    def __init__(self, options: WanDenoiserOptions) -> None:
        self._interval = options.guidance_interval or (0.0, 1.0)
        self._reuse_from = options.guidance_reuse

    def passes(self, request: ResolvedRequest, index: int, memory: StepCacheMemory) -> int:
        is_late = self._reuse_from is not None and index / request.num_inference_steps >= self._reuse_from
        return 2 if self._applies(request, index) and not (is_late and memory.guidance is not None) else 1

    def combined(
        self,
        request: ResolvedRequest,
        index: int,
        scale: float | None,
        passes: Sequence[torch.Tensor],
        memory: StepCacheMemory,
    ) -> tuple[torch.Tensor, StepCacheMemory]:
        """The step's velocity, and the memory with what a later step may reuse."""
        prompted, *negative = passes
        if scale is None or not self._applies(request, index):
            return prompted, memory
        if not negative:
            assert memory.guidance is not None
            return prompted + (scale - 1) * memory.guidance, memory
        difference = prompted - negative[0]
        kept = memory if self._reuse_from is None else replace(memory, guidance=difference)
        return negative[0] + scale * difference, kept

    def _applies(self, request: ResolvedRequest, index: int) -> bool:
        return request.is_guided and self._interval[0] <= index / request.num_inference_steps < self._interval[1]
