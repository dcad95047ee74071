"""Drives the real scheduler through seeded faults, and checks its invariants after every event.

python -m tests.scheduler.simulator --seeds 10000
python -m tests.scheduler.simulator --seed 42      replays one seed and prints its trace
"""

import argparse
import random
import sys
import time
import traceback
from collections import Counter

from stagepipe.scheduler.scheduler import Scheduler
from tests.scheduler.scenario import draw
from tests.scheduler.world import World

_FAILURES_SHOWN = 20


def build(seed, scheduler_class=Scheduler):
    rng = random.Random(seed)
    return World(draw(rng), rng, scheduler_class)


def simulate(seed, scheduler_class=Scheduler):
    world = build(seed, scheduler_class)
    try:
        world.finish()
    except Exception as error:
        error.add_note(f"replay with: python -m tests.scheduler.simulator --seed {seed}")
        raise
    return world


def replay(seed):
    world = build(seed)
    print(*world.stages, world.scenario.policy, *world.scenario.script, sep="\n")
    try:
        world.finish()
    finally:
        for at, entry in world.log:
            print(f"{at:10.4f}  {entry}")


def sweep(seeds):
    counts, failed, began = Counter(), 0, time.perf_counter()
    for seed in range(seeds):
        try:
            counts.update(simulate(seed).counts)
        except Exception as error:  # noqa: BLE001 - one seed's failure must not hide the others
            failed += 1
            if failed <= _FAILURES_SHOWN:
                print(f"seed {seed}: {traceback.format_exception_only(error)[0]}", end="")
    for name, count in sorted(counts.items()):
        print(f"{count:>10}  {name}")
    print(f"{seeds - failed} of {seeds} seeds passed in {time.perf_counter() - began:.0f} s")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--seeds", type=int, default=1000, help="run the seeds below this number")
    choice.add_argument("--seed", type=int, help="replay one seed")
    arguments = parser.parse_args()
    if arguments.seed is not None:
        replay(arguments.seed)
    elif sweep(arguments.seeds):
        sys.exit(1)


if __name__ == "__main__":
    main()
