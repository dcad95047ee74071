"""Sets up the process group of one replica."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from stagepipe.payload import packing
from stagepipe.payload.flat import Flat
from stagepipe.protocol.manifest import Manifest
from stagepipe.stages.ranks import Ranks
from stagepipe.worker.device import select

_PATIENCE = timedelta(days=7)  # The front process judges whether a step takes too long.


def join(ranks: Ranks, store: int) -> None:
    """The ranks meet through `store`, the descriptor of a file that has no name, so none is ever left behind."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    select(ranks.device)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if ranks.device.type == "cuda" else "cpu:gloo",
        store=dist.FileStore(f"/proc/self/fd/{store}", ranks.parallel.ranks),  # type: ignore[attr-defined]
        rank=ranks.rank,
        world_size=ranks.parallel.ranks,
        timeout=_PATIENCE,
    )
    # Making a group needs every rank, so all are made before any rank can fail to load.
    ranks.mesh["ring", "ulysses"]._flatten()


def count_exchanges(ranks: Ranks) -> int:
    backend = ranks.mesh.get_group("ulysses")._get_backend(ranks.device)
    return int(backend._get_sequence_number_for_group())  # type: ignore[attr-defined]


def empty_buffer(nbytes: int, device: torch.device) -> torch.Tensor:
    return torch.empty(max(nbytes, 1), dtype=torch.uint8, device=device)


def pack(values: Flat, device: torch.device) -> tuple[Manifest, torch.Tensor]:
    manifest, pieces = packing.lay_out(values)
    buffer = empty_buffer(manifest.nbytes, device)
    for offset, piece in pieces:
        buffer[offset : offset + piece.numel()].copy_(piece)
    return manifest, buffer
