"""Applies torch.compile for a transformer's repeated blocks, used only in the passes that ask for it.

Left to itself, torch.compile stalls a job to compile each new shape, and picks its kernels by the shapes that it has
seen before. It also ignores hooks that are added later, as LoRA's are.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

Forward = Callable[..., torch.Tensor]
VaryingSizes = Callable[..., Iterable[tuple[torch.Tensor, int]]]
"""From a block's arguments to each tensor and dimension whose size differs between passes over one shape of clip."""


class CompiledBlocks:
    """Switches a model's blocks between their compiled and their plain form."""

    def __init__(self, blocks: Iterable[Any], varying_sizes: VaryingSizes | None) -> None:
        """Without `varying_sizes` any size may vary, which makes for one graph and somewhat slower kernels."""
        from torch import _dynamo, _inductor  # Slow to import.

        # Each shape takes up to two of the eight graphs that are allowed by default.
        _dynamo.config.recompile_limit = _dynamo.config.accumulated_recompile_limit
        self._mark_varying = _dynamo.maybe_mark_dynamic
        self._varying_sizes = varying_sizes
        self._is_on = False
        # Otherwise GPU kernels are chosen by timing them, and two replicas may round differently.
        options: dict[str, Any] = {"deterministic": True} if "deterministic" in _inductor.list_options() else {}
        for block in blocks:
            compiled = torch.compile(
                block.forward, fullgraph=bool(varying_sizes), dynamic=not varying_sizes, options=options
            )
            block.forward = partial(self._forward, block.forward, compiled)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._is_on = True
        try:
            yield
        finally:
            self._is_on = False

    def _forward(self, eager: Forward, compiled: Forward, *arguments: object, **keywords: object) -> torch.Tensor:
        if not self._is_on:
            return eager(*arguments, **keywords)
        for tensor, dimension in self._varying_sizes(*arguments) if self._varying_sizes else ():
            self._mark_varying(tensor, dimension)
        return compiled(*arguments, **keywords)
