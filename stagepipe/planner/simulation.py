"""Runs the real scheduler, with virtual workers and clients."""

import itertools
import math
from collections import defaultdict
from functools import partial

from stagepipe.config.plan import max_waiting_outputs
from stagepipe.planner.clock import Action, Clock
from stagepipe.planner.placements import Placement
from stagepipe.planner.profile import Profile
from stagepipe.planner.sources import config_of
from stagepipe.planner.summary import Outcome
from stagepipe.planner.virtual_worker import VirtualGpu, VirtualPool, VirtualWorker
from stagepipe.planner.workload import JobShape, Workload
from stagepipe.protocol.from_worker import WorkReport
from stagepipe.protocol.to_worker import Assign, Stop
from stagepipe.scheduler import commands, events
from stagepipe.scheduler.costs import CostModel
from stagepipe.scheduler.scheduler import Scheduler
from stagepipe.scheduler.state import Policy, PoolSpec


class Simulation:
    """Plays a workload through a placement.

    Set things up with `play` and on `clock`, then `run`. Nothing fails, times out or is refused.
    """

    def __init__(self, profile: Profile, placement: Placement) -> None:
        self.clock = Clock()
        self.scheduler = _scheduler_for(profile, placement)
        self.pools = {pool.name: VirtualPool(pool.name, [*map(profile.costs_of, pool.stages)]) for pool in placement}
        self.outcomes: list[Outcome] = []
        self._profile = profile
        self._cards: dict[int, VirtualGpu] = defaultdict(lambda: VirtualGpu(self.clock))
        self._workers: dict[str, VirtualWorker] = {}
        self._worker_numbers = {name: itertools.count() for name in self.pools}
        self._job_numbers = itertools.count()
        self._in_flight: dict[str, tuple[JobShape, float, Action | None]] = {}
        for pool, scheduled in zip(placement, self.scheduler.pools, strict=True):
            _teach(scheduled.costs, self.pools[pool.name])
            for card in pool.cards:
                self.add_worker(pool.name, card)

    def add_worker(self, pool: str, card: int | None = None) -> str:
        """It is ready at once. Returns its id."""
        name = f"{pool}-{next(self._worker_numbers[pool])}"
        its_card = VirtualGpu(self.clock) if card is None else self._cards[card]
        self._workers[name] = VirtualWorker(name, self.pools[pool], its_card, self.clock, partial(self._post, name))
        self._handle(events.WorkerReady(name, pool, streams=False, can_checkpoint=self.pools[pool].can_checkpoint))
        return name

    def drain(self, worker: str) -> None:
        self._handle(events.Drain(worker))

    def submit(self, shape: JobShape, on_end: Action | None = None) -> None:
        job = f"job{next(self._job_numbers)}"
        self._in_flight[job] = (shape, self.clock.now, on_end)
        self._handle(events.Submit(job=job, request=self._profile.request_for(shape), step_limit_s=math.inf))

    def play(self, workload: Workload) -> None:
        """From now on."""
        arrivals = iter(workload.arrivals())

        def send_next() -> None:
            if arrival := next(arrivals, None):
                self.submit(arrival.shape, send_next)

        if workload.clients:
            for _ in range(workload.clients):
                self.clock.after(0, send_next)
        else:
            for arrival in arrivals:
                self.clock.after(arrival.at, partial(self.submit, arrival.shape))

    def run(self, until: float | None = None) -> list[Outcome]:
        """Up to that time; or else until every job has ended and only what repeats is left on the clock."""
        if until is None:
            while (self._in_flight or not self.clock.is_idle) and self.clock.advance(math.inf):
                pass
        else:
            while self.clock.advance(until):
                pass
            self.clock.now = max(self.clock.now, until)
        return self.outcomes

    def _post(self, worker: str, message: WorkReport) -> None:
        """A real worker has begun its next step by the time that the scheduler hears of the last."""
        self.clock.after(0, partial(self._handle, events.Report(worker, message)))

    def _handle(self, event: events.Event) -> None:
        for command in self.scheduler.handle(event, self.clock.now):
            match command:
                case commands.Send(worker, Assign() as task):
                    self._workers[worker].assign(task)
                case commands.Send(worker, Stop() as stop):
                    self._workers[worker].stop(stop)
                case commands.Drained(worker):
                    del self._workers[worker]
                    self.clock.after(0, partial(self._handle, events.WorkerExited(worker, "was drained")))
                case commands.JobCompleted(job, usage=usage):
                    shape, arrived_at, on_end = self._in_flight.pop(job)
                    self.outcomes.append(
                        Outcome(shape, arrived_at, self.clock.now, usage.stage_durations, usage.queue_wait_s)
                    )
                    if on_end:
                        self.clock.after(0, on_end)
                case commands.JobFailed() | commands.Kill() | commands.Stuck():
                    raise AssertionError(f"nothing goes wrong in a simulation, yet the scheduler says {command}")


def _scheduler_for(profile: Profile, placement: Placement) -> Scheduler:
    config = config_of(profile)
    settings = {stage.name: stage for stage in config.stages}
    specs = []
    for pool in placement:
        first = settings[pool.stages[0].name]
        credits = first.input.credits
        specs.append(PoolSpec(pool.name, credits, max_waiting_outputs(credits), first.routing))
    policy = Policy(
        heartbeat_limit_s=math.inf,
        max_queue_s=math.inf,
        max_run_s=None,
        max_crashes=1,
        order=config.scheduling.order,
        ageing=config.scheduling.ageing,
        max_preempted=config.scheduling.max_paused_jobs,
    )
    return Scheduler(specs, policy)


def _teach(costs: CostModel, pool: VirtualPool) -> None:
    """What a server that has been running for a while would know."""
    for volume in sorted({volume for stage in pool.stages for volume in stage.once.points}):
        costs.once.add(volume, sum(stage.once.at(volume) for stage in pool.stages))
        costs.per_pass.add(volume, sum(stage.per_pass.at(volume) for stage in pool.stages))
