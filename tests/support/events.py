"""Reads server-sent events, holding the server to the one form that it promises."""

import base64
import json


def read_events(reply):
    """Yields each event's data, with its id as `event_id`."""
    assert reply.headers["Content-Type"] == "text/event-stream"
    event_id = None
    for line in reply.iter_lines(chunk_size=None):
        if line == b"data: [DONE]":
            return
        if line.startswith(b"id: "):
            event_id = line[4:].decode()
        elif line and not line.startswith(b":"):
            assert line.startswith(b"data: "), line
            yield json.loads(line[6:]) | {"event_id": event_id}
    raise AssertionError("the stream ended without [DONE]")


def read_until(events, kind):
    seen = []
    for event in events:
        seen.append(event)
        if event["type"] == kind:
            return seen
    raise AssertionError(f"no {kind} event among {[event['type'] for event in seen]}")


def joined_chunks(events):
    """What a player would have: the chunks since the last reset."""
    chunks = []
    for event in events:
        if event["type"] == "reset":
            chunks.clear()
        elif event["type"] == "chunk":
            assert event["index"] == len(chunks)
            chunks.append(base64.b64decode(event["b64_json"]))
    return b"".join(chunks)
