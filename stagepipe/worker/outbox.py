"""Sends a worker's reports.

While tasks take only milliseconds, a task's progress travels with its result. While steps are short, the listener
sends it, since waking the socket's thread would take a noticeable part of the compute thread's time.
"""

import threading
import time
from collections.abc import Callable

from stagepipe.protocol.from_worker import Finished, FromWorker, Progress, Reports, WorkReport

_QUICK_S = 0.005
_SHORT_STEP_S = 0.1
_LONGEST_HOLD_S = 0.02


class Outbox:
    """Holds back progress reports for a moment, and sends them together."""

    def __init__(self, send: Callable[[FromWorker], None]) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._held: list[WorkReport] = []
        self._held_since = 0.0
        self._was_quick = self._has_short_steps = self._may_hold = False

    def send(self, report: WorkReport) -> None:
        with self._lock:
            if isinstance(report, Progress) and report.step:
                self._has_short_steps = report.is_inference_step and report.seconds < _SHORT_STEP_S
            if isinstance(report, Progress) and self._may_hold and (self._was_quick or report.step):
                if not self._held:
                    self._held_since = time.monotonic()
                elif isinstance(last := self._held[-1], Progress) and (last.attempt, last.step) == (report.attempt, 0):
                    self._held.pop()  # A later step says as much.
                self._held.append(report)
                return
            if isinstance(report, Finished):
                self._was_quick = report.seconds < _QUICK_S
            self._held.append(report)
            self._flush()

    def flush_if_due(self) -> float | None:
        """The listener calls this before it waits. Returns how soon it must call again while there are tasks."""
        with self._lock:
            if self._held and time.monotonic() - self._held_since >= _LONGEST_HOLD_S:
                self._was_quick = False
            if self._held and not self._was_quick:
                self._flush()
            self._may_hold = self._was_quick or self._has_short_steps
            return _LONGEST_HOLD_S if self._may_hold else None

    def _flush(self) -> None:
        held, self._held = self._held, []
        self._send(Reports(held) if len(held) > 1 else held[0])
