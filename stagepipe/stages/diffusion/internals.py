"""Wraps the parts of Diffusers' schedulers and VAEs that are not public API. pyproject.toml pins the versions this
fits.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from msgspec import Struct

UNIPC, EULER = "UniPCMultistepScheduler", "FlowMatchEulerDiscreteScheduler"
"""The schedulers that can be stopped and resumed."""


class SolverMemory(Struct, kw_only=True):
    """Holds what UniPC remembers between steps. Euler remembers only the step's index."""

    model_outputs: list[torch.Tensor | None] = []
    last_sample: torch.Tensor | None = None
    lower_order_nums: int = 0
    this_order: int = 0


def solver_memory(solver: Any) -> SolverMemory:
    if not hasattr(solver, "model_outputs"):
        return SolverMemory()
    return SolverMemory(
        model_outputs=list(solver.model_outputs),
        last_sample=solver.last_sample,
        lower_order_nums=solver.lower_order_nums,
        this_order=solver.this_order,
    )


def restore_solver(solver: Any, memory: SolverMemory, index: int) -> None:
    """By index, because timesteps can repeat."""
    solver.set_begin_index(index)
    if memory.model_outputs:
        solver.model_outputs = list(memory.model_outputs)
        solver.last_sample = memory.last_sample
        solver.lower_order_nums = memory.lower_order_nums
        solver.this_order = memory.this_order


@contextmanager
def decoding(vae: Any, tile: int | None, spatial_ratio: int) -> Iterator[None]:
    """For one call of `vae.decode`: in tiles that overlap by a quarter, or as in stock. Nothing is left on it."""
    own = {name: value for name, value in vars(vae).items() if name.startswith(("tile_", "use_tiling"))}
    if tile and hasattr(vae, "tile_latent_min_size"):  # AutoencoderKL takes no sizes as arguments.
        vae.tile_sample_min_size, vae.tile_latent_min_size = tile, tile // spatial_ratio
        vae.enable_tiling()
    elif tile:
        sizes = {"min": tile, "stride": tile * 3 // 4}
        given = {f"tile_sample_{key}_{side}": sizes[key] for key in sizes for side in ("height", "width")}
        taken = inspect.signature(vae.enable_tiling).parameters
        vae.enable_tiling(**{name: size for name, size in given.items() if name in taken})
    try:
        yield
    finally:
        vae.disable_tiling()
        vars(vae).update(own)  # Some VAEs tile unless they are told not to.
        if hasattr(vae, "clear_cache"):
            vae.clear_cache()  # An exception would leave the feature cache there.
