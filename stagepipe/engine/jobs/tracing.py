"""Exports each job as an OpenTelemetry span, with a child for each of its stays on a worker.

The spans are made in the front process when the job leaves it, so workers need no exporter and no route to a collector.
"""

import logging
import os
import time

from stagepipe.engine.jobs.end_log import shape_of
from stagepipe.engine.jobs.tracker import ActiveJob

logger = logging.getLogger(__name__)

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")


class JobTracer:
    """Sends spans over OTLP/HTTP from a thread of the SDK's, which the usual OTEL_* variables configure."""

    def __init__(self) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.name": "stagepipe"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("stagepipe")

    def export(self, job: ActiveJob) -> None:
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        record, origin = job.record, job.record.origin
        ended_at = record.ended_at or time.time()
        caller = TraceContextTextMapPropagator().extract({"traceparent": origin.traceparent or ""})
        facts = {"model": record.model, "outcome": record.outcome if record.state.ended else "moved"}
        attributes = {
            f"stagepipe.{name}": value for name, value in (record.log_tags | facts | shape_of(record)).items() if value
        }
        root = self._tracer.start_span(
            "job", caller, trace.SpanKind.SERVER, attributes, start_time=_nanoseconds(record.created_at)
        )
        if record.failure and record.outcome == "failed":
            root.set_status(trace.StatusCode.ERROR, record.failure.code)
        for stay in job.timeline.spans:
            child = self._tracer.start_span(
                stay.stage,
                trace.set_span_in_context(root),
                attributes={"stagepipe.job": record.id, "stagepipe.stage": stay.stage, "stagepipe.worker": stay.worker},
                start_time=_nanoseconds(stay.start),
            )
            child.end(_nanoseconds(stay.end or ended_at))
        root.end(_nanoseconds(ended_at))

    def close(self) -> None:
        """It blocks until the last spans are sent, or the exporter's time-out has passed."""
        self._provider.shutdown()


def configured_tracer() -> JobTracer | None:
    """There is no default collector. The variables may be meant for other programs, so a missing extra is no error."""
    if not any(map(os.environ.get, _ENDPOINT_VARIABLES)) or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    try:
        return JobTracer()
    except ImportError:
        logger.warning("an OTLP endpoint is set, but no spans are sent without stagepipe's `otel` extra")
        return None


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
