"""The scheduler's time for one event, with few workers and jobs and with many.

Each job that ends is replaced by one of a random length, so the queue keeps its depth and short jobs pause long ones.
"""

import random
import statistics
import time

import click

from stagepipe.planner.placements import one_pool_each
from stagepipe.planner.simulation import Simulation
from stagepipe.planner.sources import load_profile
from stagepipe.planner.workload import JobShape

SHAPES = [JobShape(steps=steps) for steps in (2, 4, 4, 8, 30)]
EVENTS, ROUNDS = 40_000, 5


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

    def timed(self, event, now):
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


@click.command(help=__doc__)
def main() -> None:
    small = Run({"encoder": 1, "denoiser": 2, "decoder": 1}, 100)
    large = Run({"encoder": 80, "denoiser": 96, "decoder": 80}, 100_000)
    rounds = [(small.microseconds(), large.microseconds()) for _ in range(ROUNDS)]
    few, many = (statistics.mean(times) for times in zip(*rounds, strict=True))
    ratios = [large / small for small, large in rounds]
    click.echo(f"4 workers and {len(small.simulation.scheduler.jobs)} jobs: {few:.1f} us an event")
    click.echo(f"256 workers and {len(large.simulation.scheduler.jobs)} jobs: {many:.1f} us an event")
    click.echo(f"{many / few:.2f}x; single rounds from {min(ratios):.2f}x to {max(ratios):.2f}x")


if __name__ == "__main__":
    main()
