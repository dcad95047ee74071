"""Keeps virtual time."""

import heapq
import itertools
from collections.abc import Callable

Action = Callable[[], object]


class Clock:
    """Runs actions at their virtual times.

    Actions that are due at the same time run in the order in which they were set.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Action]] = []
        self._numbers = itertools.count()
        self._repeating = 0

    @property
    def is_idle(self) -> bool:
        """Only what repeats is still to come."""
        return len(self._due) == self._repeating

    def at(self, when: float, action: Action) -> None:
        heapq.heappush(self._due, (max(when, self.now), next(self._numbers), action))

    def after(self, delay_s: float, action: Action) -> None:
        self.at(self.now + delay_s, action)

    def every(self, period_s: float, action: Action) -> None:
        def repeat() -> None:
            self.after(period_s, repeat)
            action()

        self._repeating += 1
        self.after(period_s, repeat)

    def advance(self, until: float) -> bool:
        """Run the next action. False if none is due by then."""
        if not self._due or self._due[0][0] > until:
            return False
        self.now, _, action = heapq.heappop(self._due)
        action()
        return True
