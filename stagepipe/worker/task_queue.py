"""Holds the tasks that a worker holds, shared by the thread that hears of them and the threads that carry them out."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal

from stagepipe.protocol.to_worker import Assign
from stagepipe.worker.stage_runner import ResumePoint


class StoppedError(Exception):
    """Unwinds a task that the front process has taken back."""


@dataclass(eq=False)
class AssignedTask:
    """Holds an Assign, its prefetched inputs, and what has been asked of it since."""

    assign: Assign
    warnings: list[str]
    watched: bool
    inputs: deque[Future[ResumePoint]] = field(default_factory=deque)
    chunks_announced: int = 1
    receive_s: float = 0.0
    consumed: int = 0
    """Chunks of its output that the consumer has let go of."""
    stop: Literal["abort", "suspend"] | None = None
    preempt: bool = False


class TaskQueue:
    """Passes tasks from the listener to the compute thread."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._held: dict[int, AssignedTask] = {}
        self._waiting: deque[AssignedTask] = deque()
        self._is_closed = False

    def attempts(self) -> tuple[int, ...]:
        with self._changed:
            return tuple(self._held)

    def get(self, attempt: int) -> AssignedTask | None:
        return self._held.get(attempt)

    def add(self, task: AssignedTask) -> None:
        with self._changed:
            self._held[task.assign.attempt] = task
            self._waiting.append(task)
            self._changed.notify()

    def waiting(self) -> list[AssignedTask]:
        with self._changed:
            return list(self._waiting)

    def take(self, task: AssignedTask) -> bool:
        """True if the task was still waiting. It is now the caller's, to begin or to give back."""
        with self._changed:
            if waiting := task in self._waiting:
                self._waiting.remove(task)
            return waiting

    def remove(self, task: AssignedTask) -> None:
        with self._changed:
            del self._held[task.assign.attempt]

    def wake(self) -> None:
        """Call it after changing a task."""
        with self._changed:
            self._changed.notify()

    def close(self) -> None:
        """Drop all work, and take no more."""
        with self._changed:
            self._is_closed = True
            self._waiting.clear()
            for task in self._held.values():
                task.stop = "abort"
            self._changed.notify()

    def stays_idle(self, seconds: float) -> bool:
        """Waits that long at most for a task to begin. A queue that is closed stays idle."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed, seconds)
            return not self._waiting

    def next_task(self) -> AssignedTask | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            return self._waiting.popleft() if self._waiting else None

    def wait(self, task: AssignedTask, condition: Callable[[], object]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: task.stop or condition())
        if task.stop:
            raise StoppedError
