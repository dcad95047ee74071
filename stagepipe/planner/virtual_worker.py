"""Simulates a worker, which spends a profile's seconds on a virtual clock and reports as a real one does."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stagepipe.planner.clock import Action, Clock
from stagepipe.protocol.from_worker import Checkpointed, Finished, Progress, Released, WorkReport
from stagepipe.protocol.jobs import FileInfo
from stagepipe.protocol.manifest import Manifest, PayloadRef
from stagepipe.protocol.to_worker import Assign, Stop
from stagepipe.scheduler.costs import CostModel, Shape

_FILE = FileInfo(width=0, height=0, num_frames=0, fps=0, nbytes=0)


class Step(NamedTuple):
    """Gives the cost of one simulated step."""

    seconds: float
    is_inference_step: bool
    fraction: float


@dataclass
class VirtualPool:
    """Says what a simulated pool's workers do for a job."""

    name: str
    stages: Sequence[CostModel]
    busy_s: float = 0.0
    saved: dict[str, int] = field(default_factory=dict)
    """The steps taken by each paused job."""

    @property
    def can_checkpoint(self) -> bool:
        return any(point.value for costs in self.stages for point in costs.per_pass.points.values())

    def steps_of(self, shape: Shape) -> list[Step]:
        parts = []
        for costs in self.stages:
            once_s, step_s = costs.once.at(shape.size), costs.per_pass.at(shape.size)
            parts += [(once_s, False)] if once_s or not step_s else []
            parts += [(step_s, True)] * shape.passes if step_s else []
        steps, total_s, done_s = [], sum(seconds for seconds, _ in parts), 0.0
        for seconds, is_inference_step in parts:
            done_s += seconds
            steps.append(Step(seconds, is_inference_step, min(done_s / total_s, 1.0) if total_s else 1.0))
        return steps


class VirtualGpu:
    """Simulates one card. Its workers take turns, a step each."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._free_at = 0.0

    def compute(self, seconds: float, then: Action) -> None:
        if not seconds:
            self._clock.after(0, then)
            return
        self._free_at = max(self._free_at, self._clock.now) + seconds
        self._clock.at(self._free_at, then)


@dataclass
class _VirtualTask:
    """Holds one task of a simulated worker."""

    task: Assign
    steps: list[Step]
    taken: int
    began: float
    step_began: float
    is_leaving: bool = False


class VirtualWorker:
    """Takes the scheduler's messages, and reports as time passes."""

    def __init__(
        self, name: str, pool: VirtualPool, card: VirtualGpu, clock: Clock, report: Callable[[WorkReport], None]
    ) -> None:
        self._name = name
        self._pool = pool
        self._card = card
        self._clock = clock
        self._report = report
        self._waiting: deque[Assign] = deque()
        self._run: _VirtualTask | None = None
        self._steps_run = 0

    def assign(self, task: Assign) -> None:
        self._waiting.append(task)
        if self._run is None:
            self._begin_next()

    def stop(self, stop: Stop) -> None:
        if waiting := next((task for task in self._waiting if task.attempt == stop.attempt), None):
            self._waiting.remove(waiting)
            self._report(Released(stop.attempt))
        elif self._run and self._run.task.attempt == stop.attempt and stop.mode != "recall":
            self._run.is_leaving = True

    def _begin_next(self) -> None:
        self._run = None
        if self._waiting:
            task, now = self._waiting.popleft(), self._clock.now
            steps = self._pool.steps_of(Shape.of(task.request))
            self._run = run = _VirtualTask(task, steps, self._pool.saved.get(task.job, 0), now, now)
            self._report(Progress(attempt=task.attempt, step=0, steps=1, fraction=0.0, steps_run=self._steps_run))
            self._take_step(run)

    def _take_step(self, run: _VirtualTask) -> None:
        run.step_began = self._clock.now
        self._card.compute(run.steps[run.taken].seconds, lambda: self._end_step(run))

    def _end_step(self, run: _VirtualTask) -> None:
        task, step = run.task, run.steps[run.taken]
        run.taken += 1
        self._steps_run += 1
        self._pool.busy_s += step.seconds
        self._report(
            Progress(
                attempt=task.attempt,
                step=run.taken,
                steps=task.request.num_inference_steps if step.is_inference_step else 1,
                fraction=step.fraction,
                steps_run=self._steps_run,
                seconds=self._clock.now - run.step_began,
                is_inference_step=step.is_inference_step,
            )
        )
        if run.taken == len(run.steps):
            self._pool.saved.pop(task.job, None)
            self._report(Finished(attempt=task.attempt, output=self._output(task), seconds=self._clock.now - run.began))
            self._begin_next()
        elif run.is_leaving and step.is_inference_step:
            self._pool.saved[task.job] = run.taken
            self._report(Checkpointed(task.job, self._pool.name))
            self._report(Released(task.attempt))
            self._begin_next()
        else:
            self._take_step(run)

    def _output(self, task: Assign) -> PayloadRef | FileInfo:
        if task.next is None:
            return _FILE
        return PayloadRef(
            producer=self._name, connector="shm", slot=task.slots[0], handle=b"", manifest=Manifest({}, 0)
        )
