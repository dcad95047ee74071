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
_HEAD_CHECK_S = 0.05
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
        self._head_bytes = 0
        self._head_timer: asyncio.TimerHandle | None = None
        """It runs until the next request's line and headers have all come."""

    def begin(self, request: web.Request) -> None:
        self._body, self._head_bytes = request.content, 0
        self._abort_after(None)

    def abort(self) -> None:
        if self.transport:
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._abort_after(self._limiter.settings.read_timeout_s)
        self._limiter.on_open(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._body = None
        self._abort_after(None)
        self._limiter.on_close(self)

    def data_received(self, data: bytes) -> None:
        """aiohttp bounds each header, but would keep megabytes of them. A head that is whole cancels the timer."""
        if self._body is None or self._body.is_eof():
            was_short, self._head_bytes = self._head_bytes <= _LONGEST_HEAD, self._head_bytes + len(data)
            if was_short and self._head_bytes > _LONGEST_HEAD:
                self._abort_after(_HEAD_CHECK_S)
        super().data_received(data)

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

    def _abort_after(self, delay_s: float | None) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        self._head_timer = None if delay_s is None else asyncio.get_running_loop().call_later(delay_s, self.abort)


def _raise_descriptor_limit() -> int:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS states a hard limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
