"""The scheduler's time for one event, with few workers and jobs and with many.

Each job that ends is replaced by one of a random length, so the queue keeps its depth and short jobs pause long ones.
"""

import random
import time

from scripts.bench.comparing import interleave
from scripts.bench.session import Session
from stagepipe.planner.placements import one_pool_each
from stagepipe.planner.simulation import Simulation
from stagepipe.planner.sources import load_profile
from stagepipe.planner.workload import JobShape
from stagepipe.scheduler.commands import Command
from stagepipe.scheduler.events import Event

SHAPES = [JobShape(steps=steps) for steps in (2, 4, 4, 8, 30)]
EVENTS = 40_000


class Run:
    def __init__(self, replicas: dict[str, int], jobs: int) -> None:
        profile = load_profile("wan21_1_3b")
        self.simulation = Simulation(profile, one_pool_each(profile, replicas))
        self.random = random.Random(0)
        self.events, self.seconds = 0, 0.0
        self.handle, self.simulation.scheduler.handle = self.simulation.scheduler.handle, self.timed
        for _ in range(jobs):
            self.submit()
        self.microseconds()

    def submit(self) -> None:
        self.simulation.submit(self.random.choice(SHAPES), self.submit)

    def timed(self, event: Event, now: float) -> list[Command]:
        began = time.thread_time()
        commands = self.handle(event, now)
        self.seconds += time.thread_time() - began
        self.events += 1
        return commands

    def microseconds(self) -> float:
        self.events, self.seconds = 0, 0.0
        while self.events < EVENTS:
            self.simulation.clock.advance(float("inf"))
        return 1e6 * self.seconds / self.events


def run(session: Session) -> None:
    runs = {
        "4 workers and 100 jobs": Run({"encoder": 1, "denoiser": 2, "decoder": 1}, 100),
        "256 workers and 100,000 jobs": Run({"encoder": 80, "denoiser": 96, "decoder": 80}, 100_000),
    }
    times = interleave({name: one.microseconds for name, one in runs.items()}, session.rounds_or(5))
    few, many = times.values()
    session.report.heading("Time for one event")
    session.report.figures(times, "us")
    session.report.ratio("many / few", many, few)
