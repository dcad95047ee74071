"""Does arithmetic on a profile, with no queueing."""

import math
from collections.abc import Sequence
from statistics import fmean

from stagepipe.planner.profile import Profile
from stagepipe.planner.workload import JobShape
from stagepipe.scheduler.costs import Shape
from stagepipe.scheduler.policy.autoscaler import TARGET_UTILISATION


def mean_seconds(profile: Profile, shapes: Sequence[JobShape]) -> dict[str, float]:
    """What each stage spends on the average job of a mix."""
    jobs, weights = [Shape.of(profile.request_for(shape)) for shape in shapes], [shape.weight for shape in shapes]
    return {stage.name: fmean(map(profile.costs_of(stage).seconds, jobs), weights) for stage in profile.stages}


def replicas_needed(seconds: float, rate: float, utilisation: float = TARGET_UTILISATION) -> int:
    # Rounded first, so that a load of exactly three workers does not come to 3.0000000000000004.
    return max(math.ceil(round(seconds * rate / utilisation, 9)), 1)


def replicas_for(
    profile: Profile, rate: float, shapes: Sequence[JobShape] = (JobShape(),), utilisation: float = TARGET_UTILISATION
) -> dict[str, int]:
    """The fewest workers of each stage that carry `rate` jobs a second and are busy for at most `utilisation`."""
    return {
        name: replicas_needed(seconds, rate, utilisation) for name, seconds in mean_seconds(profile, shapes).items()
    }
