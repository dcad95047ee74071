"""Refuses a job that cannot fit the cards, and finds the largest that would."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from stagepipe.errors import RequestError
from stagepipe.protocol.memory import CardBudget, gibibytes, shape_of
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.protocol.rules import ModelRules


def check_fits(job: ResolvedRequest, rules: ModelRules, budgets: Sequence[CardBudget]) -> None:
    if full := next((budget for budget in budgets if not budget.holds(job)), None):
        largest = " or ".join(map(shape_of, largest_that_fit(job, rules, budgets)))
        needs = f"{shape_of(job)} needs {gibibytes(full.peak_bytes(job))} of a GPU that has"
        advice = f"the largest that fits is {largest}" if largest else "ask for a smaller size and fewer frames"
        message = f"size: {needs} {gibibytes(full.capacity_bytes or 0)}; {advice}"
        raise RequestError(message, param="size", code="exceeds_memory")


def largest_that_fit(job: ResolvedRequest, rules: ModelRules, budgets: Sequence[CardBudget]) -> list[ResolvedRequest]:
    """The job at the largest size of its proportions that fits, and at the longest length that does."""

    def first(jobs: Iterable[ResolvedRequest]) -> ResolvedRequest | None:
        return next((other for other in jobs if all(budget.holds(other) for budget in budgets)), None)

    side, step = rules.side_multiple, rules.frame_multiple
    sizes = ((width, width * job.height // job.width // side * side) for width in range(job.width - side, 0, -side))
    smaller = first(replace(job, width=width, height=height) for width, height in sizes if height)
    lengths = range(job.num_frames - step, rules.min_frames - 1, -step)
    shorter = first(replace(job, num_frames=frames) for frames in lengths)
    return [other for other in (smaller, shorter) if other]
