"""Sends server-sent events in the one form that every client reads: a line of `data:` each, and `[DONE]` last."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

import msgspec
from aiohttp import web

from stagepipe.errors import UnavailableError
from stagepipe.gateway.responses.base64_json import Base64Json
from stagepipe.gateway.responses.replies import ErrorReply, HttpError, http_error

logger = logging.getLogger(__name__)

_KEEP_ALIVE_S = 15
_WRITE_BYTES = 2**16
"""What is written is copied for its HTTP framing, and the copy stays for as long as the client is behind."""
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream:
    """Writes events to one open response."""

    def __init__(self) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self._writing = asyncio.Lock()

    async def send(self, data: object, event_id: str | None = None, inliner: Base64Json | None = None) -> None:
        """Waits while the client is behind, so that nothing piles up here."""
        prefix = f"id: {event_id}\ndata: ".encode() if event_id else b"data: "
        async with self._writing:
            if inliner is None:
                event = memoryview(b"".join((prefix, msgspec.json.encode(data), b"\n\n")))
                for start in range(0, len(event), _WRITE_BYTES):
                    await self.response.write(event[start : start + _WRITE_BYTES])
                return
            await self.response.write(prefix)
            async for piece in inliner.encode(data):
                await self.response.write(piece)
            await self.response.write(b"\n\n")

    async def keep_alive(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(_KEEP_ALIVE_S)
                async with self._writing:
                    await self.response.write(b": keep-alive\n\n")


@contextlib.asynccontextmanager
async def event_stream(request: web.Request) -> AsyncIterator[EventStream]:
    """An error inside the block becomes the stream's last event, since the status has been sent."""
    stream = EventStream()
    await stream.response.prepare(request)
    keeping_alive = asyncio.create_task(stream.keep_alive())
    try:
        yield stream
    except (HttpError, UnavailableError) as error:
        await stream.send(ErrorReply(http_error(error).detail()))
    except ConnectionError:
        raise
    except Exception:
        logger.exception("a stream failed")
        await stream.send(ErrorReply(HttpError(500, "internal_error", "the server failed; see its log").detail()))
    finally:
        keeping_alive.cancel()
    await stream.response.write_eof(b"data: [DONE]\n\n")
