"""A video job's event stream."""

from collections.abc import Callable

import msgspec
from aiohttp import web

from stagepipe.engine.following import Follower
from stagepipe.engine.job_handle import JobHandle
from stagepipe.gateway.replies import failure_error
from stagepipe.gateway.sse import event_stream
from stagepipe.gateway.views import Video
from stagepipe.protocol.events import ChunkEvent, LiveEvent, PreviewEvent, ProgressEvent, TextEvent
from stagepipe.protocol.jobs import JobRecord


async def stream_events(request: web.Request, job: JobHandle, view: Callable[[JobRecord], Video]) -> web.StreamResponse:
    with Follower(job, cursor=request.headers.get("Last-Event-ID", "")) as follower:
        async with event_stream(request) as stream:
            if not job.record.state.ended:
                await stream.send({"type": "queued", **msgspec.structs.asdict(view(job.record))}, follower.cursor)
            async for event in follower:
                await stream.send({"type": event.type, "id": event.job_id, **_details(event)}, follower.cursor)
            video = view(job.record)
            failure = {"error": failure_error(job.record.failure).detail()} if job.record.failure else {}
            await stream.send({"type": video.status, **msgspec.structs.asdict(video), **failure}, follower.cursor)
    return stream.response


def _details(event: LiveEvent) -> dict[str, object]:
    """msgspec writes bytes as base64."""
    match event:
        case ProgressEvent():
            return {"progress": event.progress, "stage": event.stage, "step": event.step, "steps": event.steps}
        case PreviewEvent(_, progress, picture):
            return {"progress": progress, "output_format": picture.format, "b64_json": picture.data}
        case TextEvent(_, delta, text):
            return {"delta": delta, "text": text}
        case ChunkEvent(_, chunk):
            return {"index": chunk.chunk_index, "b64_json": chunk.data}
    return {}
