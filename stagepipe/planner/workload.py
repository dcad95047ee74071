"""Generates the jobs that `bench` sends and `plan` simulates. One seed gives both the same arrivals."""

import random
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from stagepipe import schema
from stagepipe.errors import RequestError

Steps = Annotated[int, Meta(ge=1, le=10_000)]
Frames = Annotated[int, Meta(ge=1, le=100_000)]
Size = Annotated[str, Meta(pattern=r"^[1-9][0-9]{0,4}x[1-9][0-9]{0,4}\Z", extra={"expected": "WIDTHxHEIGHT"})]


class JobShape(Struct, frozen=True, kw_only=True):
    """Gives a job's size, length and steps. What is None takes the server's or the profile's default."""

    steps: Steps | None = None
    size: Size | None = None
    frames: Frames | None = None
    weight: Annotated[float, Meta(gt=0, le=1e9)] = 1.0

    @classmethod
    def parse(cls, text: str) -> "JobShape":
        fields: dict[str, str] = {}
        for part in text.split(","):
            key, equals, value = map(str.strip, part.partition("="))
            if not equals or key in fields:
                problem = f"{key} is given twice" if equals else "expected KEY=VALUE pairs, such as steps=4,size=64x64"
                raise RequestError(f"--shape {schema.show(text)}: {problem}")
            fields[key] = value
        try:
            return schema.parse(cls, fields)
        except schema.FieldError as error:
            raise RequestError(f"--shape {schema.show(text)}: {error}") from None

    @property
    def label(self) -> str:
        given = {"steps": self.steps, "size": self.size, "frames": self.frames}
        return ",".join(f"{key}={value}" for key, value in given.items() if value) or "default"


class Arrival(NamedTuple):
    """Says when a job comes, and its shape."""

    number: int
    shape: JobShape
    at: float
    """Seconds after the first. In a closed loop it is 0, and the job waits for a free client."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Describes a stream of jobs. An open loop has a `rate`, in jobs a second; a closed one has `clients`."""

    jobs: int
    rate: float | None = None
    clients: int | None = None
    seed: int = 0
    shapes: tuple[JobShape, ...] = (JobShape(),)

    def __post_init__(self) -> None:
        if (self.rate is None) == (self.clients is None):
            raise RequestError("give either --rate, for an open loop, or --clients, for a closed one")

    def arrivals(self) -> list[Arrival]:
        # Two generators, so that changing the rate or the loop leaves the order of the shapes alone.
        mix, gaps = random.Random(f"shapes {self.seed}"), random.Random(f"gaps {self.seed}")
        arrivals, at = [], 0.0
        for number, shape in enumerate(mix.choices(self.shapes, [one.weight for one in self.shapes], k=self.jobs)):
            arrivals.append(Arrival(number, shape, at))
            at += gaps.expovariate(self.rate) if self.rate else 0.0
        return arrivals

    def describe(self) -> str:
        loop = f"open loop at {self.rate:g} a second" if self.rate else f"closed loop of {self.clients}"
        return f"{self.jobs} jobs, {loop}, seed {self.seed}"
