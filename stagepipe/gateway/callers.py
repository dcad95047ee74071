"""Says on whose behalf a request runs, and what they may see."""

import re
import secrets
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from stagepipe.config.keys import Config
from stagepipe.errors import RequestError
from stagepipe.protocol.hosts import endpoint_of, endpoints_of, listed_url
from stagepipe.protocol.jobs import JobOrigin, JobRecord
from stagepipe.protocol.tenants import DEFAULT_TENANT

_REQUEST_ID = re.compile(r"[!-~]{1,200}")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_MOST_METADATA_BYTES = 16 * 1024


@dataclass(frozen=True)
class Caller:
    """Names the tenant of a request."""

    tenant: str | None = DEFAULT_TENANT
    """It is None for one with no key, on a route that needs none."""
    sees_all: bool = False
    """The admin key shows every tenant's jobs."""
    is_operator: bool = False
    """It may know of the load on the whole server."""

    def may_see(self, record: JobRecord) -> bool:
        """With no key only an image's URL gets this far, and to know that is to be allowed."""
        return self.sees_all or self.tenant in (None, record.origin.tenant)


CALLER: ContextVar[Caller] = ContextVar("caller", default=Caller())  # noqa: B039 - it is frozen
"""Each request has a context of its own. Jobs are looked up through this, so that no route can forget to."""
_TRACE: ContextVar[tuple[str | None, str | None]] = ContextVar("trace", default=(None, None))
_ID = web.RequestKey("request_id", str)


def request_id(request: web.BaseRequest) -> str:
    """The caller's own, unless that could not stand in a header or a log line."""
    if _ID not in request:
        given = request.headers.get("x-request-id", "")
        request[_ID] = given if _REQUEST_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
    return request[_ID]


@web.middleware
async def follow(request: web.Request, handler: Handler) -> web.StreamResponse:
    parent = _TRACEPARENT.match(request.headers.get("traceparent", ""))
    _TRACE.set((request_id(request), parent[0] if parent else None))
    return await handler(request)


async def add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["x-request-id"] = request_id(request)


def origin_of(config: Config, user: str | None, metadata: dict[str, Any] | None, webhook_url: str | None) -> JobOrigin:
    """For a job that the present request starts."""
    try:
        if len(msgspec.json.encode(metadata)) > _MOST_METADATA_BYTES:
            raise RequestError(f"metadata: is more than {_MOST_METADATA_BYTES} bytes as JSON", param="metadata")
    except (UnicodeError, RecursionError):
        raise RequestError("metadata: is not valid Unicode text, or is nested too deeply", param="metadata") from None
    if webhook_url and not _is_called(webhook_url, config.webhooks.hosts):
        message = "webhook_url: this server does not call that host (webhooks.hosts)"
        raise RequestError(message, param="webhook_url", code="invalid_webhook_url")
    request, traceparent = _TRACE.get()
    return JobOrigin(
        tenant=CALLER.get().tenant or DEFAULT_TENANT,
        request_id=request,
        traceparent=traceparent,
        user=user or None,
        metadata=metadata,
        webhook_url=webhook_url or None,
    )


def _is_called(address: str, hosts: list[str]) -> bool:
    """Each listed endpoint has a sender, and a host that ends in a dot passes for a listed one but has none."""
    url = listed_url(address, hosts)
    return url is not None and endpoint_of(url) in endpoints_of(hosts)
