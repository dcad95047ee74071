"""Decides how many replicas each pool should have. Like the scheduler, it is told the time and returns what to do.

A pool grows only when it is behind, and shrinks only after a calm spell. Between the two nothing changes, so the
noise in the load cannot make it flap.
"""

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stagepipe.protocol.policies import Autoscale
from stagepipe.scheduler.state import PoolState, ScheduledJob

TARGET_UTILISATION, _TOO_BUSY = 0.8, 0.95
_LOADS_TO_CLEAR = 4
"""A backlog is to be cleared in this many loading times. Replicas for any sooner would come just to leave again."""
_RECENT_JOBS, _LASTING_JOBS = 3, 30
"""The least lengths of the two windows, in jobs: a shorter one would hold too few arrivals to tell load from chance."""
_DONOR_MARGIN = 0.8


@dataclass(frozen=True)
class PoolCapacity:
    """Says what a pool has, and what another replica would take."""

    replicas: int
    """Those that are still loading count too."""
    load_s: float
    needs_device: bool = False
    own_devices: int = 0
    """Replicas that have a card to themselves."""
    outside: int = 0
    """Outside workers, which are there besides `replicas`, and are not ours to scale."""


@dataclass(frozen=True)
class Decision:
    """Gives a pool's new size, with the reason."""

    pool: str
    replicas: int
    reason: str


@dataclass
class _History:
    """Remembers one pool's recent load and decisions."""

    calm_since: float
    idle_since: float
    arrived: list[tuple[float, float, int]]
    """Times, with the seconds of work and the jobs that had arrived by each."""

    def rate(self, window_s: float) -> float:
        """Seconds of work that arrived in each second."""
        return max(self.arrived[-1][1] - self.arrived[self.index_before(window_s)][1], 0) / window_s

    def jobs(self, window_s: float) -> int:
        return self.arrived[-1][2] - self.arrived[self.index_before(window_s)][2]

    @property
    def job_s(self) -> float:
        return max(self.arrived[-1][1] - self.arrived[0][1], 0) / max(self.jobs(math.inf), 1)

    def uncertainty(self, window_s: float) -> float:
        """Two standard deviations of a count of random arrivals, as a share of it."""
        return 2 / math.sqrt(max(self.jobs(window_s), 4))

    def index_before(self, window_s: float) -> int:
        return max(bisect.bisect(self.arrived, (self.arrived[-1][0] - window_s, math.inf)) - 1, 0)


@dataclass(eq=False)
class _Forecast:
    """Holds what one pool is expected to need."""

    pool: PoolState
    least: int
    most: int
    capacity: PoolCapacity
    replicas: int
    """Here, and in the two limits, outside workers count too."""
    jobs: int
    waiting_s: float
    patience_s: float
    """The backlog for each replica that is borne without scaling up. Less would be gone before a new one loaded."""
    long_window_s: float
    need: float
    """The replicas that the recent load needs."""
    long_window_need: float
    long_window_rate: float
    wanted: int = 0

    @property
    def has_backlog(self) -> bool:
        return self.waiting_s >= self.patience_s * self.replicas

    @property
    def is_behind(self) -> bool:
        return self.jobs > 0 and (self.has_backlog or self.long_window_rate > _TOO_BUSY * self.replicas)

    @property
    def why_behind(self) -> str:
        if self.has_backlog:
            return f"{self.jobs} jobs are in it or on their way, with {self.waiting_s:.0f} s of work waiting"
        return f"the load of the last {self.long_window_s:.0f} s would keep {self.long_window_rate:.1f} replicas busy"

    def pressure(self, replicas: int) -> float:
        return self.need / replicas if replicas else math.inf if self.jobs else 0.0

    def fit(self, need: float) -> int:
        least = max(self.least, self.jobs > 0)
        return min(max(math.ceil(need - 1e-6), least), self.most)


