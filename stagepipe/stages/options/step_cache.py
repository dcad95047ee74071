"""Implements step caches, which skip transformer passes whose result can be guessed from earlier steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

import torch
from msgspec import Meta, Struct
from msgspec.structs import replace

_FIRST_GUESSED_STEP = 3


class StepCache(Struct, frozen=True):
    """Holds the settings of the `step_cache` option."""

    method: Literal["first_block", "taylor"]
    threshold: Annotated[float, Meta(gt=0)] | None = None
    interval: Annotated[int, Meta(ge=2, le=1000)] | None = None

    def __post_init__(self) -> None:
        needed, foreign = ("interval", "threshold") if self.method == "taylor" else ("threshold", "interval")
        if getattr(self, needed) is None or getattr(self, foreign) is not None:
            raise ValueError(f"the method {self.method} needs `{needed}`, and takes no `{foreign}`")


Residuals = tuple[torch.Tensor, ...]
"""What the first block added to its input in the last full pass, and what all the others added to each stream."""


class StepCacheMemory(Struct, frozen=True, kw_only=True):
    """Holds what a step cache remembers of one job. It is part of the job's state, so a new field needs a default."""

    skipped_passes: int = 0
    residuals: tuple[Residuals, ...] = ()
    """`first_block`: for each guidance branch."""
    velocity: torch.Tensor | None = None
    """`taylor`: the result of `computed_step`, which was changing by `slope` a step."""
    slope: torch.Tensor | None = None
    computed_step: int = 0
    guidance: torch.Tensor | None = None
    """`guidance_reuse`: the prompt's velocity less the negative prompt's, when both were last computed."""

    def emptied(self) -> "StepCacheMemory":
        return StepCacheMemory(skipped_passes=self.skipped_passes)


class Taylor:
    """Applies first-order TaylorSeer on the model's output, with the schedule of Diffusers' lite mode.

    Diffusers' hooks would still call every block, and could not leave one job out of a shared pass.
    """

    def __init__(self, interval: int) -> None:
        self._interval = interval

    def skips(self, index: int, steps: range) -> bool:
        """`steps` are those that one transformer takes in a row. The last of them is always computed."""
        since_first_guess = index - steps.start - _FIRST_GUESSED_STEP
        return since_first_guess >= 0 and (since_first_guess - 1) % self._interval != 0 and index != steps[-1]

    def guess(self, memory: StepCacheMemory, index: int, passes: int) -> tuple[torch.Tensor, StepCacheMemory]:
        assert memory.velocity is not None and memory.slope is not None
        velocity = memory.velocity + memory.slope * (index - memory.computed_step)
        return velocity, replace(memory, skipped_passes=memory.skipped_passes + passes)

    def learn(self, memory: StepCacheMemory, index: int, velocity: torch.Tensor) -> StepCacheMemory:
        slope = None if memory.velocity is None else (velocity - memory.velocity) / (index - memory.computed_step)
        return replace(memory, velocity=velocity, slope=slope, computed_step=index)


@contextmanager
def first_block_cache(model: Any, residuals: Residuals | None) -> Iterator[Callable[[], tuple[Residuals, bool]]]:
    """Lends a job's residuals to Diffusers' private hooks for one pass. Yields a way to get them, and if it skipped."""
    from diffusers.hooks.hooks import CacheContext

    registries = (registry for module in model.modules() if (registry := getattr(module, "_diffusers_hook", None)))
    manager = next(filter(None, (registry.get_hook("fbc_leader_block_hook") for registry in registries))).state_manager
    manager.set_context(CacheContext("pass"))
    try:
        state = manager.get_state()
        state.head_block_residual = residuals[0] if residuals else None
        state.tail_block_residuals = (*residuals[1:], None)[:2] if residuals else None

        def outcome() -> tuple[Residuals, bool]:
            tail = (residual for residual in state.tail_block_residuals if residual is not None)
            return (state.head_block_residual, *tail), not state.should_compute

        yield outcome
    finally:
        manager.reset()


def report(skipped: int, passes: int) -> str:
    return f"the step cache skipped {skipped} of {passes} transformer passes"
