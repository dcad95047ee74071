"""Advises whether to split a model over the cards, and how."""

import math
from dataclasses import dataclass

from stagepipe.errors import RequestError
from stagepipe.planner import placements
from stagepipe.planner.placements import Placement
from stagepipe.planner.profile import Profile
from stagepipe.planner.simulation import Simulation
from stagepipe.planner.sizing import mean_seconds
from stagepipe.planner.summary import LoadSummary, Percentiles, summarise
from stagepipe.planner.workload import Workload

NO_FIT = "exceeds_memory"

_SIMULATED_SPLITS = 3
_BEYOND_NOISE = 1.02
_WORTH_SPLITTING = 1.05


@dataclass(frozen=True)
class Prediction:
    """Gives one placement's simulated figures."""

    placement: Placement
    capacity: float
    """Jobs a second under unlimited load."""
    summary: LoadSummary
    utilisation: dict[str, float]
    """By pool: the share of the run in which one of its workers computes."""

    @property
    def latency_s(self) -> Percentiles:
        assert self.summary.latency_s
        return self.summary.latency_s


@dataclass(frozen=True)
class Advice:
    """Compares the best split with the monolith. Each is None if it does not fit the cards, but never both."""

    monolith: Prediction | None
    split: Prediction | None

    @property
    def choice(self) -> Prediction:
        """Capacity decides, because the uneven end of a short run can favour either."""
        if self.split and (not self.monolith or self.split.capacity > _WORTH_SPLITTING * self.monolith.capacity):
            return self.split
        assert self.monolith
        return self.monolith


def predict(profile: Profile, placement: Placement, workload: Workload) -> Prediction:
    capacity = placements.capacity(placement, mean_seconds(profile, workload.shapes))
    simulation = Simulation(profile, placement)
    simulation.play(workload)
    summary = summarise(simulation.run())
    busy = {pool.name: simulation.pools[pool.name].busy_s / len(pool.cards) / summary.duration_s for pool in placement}
    return Prediction(placement, capacity, summary, busy)


def advise(profile: Profile, workload: Workload, gpus: int, card_gb: float | None = None) -> Advice:
    seconds = mean_seconds(profile, workload.shapes)
    if not any(seconds[stage.name] for stage in profile.stages if stage.gpu):
        raise RequestError("in this profile, jobs of these shapes take no time on a GPU")

    def fits(placement: Placement) -> bool:
        return placements.memory_gb(placement) <= (card_gb or math.inf)

    whole = placements.monolith(profile, gpus)
    candidates = sorted(
        filter(fits, placements.splits(profile, seconds, gpus)),
        key=lambda placement: (-placements.capacity(placement, seconds), len(placement)),
    )
    if not candidates and not fits(whole):
        raise RequestError(_why_nothing_fits(profile, gpus, card_gb or 0), code=NO_FIT)
    best = None
    for candidate in candidates[:_SIMULATED_SPLITS]:
        prediction = predict(profile, candidate, workload)
        if best is None or _score(prediction, workload) > _BEYOND_NOISE * _score(best, workload):
            best = prediction
    return Advice(predict(profile, whole, workload) if fits(whole) else None, best)


def _score(prediction: Prediction, workload: Workload) -> float:
    """In an open loop the rate sets the throughput, so latency tells placements apart."""
    return 1 / prediction.latency_s.p95 if workload.rate else prediction.summary.jobs_per_s


def _why_nothing_fits(profile: Profile, gpus: int, card_gb: float) -> str:
    needs = {stage.name: stage.known_gb for stage in profile.stages if stage.known_gb}
    largest = max(needs, key=needs.__getitem__)
    if needs[largest] > card_gb:
        return f"it does not fit: '{largest}' alone needs {needs[largest]:g} GB, and a card has {card_gb:g}"
    listed = ", ".join(f"{name} {gigabytes:g} GB" for name, gigabytes in needs.items())
    return f"the stages ({listed}) do not fit on {gpus} x {card_gb:g} GB; they need more cards or larger ones"
