"""Holds a request to the memory of the cards that would run it."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from stagepipe.errors import RequestError
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.protocol.rules import ModelRules, SizeRule


class CardBudget(Struct, frozen=True, kw_only=True):
    name: str
    capacity_bytes: int
    needs: tuple[SizeRule, ...]
    """Of each stage on the card. They add up, since the stages work on different jobs at the same time."""

    def peak_bytes(self, job: ResolvedRequest) -> int:
        return sum(need.bytes_of(job) for need in self.needs)

    def holds(self, job: ResolvedRequest) -> bool:
        return self.peak_bytes(job) <= self.capacity_bytes


def check_fits(job: ResolvedRequest, rules: ModelRules, budgets: Sequence[CardBudget]) -> None:
    full = next((budget for budget in budgets if not budget.holds(job)), None)
    if full is None or not job.width:
        return

    def first_that_fits(candidates: Sequence[ResolvedRequest]) -> ResolvedRequest | None:
        return next((other for other in candidates if all(budget.holds(other) for budget in budgets)), None)

    step, side = rules.frame_multiple, rules.side_multiple
    lengths = range(job.num_frames - step, rules.min_frames - 1, -step)
    shorter = first_that_fits([replace(job, num_frames=frames) for frames in lengths])
    sizes = [(width, width * job.height // job.width // side * side) for width in range(job.width - side, 0, -side)]
    smaller = first_that_fits([replace(job, width=width, height=height) for width, height in sizes if height])
    largest = " or ".join(shape_of(other) for other in (smaller, shorter) if other)
    message = (
        f"size: {shape_of(job)} needs {full.peak_bytes(job) / 2**30:.1f} GiB on a GPU that has "
        f"{full.capacity_bytes / 2**30:.1f}; "
        + (f"the largest that fits is {largest}" if largest else "ask for a smaller size and fewer frames")
    )
    raise RequestError(message, param="size", code="exceeds_memory")


def shape_of(job: ResolvedRequest) -> str:
    if not job.width:
        return f"{job.duration_s:g} seconds of sound"
    return f"{job.width}x{job.height}" + (f" with {job.num_frames} frames" if job.num_frames > 1 else "")
