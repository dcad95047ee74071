"""Lists the ways to put a model's stages on cards."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from stagepipe.planner.profile import Profile, StageProfile
from stagepipe.planner.sizing import replicas_needed
from stagepipe.protocol.policies import MAX_REPLICAS

_LONGEST_NAME = 40

Seconds = Mapping[str, float]
"""What each stage spends on the average job."""
Team = list[StageProfile]
"""Stages that share cards: each of the team's cards runs them all."""


@dataclass(frozen=True)
class PlacedPool:
    """Says which stages a pool runs, and on which cards."""

    stages: tuple[StageProfile, ...]
    cards: tuple[int | None, ...]
    """One for each replica. With None, it waits for no other worker."""

    @property
    def name(self) -> str:
        return "_".join(stage.name for stage in self.stages)[:_LONGEST_NAME]


Placement = tuple[PlacedPool, ...]


def one_pool_each(profile: Profile, replicas: Mapping[str, int]) -> Placement:
    """No card is shared. A stage that is not named has one worker."""
    return tuple(PlacedPool((stage,), (None,) * replicas.get(stage.name, 1)) for stage in profile.stages)


def monolith(profile: Profile, gpus: int) -> Placement:
    return (PlacedPool(tuple(profile.stages), tuple(range(gpus))),)


def splits(profile: Profile, seconds: Seconds, gpus: int) -> Iterator[Placement]:
    """One for each way to form teams. Neighbours in a team are chained, and a stage with no GPU is kept apart."""
    for teams in _partitions([stage for stage in profile.stages if stage.gpu]):
        if len(teams) <= gpus and len(placement := _place(profile, seconds, teams, gpus)) > 1:
            yield placement


def capacity(placement: Placement, seconds: Seconds) -> float:
    """Jobs a second, when the slowest pool never waits for one."""
    load: dict[object, float] = defaultdict(float)
    for pool in placement:
        for card in set(pool.cards):
            load[pool.name if card is None else card] += _total(pool.stages, seconds) / len(pool.cards)
    return 1 / max(load.values())


def memory_gb(placement: Placement) -> float:
    """On the fullest card, as far as the profile knows it."""
    used: dict[int, float] = defaultdict(float)
    for pool in placement:
        for card in pool.cards:
            if card is not None:
                used[card] += sum(stage.known_gb for stage in pool.stages)
    return round(max(used.values(), default=0.0), 6)


def _total(stages: Sequence[StageProfile], seconds: Seconds) -> float:
    return sum(seconds[stage.name] for stage in stages)


def _partitions(stages: Sequence[StageProfile]) -> Iterator[list[Team]]:
    if not stages:
        yield []
        return
    for teams in _partitions(stages[:-1]):
        for joined in teams:
            yield [[*team, stages[-1]] if team is joined else team for team in teams]
        yield [*teams, [stages[-1]]]


def _place(profile: Profile, seconds: Seconds, teams: Sequence[Team], gpus: int) -> Placement:
    loads, counts = [_total(team, seconds) for team in teams], [1] * len(teams)
    for _ in range(gpus - len(teams)):
        counts[max(range(len(teams)), key=lambda team: loads[team] / counts[team])] += 1
    rate = min(count / load for count, load in zip(counts, loads, strict=True) if load)
    numbers = itertools.count()
    cards_of: dict[str, tuple[int, ...]] = {}
    for team, count in zip(teams, counts, strict=True):
        cards_of |= dict.fromkeys((stage.name for stage in team), tuple(itertools.islice(numbers, count)))
    pools: list[PlacedPool] = []
    for stage in profile.stages:
        if not stage.gpu:
            pools.append(PlacedPool((stage,), (None,) * min(replicas_needed(seconds[stage.name], rate), MAX_REPLICAS)))
        elif pools and pools[-1].cards == cards_of[stage.name]:
            pools[-1] = PlacedPool((*pools[-1].stages, stage), pools[-1].cards)
        else:
            pools.append(PlacedPool((stage,), cards_of[stage.name]))
    return tuple(pools)
