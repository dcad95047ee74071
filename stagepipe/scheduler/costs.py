"""Learns how long a pool takes over a job, from the steps that its workers measure."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from stagepipe.protocol.request import ResolvedRequest

_LEAST_WEIGHT = 0.05
"""Of a new measurement. Until there are 20, the estimate is their mean."""
_MOST_SIZES = 64
_DRIFT, _LEAST_DRIFT_S = 0.1, 0.001
_UNMEASURED_S = 1e-15
"""For each pixel of each pass: enough to put jobs in order of size, too little to count beside a measurement."""


class Shape(NamedTuple):
    """Holds what a job's cost depends on."""

    size: int
    """The request's `volume`."""
    passes: int
    """Steps, each counted twice under guidance."""

    @classmethod
    def of(cls, request: ResolvedRequest) -> "Shape":
        branches = 2 if request.is_guided else 1
        return cls(request.volume, request.num_inference_steps * branches)


@dataclass
class Average:
    """Keeps a running mean of one measurement."""

    value: float = 0.0
    count: int = 0

    def add(self, sample: float) -> None:
        self.count += 1
        self.value += (sample - self.value) * max(1 / self.count, _LEAST_WEIGHT)


class Curve:
    """Predicts seconds by size. Between and beyond the measured sizes it is a power law, from flat to quadratic."""

    def __init__(self) -> None:
        self.points: dict[int, Average] = {}
        self._value_at_last_revision: dict[int, float] = {}

    def add(self, size: int, seconds: float) -> bool:
        """True if predictions made before now are well off."""
        point = self.points.pop(size, None) or Average()
        if len(self.points) >= _MOST_SIZES:
            del self.points[oldest := next(iter(self.points))], self._value_at_last_revision[oldest]
        self.points[size] = point
        point.add(seconds)
        before = self._value_at_last_revision.get(size)
        if is_news := before is None or abs(point.value - before) > max(_DRIFT * before, _LEAST_DRIFT_S):
            self._value_at_last_revision[size] = point.value
        return is_news

    def at(self, size: int) -> float:
        if point := self.points.get(size):
            return point.value
        if not self.points:
            return 0.0
        nearest, *others = sorted(self.points, key=lambda known: abs(math.log(known / size)))
        seconds, power = self.points[nearest].value, 1.0
        # Two sizes that are almost equal would give a slope made of noise.
        other = next((known for known in others if not 0.8 < known / nearest < 1.25), None)
        if other and seconds > 0 and self.points[other].value > 0:
            power = math.log(self.points[other].value / seconds) / math.log(other / nearest)
        return seconds * math.pow(size / nearest, min(max(power, 0.0), 2.0))


@dataclass
class CostModel:
    """Predicts a job's time in one pool.

    A job takes `once` plus `per_pass` for each pass. An encoder or a decoder has only the first.
    """

    once: Curve = field(default_factory=Curve)
    per_pass: Curve = field(default_factory=Curve)

    @property
    def is_measured(self) -> bool:
        return bool(self.once.points or self.per_pass.points)

    def seconds(self, shape: Shape) -> float:
        if not self.is_measured:
            return _UNMEASURED_S * shape.size * shape.passes
        return self.once.at(shape.size) + self.per_pass.at(shape.size) * shape.passes
