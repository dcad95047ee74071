"""Defines the Prometheus counters and histograms. Gauges are read from the engine at each scrape, in `gauges.py`."""

import itertools
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from stagepipe.protocol import from_worker
from stagepipe.protocol.jobs import JobRecord, JobState
from stagepipe.protocol.manifest import PayloadRef
from stagepipe.scheduler import commands

PREFIX = "stagepipe"

_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 150, 300, 600, 1200)
_RETRY_CAUSES = ("worker_crashed", "out_of_memory", "input_lost", "storage")


class EngineMetrics:
    """Counts what workers report and how jobs end.

    Every series exists from the start, so that a rate sees its first event.
    """

    def __init__(self, stages: Sequence[str]) -> None:
        self.registry = CollectorRegistry()
        self.peak_memory_bytes = dict.fromkeys(stages, 0.0)
        ProcessCollector(PREFIX, registry=self.registry)
        by_stage = {"stage": stages}
        outcomes = [*(state.value for state in JobState if state.ended), "refused"]
        self._jobs = self._counter("jobs", "Jobs that have ended.", outcome=outcomes)
        self.rejections = self._counter("rejections", "Jobs refused because the queue was full.")
        self.webhooks = self._counter("webhooks", "Tries to deliver one.", outcome=("delivered", "retried", "given_up"))
        self.adoptions = self._counter("adoptions", "Jobs taken from another server, or from an earlier run.")
        self.restarts = self._counter("worker_restarts", "Workers that died or were killed.", **by_stage)
        self._autoscalings = self._counter("autoscalings", "Decisions.", **by_stage, direction=("up", "down"))
        self._retries = self._counter("retries", "Jobs that were tried again.", **by_stage, cause=_RETRY_CAUSES)
        self._resumes = self._counter("resumes", "Jobs that went on from a checkpoint midway.", **by_stage)
        self._preemptions = self._counter("preemptions", "Jobs paused for a more urgent one.", **by_stage)
        self._sent = self._counter("transfer_bytes", "Bytes handed to the next stage.", **by_stage)
        self._transfer = self._counter("transfer_seconds", "Time in hand-offs.", **by_stage, direction=("in", "out"))
        self._latency = self._histogram("job_duration_seconds", "From acceptance to the result.", ())
        self._wait = self._histogram("queue_wait_seconds", "A job's wait for a worker of the stage.", stages)
        self._stage = self._histogram("stage_duration_seconds", "A job's last stay on a worker of the stage.", stages)
        self._step = self._histogram("step_duration_seconds", "One step.", stages)

    def on_report(self, stage: str, report: from_worker.WorkReport) -> None:
        match report:
            case from_worker.Progress() if report.step:
                self._step.labels(stage).observe(report.seconds)
                if report.resumed:
                    self._resumes.labels(stage).inc()
            case from_worker.OutputChunk():
                self._sent.labels(stage).inc(report.ref.manifest.nbytes)
            case from_worker.Finished():
                self._stage.labels(stage).observe(report.seconds)
                self._transfer.labels(stage, "in").inc(report.receive_s)
                self.peak_memory_bytes[stage] = max(self.peak_memory_bytes[stage], report.peak_memory_mb * 2**20)
                if isinstance(report.output, PayloadRef):
                    self._transfer.labels(stage, "out").inc(report.send_s)
                    self._sent.labels(stage).inc(report.output.manifest.nbytes)

    def on_command(self, update: commands.JobUpdate | commands.FileCommand) -> None:
        match update:
            case commands.JobStarted():
                self._wait.labels(update.pool).observe(update.waited_s)
            case commands.JobLeftWorker(was_preempted=True):
                self._preemptions.labels(update.pool).inc()
            case commands.JobRetried(_, cause):
                self._retries.labels(cause.stage, cause.code).inc()

    def on_autoscaling(self, stage: str, direction: str) -> None:
        self._autoscalings.labels(stage, direction).inc()

    def on_end(self, record: JobRecord) -> None:
        self._jobs.labels(record.outcome).inc()
        if record.state is JobState.COMPLETED and record.ended_at:
            self._latency.observe(max(record.ended_at - record.created_at, 0))

    def _counter(self, name: str, text: str, **labels: Sequence[str]) -> Counter:
        counter = Counter(name, text, list(labels), namespace=PREFIX, registry=self.registry)
        for values in itertools.product(*labels.values()) if labels else ():
            counter.labels(*values)
        return counter

    def _histogram(self, name: str, text: str, stages: Sequence[str]) -> Histogram:
        labels = ["stage"] if stages else []
        histogram = Histogram(name, text, labels, namespace=PREFIX, registry=self.registry, buckets=_BUCKETS)
        for stage in stages:
            histogram.labels(stage)
        return histogram
