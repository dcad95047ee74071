"""A closed-loop HTTP client. It shares the cores with the server, so it does no more than it must."""

import asyncio
import itertools
import json
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import uvloop

_CONTENT_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_numbers = itertools.count()


@dataclass(frozen=True)
class Endpoint:
    """Each request's prompt gets a number of its own, so that no cache can answer it."""

    port: int
    path: str
    fields: Mapping[str, object]


@dataclass
class Outcome:
    latencies_s: list[float] = field(default_factory=list)
    replied_at_s: list[float] = field(default_factory=list)
    """Counted from the start of the run."""
    last_body: bytes = b""

    @property
    def per_second(self) -> float:
        return len(self.replied_at_s) / self.replied_at_s[-1]


def drive(
    endpoint: Endpoint,
    clients: int,
    *,
    seconds: float = math.inf,
    requests: int | None = None,
    timeout_s: float | None = 600,
) -> Outcome:
    """Send until either limit is reached, and wait for the last reply."""
    outcome, began = Outcome(), time.perf_counter()
    tickets = itertools.count() if requests is None else iter(range(requests))
    before, after = json.dumps({**endpoint.fields, "prompt": f"{endpoint.fields['prompt']} \0"}).split(r"\u0000")
    head = f"POST {endpoint.path} HTTP/1.1\r\nHost: 127.0.0.1:{endpoint.port}\r\nContent-Type: application/json\r\n"

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", endpoint.port)
        for _ in tickets:
            body = f"{before}{next(_numbers)}{after}"
            sent = time.perf_counter()
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            outcome.last_body = await _read_reply(reader)
            now = time.perf_counter()
            outcome.latencies_s.append(now - sent)
            outcome.replied_at_s.append(now - began)
            if now - began >= seconds:
                break
        writer.close()

    async def all_clients() -> None:
        await asyncio.wait_for(asyncio.gather(*(client() for _ in range(clients))), timeout_s)

    uvloop.run(all_clients())
    return outcome


async def _read_reply(reader: asyncio.StreamReader) -> bytes:
    head = await reader.readuntil(b"\r\n\r\n")
    length = _CONTENT_LENGTH.search(head)
    body = await reader.readexactly(int(length[1])) if length else b""
    if not length or not head.startswith(b"HTTP/1.1 200"):
        raise ConnectionError(f"expected a 200 with a length, got {(head + body)[:1000]!r}")
    return body
