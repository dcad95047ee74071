"""One request, through its reply, its job, the log, the metrics and a trace."""

import json

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.server import wait_for

POOLS = ["encoder", "denoiser", "decoder"]


def last_lines(service, job):
    def found():
        lines = [json.loads(line) for line in service.log.splitlines() if job in line and line.endswith("}")]
        return [line for line in lines if "outcome" in line]

    return wait_for(found)


def test_the_callers_id_is_in_the_reply_the_job_and_one_line_that_sums_it_up(service):
    asked = {"prompt": "followed", "size": "48x32", "num_frames": 3, "user": "u"}
    reply = service.bob.post("/v1/videos", json=asked, headers={"x-request-id": "order-7"})
    job = service.bob.finish(reply.json()["id"])
    (line,) = last_lines(service, job["id"])
    assert reply.headers["x-request-id"] == job["request_id"] == line["request_id"] == "order-7"
    expected = {"tenant": "bob", "user": "u", "outcome": "completed", "size": "48x32", "frames": 3, "steps": 4}
    assert line.items() >= expected.items() and list(line["stage_s"]) == list(line["stage_wait_s"]) == POOLS
    for odd in ("two words", "x" * 201, "é"):
        assert service.bob.get("/nowhere", headers={"x-request-id": odd}).headers["x-request-id"].startswith("req_")


def test_cancelled_and_failed_jobs_say_how_long_they_ran(service):
    for seed, fault in ((1, "raise"), (2, "hold")):
        service.steering.plant("spin 0.05", "denoiser", seed, 0)
        service.steering.plant(fault, "denoiser", seed, 1)
    failed, cancelled = (service.bob.submit(seed=seed) for seed in (1, 2))
    wait_for(lambda: service.bob.job(cancelled)["progress"] > 20)
    service.bob.post(f"/v1/videos/{cancelled}/cancel")
    for job, outcome in ((failed, "failed"), (cancelled, "cancelled")):
        (line,) = last_lines(service, job)
        assert line["outcome"] == outcome and line["stage_s"]["denoiser"] > 0 and line["device_s"] >= 0.05


def test_requests_are_counted_by_their_routes_pattern(service):
    labels = {"method": "DELETE", "route": "/v1/videos/{id}"}
    service.bob.delete("/v1/videos/one")
    before = service.metric("http_requests_total", **labels, status="404")
    service.bob.delete("/v1/videos/another")
    assert service.metric("http_requests_total", **labels, status="404") == before + 1
    assert service.metric("http_request_duration_seconds_count", **labels) >= 2


def test_each_pool_has_a_span_under_the_callers_trace(service):
    trace, parent = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    service.bob.post("/v1/videos/sync", json={"prompt": "traced"}, headers={"traceparent": f"00-{trace}-{parent}-01"})

    def spans():
        batches = [ExportTraceServiceRequest.FromString(post.body) for post in service.collector.posts]
        every = [span for one in batches for of in one.resource_spans for s in of.scope_spans for span in s.spans]
        return {span.name: span for span in every if span.trace_id.hex() == trace}

    job = wait_for(lambda: spans().get("job"))
    stays = [spans()[pool] for pool in POOLS]
    assert job.parent_span_id.hex() == parent and {stay.parent_span_id for stay in stays} == {job.span_id}
    times = [job.start_time_unix_nano, *(stay.start_time_unix_nano for stay in stays), job.end_time_unix_nano]
    assert times == sorted(times)
    assert {pair.key: pair.value.string_value for pair in job.attributes}["stagepipe.tenant"] == "bob"
