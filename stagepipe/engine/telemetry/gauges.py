"""The engine's present state, as Prometheus gauges."""

import asyncio
import contextlib
import mmap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from stagepipe.engine.engine import Engine
from stagepipe.engine.telemetry.metrics import PREFIX
from stagepipe.engine.telemetry.status import health_of, status_of


class Gauges(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine, now = self._engine, asyncio.get_running_loop().time()
        status, health = status_of(engine), health_of(engine)
        stages, pools = status.stages, engine.orchestrator.scheduler.pools
        replicas = engine.orchestrator.fleet.replicas.values()

        def by_stage(name: str, text: str, values: Iterable[float]) -> Metric:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"{PREFIX}_{name}", text, labels=["stage"])
            for stage, value in zip(stages, values, strict=True):
                family.add_metric([stage.name], value)
            return family

        for name, text, value in (
            ("serving", "1 while /health answers 200.", health.status in ("healthy", "degraded")),
            ("jobs_queued", "Jobs that no worker has begun.", status.jobs.queued),
            ("jobs_queued_limit", "limits.max_queued_jobs.", engine.plan.config.limits.max_queued_jobs),
            ("jobs_running", "Jobs that have begun and not ended.", status.jobs.running),
            ("cache_bytes", "Bytes in the prompt cache.", engine.orchestrator.scheduler.cache.nbytes),
        ):
            yield GaugeMetricFamily(f"{PREFIX}_{name}", text, value)
        yield by_stage("queue_depth", "Jobs in the stage's queue.", (stage.queued for stage in stages))
        yield by_stage("paused_jobs", "Jobs that have made way for others.", (stage.paused for stage in stages))
        yield by_stage("backlog_seconds", "Predicted work in it and upstream.", (stage.backlog_s for stage in stages))
        yield by_stage(
            "bottleneck", "1 for the stage that holds jobs up.", (s.name == status.bottleneck for s in stages)
        )
        yield by_stage("busy_ratio", "Share of recent time spent on jobs.", (stage.busy for stage in stages))
        yield by_stage("busy_seconds_total", "Worker time spent on jobs.", (pool.busy.seconds(now) for pool in pools))
        yield by_stage("cache_hits_total", "Jobs that skipped the stage.", (pool.cache_hits for pool in pools))
        yield by_stage("replicas_wanted", "Replicas asked for.", (stage.replicas for stage in health.stages))
        yield by_stage("replicas_ready", "Replicas that take work.", (stage.ready for stage in health.stages))
        yield by_stage(
            "crash_loop", "1 while a replica keeps dying.", (s.status == "crash_loop" for s in health.stages)
        )
        yield by_stage(
            "credits",
            "Jobs that the stage's workers can hold.",
            (
                pool.spec.credits * sum(w.state != "starting" for w in s.workers)
                for pool, s in zip(pools, stages, strict=True)
            ),
        )
        yield by_stage("credits_in_use", "Jobs that they hold.", (sum(len(w.jobs) for w in s.workers) for s in stages))
        yield by_stage("output_bytes", "Its outputs still in use.", [*(edge.bytes_in_use for edge in status.edges), 0])
        yield by_stage(
            "peak_memory_bytes", "The highest of any job, on the device.", engine.metrics.peak_memory_bytes.values()
        )
        yield by_stage(
            "resident_memory_bytes",
            "Host memory of the workers that the front process has started on its own host.",
            (sum(_resident_bytes(r.process.pid) for r in replicas if r.pool.name == stage.name) for stage in stages),
        )


class ByModel(Collector):
    """Several pipelines' metrics, told apart by a `model` label. The front process is counted once, with none."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._engines = engines

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for engine in self._engines:
            label = {"model": engine.plan.served_name}
            for family in engine.metrics.registry.collect():
                if family.name.startswith(f"{PREFIX}_process_"):
                    merged.setdefault(family.name, family)
                    continue
                joined = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                joined.samples += [sample._replace(labels=label | sample.labels) for sample in family.samples]
        yield from merged.values()


def _resident_bytes(pid: int) -> int:
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
    return 0
