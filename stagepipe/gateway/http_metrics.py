"""Counts and times the gateway's requests."""

import time

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Counter, Histogram

_BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)
_CLIENT_LEFT = 499
"""This is nginx's status for a request that got no answer because its client had gone."""


class HttpMetrics:
    """Labels requests by their route's pattern, so that no client can add series."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._requests = Counter(
            "stagepipe_http_requests",
            "Requests that have ended.",
            ["method", "route", "status"],
            registry=self.registry,
        )
        self._seconds = Histogram(
            "stagepipe_http_request_duration_seconds",
            "Until a reply is ready to be sent, or a stream has ended.",
            ["method", "route"],
            registry=self.registry,
            buckets=_BUCKETS,
        )

    @web.middleware
    async def count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        began, status, resource = time.perf_counter(), _CLIENT_LEFT, request.match_info.route.resource
        labels = request.method if request.method in hdrs.METH_ALL else "other", resource.canonical if resource else ""
        try:
            response = await handler(request)
            status = response.status
            return response
        finally:
            self._requests.labels(*labels, status).inc()
            self._seconds.labels(*labels).observe(time.perf_counter() - began)
