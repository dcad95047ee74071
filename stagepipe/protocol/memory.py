"""Describes what stages need of a GPU's memory, as plain data."""

from typing import Any

from msgspec import Struct

from stagepipe.protocol.request import ResolvedRequest
from stagepipe.protocol.rules import PoolFacts, SizeRule


class Measure(Struct, frozen=True):
    """Names options with which a stage needs less of a GPU's memory."""

    description: str
    options: dict[str, Any]
    order: int | None = None
    """`memory: auto` takes the lowest first. One with none changes the result, so it is only ever advised."""


OFFLOAD_ENCODER = Measure("offload the text encoder", {"offload": True}, order=1)
SWAP_EXPERTS = Measure("hold one expert at a time", {"swap_experts": True}, order=2)
OFFLOAD_BLOCKS = Measure("offload the transformer's blocks", {"offload": True}, order=3)
FP8_WEIGHTS = Measure("store the transformer in fp8", {"fp8_weights": True})


class Footprint(Struct, frozen=True):
    """Gives the GPU memory that one stage needs."""

    weight_bytes: int
    working: SizeRule | None
    """The most that a job holds beside the weights, or None for a stage that cannot be traced."""


class StageCount(Struct, frozen=True, kw_only=True):
    """Gives a stage's footprint, as it is and under each measure."""

    uses: str
    is_on_every_rank: bool
    footprint: Footprint
    measures: tuple[tuple[Measure, Footprint], ...] = ()
    """Each with the footprint that it gives alone."""


class PoolCount(Struct, frozen=True):
    """Gives the counts of one pool's stages."""

    facts: PoolFacts
    stages: tuple[StageCount, ...]


class CardBudget(Struct, frozen=True, kw_only=True):
    """Adds up what one card must hold for a job."""

    name: str
    capacity_bytes: int | None
    resident_bytes: int
    """What is there whatever the job's shape."""
    workers: tuple[tuple[SizeRule, ...], ...]
    """The working memory of each worker's stages. A worker runs one stage at a time, but workers run side by side."""

    def peak_bytes(self, job: ResolvedRequest) -> int:
        working = (max((stage.bytes_of(job) for stage in stages), default=0) for stages in self.workers)
        return self.resident_bytes + sum(working)

    def holds(self, job: ResolvedRequest) -> bool:
        return self.capacity_bytes is None or self.peak_bytes(job) <= self.capacity_bytes


def shape_of(job: ResolvedRequest) -> str:
    if not job.width:
        return f"{job.duration_s:g} seconds of sound"
    return f"{job.width}x{job.height}" + (f" with {job.num_frames} frames" if job.num_frames > 1 else "")


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB"
