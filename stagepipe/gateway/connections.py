"""Bounds the gateway's connections, so that idle or stalled clients take nothing from the others."""

import asyncio
import contextlib
import logging
import resource
from collections import OrderedDict

from aiohttp import StreamReader, web
from aiohttp.typedefs import Handler

from stagepipe.config.keys import Http
from stagepipe.gateway.responses.replies import HttpError, error_reply

logger = logging.getLogger(__name__)

PROBES = ("/health", "/ready", "/liveness", "/metrics")

_SPARE_CONNECTIONS = 64
"""Past the cap, these serve the probes and carry the refusals."""
_OTHER_DESCRIPTORS = 256
"""For workers, the job store and the logs."""
_LONGEST_HEADER = 32 * 1024  # A browser sends the cookies of every app on localhost.
_LONGEST_HEAD = 2 * _LONGEST_HEADER
_MOST_DESCRIPTORS_ON_MACOS = 10_240
"""It states a hard limit that it does not grant."""
_READ_BUFFER_BYTES = 64 * 1024


class ConnectionLimiter:
    """Caps the requests in progress. When sockets run short, it closes the one that has been idle longest."""

    def __init__(self, settings: Http) -> None:
        self.settings = settings
        self.busy: set[HttpConnection] = set()
        self._idle: OrderedDict[HttpConnection, None] = OrderedDict()
        # A request may hold a file open beside its socket.
        affordable = max((_raise_descriptor_limit() - _OTHER_DESCRIPTORS - _SPARE_CONNECTIONS) // 2, 8)
        self._cap = min(settings.max_connections, affordable)
        self._cause = "http.max_connections" if affordable >= settings.max_connections else "ulimit -n"
        if affordable < settings.max_connections:
            logger.info("the limit on open files (ulimit -n) allows %d requests at once", affordable)

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = request.protocol
        assert isinstance(connection, HttpConnection)
        is_full = len(self.busy) >= self._cap
        self._idle.pop(connection, None)
        self.busy.add(connection)
        connection.begin(request)
        if is_full and request.path not in PROBES:
            message = f"the server is busy with {self._cap} requests ({self._cause}); try again later"
            reply = error_reply(HttpError(503, "too_many_connections", message, headers={"Retry-After": "1"}))
            reply.force_close()
            return reply
        return await handler(request)

    def on_open(self, connection: "HttpConnection") -> None:
        self._idle[connection] = None
        if len(self._idle) + len(self.busy) > self._cap + _SPARE_CONNECTIONS:
            self._idle.popitem(last=False)[0].abort()

    def on_reply_sent(self, connection: "HttpConnection") -> None:
        if connection in self.busy:
            self.busy.remove(connection)
            self._idle[connection] = None

    def on_close(self, connection: "HttpConnection") -> None:
        self._idle.pop(connection, None)
        self.busy.discard(connection)


class HttpConnection(web.RequestHandler):
    """Extends aiohttp's connection with the time-outs and the error form that it has no setting for."""

    def __init__(self, server: web.Server, limiter: ConnectionLimiter) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=limiter.settings.idle_timeout_s,
            access_log=None,  # type: ignore[arg-type]
            max_field_size=_LONGEST_HEADER,
            read_bufsize=_READ_BUFFER_BYTES,
        )
        self._limiter = limiter
        self._body: StreamReader | None = None
        self._has_new_request = False
        """Its headers have been parsed, and its handler has not begun."""
        self._head_bytes = 0
        self._head_timer: asyncio.TimerHandle | None = None
        """It runs until the first request's line and headers have all come."""

    def begin(self, request: web.Request) -> None:
        self._body, self._has_new_request = request.content, False

    def abort(self) -> None:
        if self.transport:
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._head_timer = asyncio.get_running_loop().call_later(self._limiter.settings.read_timeout_s, self.abort)
        self._limiter.on_open(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._body = None
        self._cancel_timer()
        self._limiter.on_close(self)

    def data_received(self, data: bytes) -> None:
        """aiohttp bounds each header, but would keep megabytes of them."""
        is_head = not self._has_new_request and (self._body is None or self._body.is_eof())
        requests = self._request_count
        super().data_received(data)
        if self._request_count > requests:
            self._has_new_request, self._head_bytes = True, 0
            self._cancel_timer()
        elif is_head:
            self._head_bytes += len(data)
            if self._head_bytes > _LONGEST_HEAD:
                self.abort()

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        try:
            return await super().finish_response(request, resp, start_time)
        finally:
            self._limiter.on_reply_sent(self)

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """For what never reached a route, or left it because the client had gone."""
        if isinstance(exc, ConnectionError):
            raise exc
        if status != 400:
            return super().handle_error(request, status, exc, message)
        reply = error_reply(HttpError(400, "invalid_request", f"the request cannot be read: {message!s:.200}"))
        reply.force_close()
        return reply

    def _cancel_timer(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None


def _raise_descriptor_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, max(soft, _MOST_DESCRIPTORS_ON_MACOS)):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
    return soft
