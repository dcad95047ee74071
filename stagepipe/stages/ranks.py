"""Defines what a stage sees of a replica that is several processes, each with a device of its own.

Every rank builds and loads the stage. Only rank 0 is given jobs, and it asks the others for their share of a step.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from stagepipe.payload.flat import Flat
from stagepipe.protocol.to_worker import Parallel


class Ranks:
    """Tells a stage its rank, and lets rank 0 call the others.

    As it is here, it serves a follower or a stage that computes alone. Rank 0 gets a subclass.
    """

    def __init__(self, parallel: Parallel | None = None, rank: int | None = None, device: str = "cpu") -> None:
        self.parallel = parallel or Parallel()
        self.rank = rank or 0
        self.device = torch.device(device)
        self.is_alone = rank is None or self.parallel.ranks == 1
        self.functions: dict[str, Callable[[Flat], Any]] = {}
        """By name: what rank 0 may call. Every rank's stage adds the same ones."""
        self.shared: dict[int, Any] = {}
        """In a follower: what `share` has made, by its key."""

    @property
    def branch(self) -> int:
        """The guidance branch that this rank works on."""
        return self.rank // self.parallel.ulysses

    @cached_property
    def mesh(self) -> DeviceMesh:
        """Its last two dimensions have the names that Diffusers looks for."""
        shape = self.parallel.guidance, 1, self.parallel.ulysses
        return init_device_mesh(self.device.type, shape, mesh_dim_names=("guidance", "ring", "ulysses"))

    def start(self) -> None:
        """Called by the runtime before any stage loads."""

    def share(self, original: object, function: str, describe: Callable[[], Flat]) -> int:
        """Have each follower make its own copy, once, and keep it for as long as `original` lives. Returns its key."""
        raise NotImplementedError

    def run(self, function: str, values: Flat, own_part: Callable[[], torch.Tensor]) -> list[torch.Tensor]:
        """The followers call `function` while this rank does its part. Returns the results that are not None.

        If any rank fails this raises, and all are ready for the next call.
        """
        raise NotImplementedError
