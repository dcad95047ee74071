"""How much of the time a pool's workers have a job running. It is brought up to date by events, never by a timer."""

import math
from dataclasses import dataclass

_MEMORY_S = 10.0


@dataclass
class BusyMeter:
    workers: int = 0
    """Those with a job running."""
    _out_of: int = 0
    _since: float = 0.0
    _seconds: float = 0.0
    _share: float = 0.0

    def seconds(self, now: float) -> float:
        return self._seconds + self.workers * (now - self._since)

    def share(self, now: float) -> float:
        """From 0 to 1, with the last ten seconds weighing most."""
        level = self.workers / max(self._out_of, self.workers, 1)
        return level + (self._share - level) * math.exp(min(self._since - now, 0) / _MEMORY_S)

    def update(self, change: int, out_of: int, now: float) -> None:
        self._seconds, self._share, self._since = self.seconds(now), self.share(now), now
        self.workers += change
        self._out_of = out_of
