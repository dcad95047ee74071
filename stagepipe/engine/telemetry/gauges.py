"""Shows the engine's snapshot as Prometheus gauges, and joins the metrics of several pipelines."""

import contextlib
import mmap
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from prometheus_client import Metric, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from stagepipe.engine.telemetry.metrics import PREFIX
from stagepipe.engine.telemetry.snapshot import PoolSnapshot, Snapshot
from stagepipe.engine.telemetry.status import health_of


class Gauges(Collector):
    """Takes a snapshot at each scrape."""

    def __init__(self, take_snapshot: Callable[[], Snapshot]) -> None:
        self._take_snapshot = take_snapshot

    def collect(self) -> Iterator[Metric]:
        snapshot = self._take_snapshot()

        def by_stage(name: str, text: str, value_of: Callable[[PoolSnapshot], float]) -> Metric:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"{PREFIX}_{name}", text, labels=["stage"])
            for pool in snapshot.pools:
                family.add_metric([pool.plan.name], value_of(pool))
            return family

        for name, text, value in (
            ("serving", "1 while /health answers 200.", health_of(snapshot).status in ("healthy", "degraded")),
            ("jobs_queued", "Jobs that no worker has begun.", snapshot.queued_jobs),
            ("jobs_queued_limit", "limits.max_queued_jobs.", snapshot.plan.config.limits.max_queued_jobs),
            ("jobs_running", "Jobs that have begun and not ended.", snapshot.running_jobs),
            ("cache_bytes", "Bytes in the prompt cache.", snapshot.cache_bytes),
        ):
            yield GaugeMetricFamily(f"{PREFIX}_{name}", text, value)
        yield by_stage("queue_depth", "Jobs in the stage's queue.", lambda pool: pool.queued)
        yield by_stage("paused_jobs", "Jobs that have made way for others.", lambda pool: pool.paused)
        yield by_stage("backlog_seconds", "Predicted work in it and upstream.", lambda pool: pool.backlog_s)
        yield by_stage(
            "bottleneck", "1 for the stage that holds jobs up.", lambda p: p.plan.name == snapshot.bottleneck
        )
        yield by_stage("busy_ratio", "Share of recent time spent on jobs.", lambda pool: pool.busy_ratio)
        yield by_stage("busy_seconds_total", "Worker time spent on jobs.", lambda pool: pool.busy_s)
        yield by_stage("cache_hits_total", "Jobs that skipped the stage.", lambda pool: pool.cache_hits)
        yield by_stage("replicas_wanted", "Replicas asked for.", lambda pool: pool.replicas)
        yield by_stage("replicas_ready", "Replicas that take work.", lambda pool: pool.ready)
        yield by_stage("crash_loop", "1 while a replica keeps dying.", lambda pool: pool.in_crash_loop)
        yield by_stage("credits", "Jobs that the stage's workers can hold.", _credits_of_started_workers)
        yield by_stage("credits_in_use", "Jobs that they hold.", lambda pool: pool.credits_in_use)
        yield by_stage("output_bytes", "Its outputs still in use.", lambda pool: pool.output_bytes)
        yield by_stage(
            "peak_memory_bytes",
            "The highest of any job, on the device.",
            lambda p: snapshot.peak_memory_bytes[p.plan.name],
        )
        yield by_stage(
            "resident_memory_bytes",
            "Host memory of the workers that the front process has started on its own host.",
            lambda pool: sum(map(_resident_bytes, pool.local_pids)),
        )


class _ByModel(Collector):
    """Tells several pipelines' metrics apart by a `model` label. The front process is counted once, with none."""

    def __init__(self, collectors: Mapping[str, Collector]) -> None:
        self._collectors = collectors

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for model, collector in self._collectors.items():
            for family in collector.collect():
                if family.name.startswith(f"{PREFIX}_process_"):
                    merged.setdefault(family.name, family)
                    continue
                joined = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                joined.samples += [
                    sample._replace(labels={"model": model} | sample.labels) for sample in family.samples
                ]
        yield from merged.values()


def metrics_of(collectors: Mapping[str, Collector]) -> bytes:
    """The text of a scrape, from each model's metrics."""
    disable_created_metrics()
    first, *others = collectors.values()
    return generate_latest(_ByModel(collectors) if others else first)


def _credits_of_started_workers(pool: PoolSnapshot) -> int:
    return pool.plan.credits * sum(worker.state != "starting" for worker in pool.workers)


def _resident_bytes(pid: int) -> int:
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
    return 0