class Autoscaler:
    """Sizes the pools that have an autoscale rule."""

    def __init__(self, pools: Sequence[PoolState], rules: Mapping[str, Autoscale], now: float) -> None:
        self._pools = pools
        self._rules = rules
        self._history = {pool.name: _History(now, now, [(now, pool.arrived_s, pool.arrived_jobs)]) for pool in pools}

    def reset_cooldown(self, pool: str, now: float) -> None:
        """Its size has been set, so its calm spell starts again."""
        self._history[pool].calm_since = now

    def decide(
        self, now: float, capacities: Mapping[str, PoolCapacity], free: int = 0, freeing: int = 0
    ) -> list[Decision]:
        """`free` devices have no worker, and `freeing` ones only a worker that is leaving."""
        # More replicas are of no use to a job that waits for an empty pool which nothing here can fill.
        stalled = [
            job
            for pool in self._pools
            for job in pool.parked
            if job.is_held or (pool.parks_its_jobs and pool.name not in self._rules)
        ]
        for pool in self._pools:
            history = self._history[pool.name]
            if _jobs_ahead(pool, stalled) or pool.arrived_jobs != history.arrived[-1][2]:
                history.idle_since = now
            history.arrived.append((now, pool.arrived_s, pool.arrived_jobs))
        forecasts = [self._forecast(pool, capacities, stalled) for pool in self._pools]
        # No pool gets its work faster than the slowest of those that every job needs can pass it on.
        needed = [forecast for forecast in forecasts if forecast.need and not forecast.pool.is_optional]
        throughput_cap = min([1.0, *(forecast.most / forecast.need for forecast in needed)])
        forecasts = [forecast for forecast in forecasts if forecast.pool.name in self._rules]
        for forecast in forecasts:
            need = forecast.need if forecast.has_backlog else min(forecast.need, forecast.long_window_need)
            forecast.wanted = forecast.fit(min(need * throughput_cap, forecast.jobs))
            if forecast.is_behind and forecast.wanted >= forecast.replicas:
                self.reset_cooldown(forecast.pool.name, now)
        reasons = self._grow(forecasts, free, freeing)
        for forecast in forecasts:
            if forecast not in reasons and (reason := self._shrink(forecast, throughput_cap, now)):
                reasons[forecast] = reason
        for forecast in reasons:
            self.reset_cooldown(forecast.pool.name, now)
        return [
            Decision(forecast.pool.name, forecast.replicas - forecast.capacity.outside, reason)
            for forecast, reason in reasons.items()
        ]

    def _forecast(
        self, pool: PoolState, capacities: Mapping[str, PoolCapacity], stalled: list[ScheduledJob]
    ) -> _Forecast:
        capacity, history = capacities[pool.name], self._history[pool.name]
        rule = self._rules.get(pool.name) or Autoscale(min=capacity.replicas, max=capacity.replicas)
        # The slowest pool sets the windows of all, or a burst would seem larger in those that are quick.
        load_s = max(known.load_s for known in capacities.values())
        job_s = max(known.job_s for known in self._history.values())
        recent_s = max(load_s, _RECENT_JOBS * job_s, *(known.target_wait_s for known in self._rules.values()))
        long_window_s = max(rule.scale_down_s, _LASTING_JOBS * job_s)
        del history.arrived[: history.index_before(max(recent_s, long_window_s))]

        tasks = [task for worker in pool.workers for task in worker.tasks.values() if task.started and task.current]
        running_s = sum(task.job.left_s(pool) for task in tasks)
        waiting_s = max(pool.backlog_s - running_s - sum(job.left_s(pool) for job in stalled), 0)
        to_clear = waiting_s / max(rule.target_wait_s, _LOADS_TO_CLEAR * load_s, _RECENT_JOBS * job_s)
        rates = history.rate(recent_s), history.rate(long_window_s)
        need, long_window_need = (
            max(rate / TARGET_UTILISATION, max(rate, pool.busy.workers) * bool(to_clear) + to_clear) for rate in rates
        )
        patience_s = rule.target_wait_s + max(capacity.load_s, history.job_s)
        return _Forecast(
            pool,
            rule.min + capacity.outside,
            rule.max + capacity.outside,
            capacity,
            capacity.replicas + capacity.outside,
            _jobs_ahead(pool, stalled),
            waiting_s,
            patience_s,
            long_window_s,
            need,
            long_window_need,
            rates[1],
        )

    def _grow(self, forecasts: list[_Forecast], free: int, freeing: int) -> dict[_Forecast, str]:
        """One replica at a time, each to the pool that is pressed hardest."""
        reasons: dict[_Forecast, str] = {}
        short = []
        behind = [forecast for forecast in forecasts if forecast.is_behind and forecast.replicas < forecast.wanted]
        while behind:
            worst = max(behind, key=lambda forecast: forecast.pressure(forecast.replicas))
            if worst.capacity.needs_device and not free and worst.replicas:  # A pool with none shares a card.
                short.append(worst)
                behind.remove(worst)
                continue
            free = max(free - worst.capacity.needs_device, 0)
            reasons.setdefault(worst, worst.why_behind)
            worst.replicas += 1
            if worst.replicas == worst.wanted:
                behind.remove(worst)
        if short and not freeing and (donor := _donor([o for o in forecasts if o not in reasons], short[0])):
            donor.replicas -= 1
            reasons[donor] = f"no device is free, and '{short[0].pool.name}' needs one more than it does"
        return reasons

    def _shrink(self, forecast: _Forecast, throughput_cap: float, now: float) -> str | None:
        calm_s, history = forecast.long_window_s, self._history[forecast.pool.name]
        # Without the margin, a lull that is only chance would take a replica that must soon come back.
        need = max(forecast.need, forecast.long_window_need * (1 + history.uncertainty(calm_s))) * throughput_cap
        if now - history.idle_since >= (idle_s := self._rules[forecast.pool.name].scale_down_s):
            calm_s, need = idle_s, 0.0
        enough = forecast.fit(max(need, forecast.pool.busy.workers))
        if enough >= forecast.replicas or now - history.calm_since < calm_s:
            return None
        forecast.replicas = enough
        return f"the load of the last {calm_s:.0f} s needs at most {need:.1f} replicas"


def _jobs_ahead(pool: PoolState, stalled: list[ScheduledJob]) -> int:
    return pool.jobs_ahead - sum(job.fraction_done[pool.index] < 1 for job in stalled)


def _donor(forecasts: list[_Forecast], needy: _Forecast) -> _Forecast | None:
    """With one less it must still be clearly better off than the needy pool is, or they would swap for ever."""
    limit = _DONOR_MARGIN * needy.pressure(needy.replicas)
    able = [
        forecast
        for forecast in forecasts
        if forecast.capacity.own_devices
        and forecast.replicas > forecast.least
        and forecast.pressure(forecast.replicas - 1) < limit
    ]
    return min(able, key=lambda forecast: forecast.pressure(forecast.replicas - 1), default=None)
