"""Works out throughput and percentiles, in one way for measured and for simulated jobs."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from msgspec import Struct

from stagepipe.planner.workload import JobShape


class Outcome(Struct, frozen=True):
    """Records how one job ended, and how long it took."""

    shape: JobShape
    arrived_at: float
    ended_at: float
    stage_s: dict[str, float] = {}
    queue_wait_s: float = 0.0
    error: str | None = None


class Percentiles(Struct, frozen=True):
    """Gives the spread of one kind of time."""

    count: int
    mean: float
    p50: float
    p95: float
    p99: float
    max: float

    @classmethod
    def of(cls, samples: Iterable[float]) -> "Percentiles":
        """By nearest rank, so each percentile is a value that occurred."""
        ordered = sorted(samples)
        p50, p95, p99 = (ordered[math.ceil(percent * len(ordered) / 100) - 1] for percent in (50, 95, 99))
        return cls(len(ordered), fmean(ordered), p50, p95, p99, ordered[-1])


class LoadSummary(Struct, frozen=True, kw_only=True):
    """Sums up a run. `bench --json` prints this. Times are of completed jobs only."""

    completed: int
    errors: dict[str, int]
    duration_s: float
    jobs_per_s: float
    latency_s: Percentiles | None
    latency_s_by_shape: dict[str, Percentiles]
    queue_wait_s: Percentiles | None
    stage_s: dict[str, Percentiles]


def summarise(outcomes: Sequence[Outcome]) -> LoadSummary:
    done = [outcome for outcome in outcomes if outcome.error is None]
    duration_s = max(o.ended_at for o in outcomes) - min(o.arrived_at for o in outcomes) if outcomes else 0.0
    by_shape, by_stage = defaultdict(list), defaultdict(list)
    for outcome in done:
        by_shape[outcome.shape.label].append(outcome.ended_at - outcome.arrived_at)
        for stage, seconds in outcome.stage_s.items():
            by_stage[stage].append(seconds)
    return LoadSummary(
        completed=len(done),
        errors=dict(Counter(outcome.error for outcome in outcomes if outcome.error).most_common()),
        duration_s=duration_s,
        jobs_per_s=len(done) / duration_s if duration_s else 0.0,
        latency_s=Percentiles.of(outcome.ended_at - outcome.arrived_at for outcome in done) if done else None,
        latency_s_by_shape={label: Percentiles.of(by_shape[label]) for label in sorted(by_shape)},
        queue_wait_s=Percentiles.of(outcome.queue_wait_s for outcome in done) if done else None,
        stage_s={stage: Percentiles.of(seconds) for stage, seconds in by_stage.items()},
    )
