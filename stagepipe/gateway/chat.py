"""/v1/chat/completions: the last user message is the prompt, and the answer is media."""

from typing import Any, Literal

from aiohttp import web
from msgspec import Struct

from stagepipe import schema
from stagepipe.engine.engine import Engine
from stagepipe.engine.following import Follower
from stagepipe.engine.job_handle import JobHandle
from stagepipe.errors import RequestError
from stagepipe.gateway import results, views
from stagepipe.gateway.bodies import parse_json, read_fields
from stagepipe.gateway.embedding import Embedder
from stagepipe.gateway.fields import as_object, parse_request
from stagepipe.gateway.requests import ChatBody, Conversation, MessagePart, Url
from stagepipe.gateway.route import EVENTS, Route
from stagepipe.gateway.sse import event_stream
from stagepipe.protocol.admission import parse_fields
from stagepipe.protocol.request import FORMATS, Modality


class MediaPart(Struct, omit_defaults=True):
    type: Literal["image_url", "video_url"]
    image_url: Url | None = None
    video_url: Url | None = None


class Answer(Struct):
    content: list[MediaPart]
    role: Literal["assistant"] = "assistant"


class Choice(Struct):
    message: Answer
    index: int = 0
    finish_reason: Literal["stop"] = "stop"


class TokenUsage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    total_tokens: int = 0


class ChatCompletion(views.Summary, kw_only=True):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[Choice]
    usage: TokenUsage


class Chat:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def routes(self) -> list[Route]:
        return [Route("POST", "/v1/chat/completions", self.complete, "Chat", ChatCompletion, [EVENTS], ChatBody)]

    async def complete(self, request: web.Request) -> web.StreamResponse:
        fields = await read_fields(request, self._engine.plan.config.limits.max_upload_bytes)
        conversation = _take_conversation(fields)
        modality = self._modality(conversation.modalities)
        fields.pop("response_format", None)  # In chat it is about text.
        parsed = await parse_request(fields | _last_user_message(conversation), modality, ["stream"], self._engine)
        results.refuse_trajectory(parsed.submission.request)
        async with results.attended(self._engine, request, parsed.submission) as job:
            if parsed.envelope.stream:
                return await _stream(request, job)
            choices = [Choice(Answer(await _parts(embedder := Embedder(), job)))]
            summary = views.summary_of(job.record)
            completion = ChatCompletion(**summary, id=_id_of(job), choices=choices, usage=TokenUsage())
            return results.embedding_reply(embedder, completion, job)

    def _modality(self, asked: list[str] | None) -> Modality:
        """Clients add "text" to what they really want, so it is let pass beside a medium."""
        tasks = self._engine.require_ready().admission.rules.tasks
        possible = [name for name in FORMATS if any(task.endswith(name) for task in tasks)]
        wanted = {*(asked or possible[:1])} - {"text"}
        for name in possible:
            if wanted == {name}:
                return name
        message = f"modalities: {schema.show(asked)} cannot be made; this model makes one of: {', '.join(possible)}"
        raise RequestError(message, param="modalities", code="unsupported_parameter")


def _take_conversation(fields: dict[str, Any]) -> Conversation:
    extra = fields["extra_body"] = as_object(fields.get("extra_body"), "extra_body")
    own = {name: fields.pop(name, extra.pop(name, None)) for name in Conversation.__struct_fields__}
    decoded = {name: parse_json(value, name) if isinstance(value, str) else value for name, value in own.items()}
    return parse_fields(Conversation, decoded, unknown=[])


def _last_user_message(conversation: Conversation) -> dict[str, object]:
    content = next((message.content for message in conversation.messages[::-1] if message.role == "user"), None)
    parts = [MessagePart("text", content)] if isinstance(content, str) else content or []
    for part in parts:
        if not (part.type == "text" or (part.type == "image_url" and part.image_url)):
            problem = f"a {schema.show(part.type)} part cannot be used; send text, or image_url with an image_url in it"
            raise RequestError(f"messages: {problem}", param="messages")
    prompt = "\n".join(part.text for part in parts if part.text)
    if not prompt.strip():
        raise RequestError("messages: there is no user message with text to take the prompt from", param="messages")
    images = [part.image_url for part in parts if part.image_url]
    urls = {"image": [image.url if isinstance(image, Url) else image for image in images]} if images else {}
    return {"prompt": prompt, **urls}


def _id_of(job: JobHandle) -> str:
    return f"chatcmpl-{job.record.id}"


async def _parts(embedder: Embedder, job: JobHandle) -> list[MediaPart]:
    asked = (await results.succeeded(job)).record.request
    prefix = f"data:{views.MEDIA_TYPES[asked.output_format]};base64,"
    urls = [Url(prefix + results.embedded_output(embedder, job, index)) for index in range(asked.n)]
    if asked.modality == "image":
        return [MediaPart("image_url", image_url=url) for url in urls]
    return [MediaPart("video_url", video_url=url) for url in urls]


async def _stream(request: web.Request, job: JobHandle) -> web.StreamResponse:
    record = job.record
    head = {
        "id": _id_of(job),
        "object": "chat.completion.chunk",
        "created": int(record.created_at),
        "model": record.model,
    }

    def chunk(delta: dict[str, object], finish_reason: str | None = None, **extra: object) -> dict[str, object]:
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}], **extra}

    async with event_stream(request) as stream:
        # With `content: ""` here, the SDK's helper would join strings and lose the list that follows.
        await stream.send(chunk({"role": "assistant"}))
        progress = -1
        async for _ in Follower(job, previews=False, chunks=False):
            if job.record.progress > progress:
                await stream.send(chunk({}, progress=(progress := job.record.progress)))
        parts = await _parts(embedder := Embedder(), job)
        await stream.send(chunk({"content": parts}, modality=record.request.modality), embedder=embedder)
        await stream.send(chunk({}, "stop", **views.summary_of(job.record), usage=TokenUsage()))
    return stream.response
