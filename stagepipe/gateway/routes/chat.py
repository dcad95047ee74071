"""Serves /v1/chat/completions, whose answer is media or the rewritten prompt."""

from typing import Any, Literal

from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from stagepipe import schema
from stagepipe.admission.modalities import cannot_make
from stagepipe.engine import Engine, JobHandle, JobSubscription
from stagepipe.gateway.parsing.fields import read_request
from stagepipe.gateway.parsing.schemas import ChatBody, Url
from stagepipe.gateway.registry import ModelRegistry
from stagepipe.gateway.responses import results, views
from stagepipe.gateway.responses.base64_json import Base64Json
from stagepipe.gateway.responses.replies import HttpError
from stagepipe.gateway.responses.sse import event_stream
from stagepipe.gateway.routes.route import EVENTS, Route
from stagepipe.protocol.events import TextEvent
from stagepipe.protocol.jobs import JobRecord
from stagepipe.protocol.request import Modality


class MediaPart(Struct, omit_defaults=True):
    """Carries an image or a clip in an answer."""

    type: Literal["image_url", "video_url"]
    image_url: Url | None = None
    video_url: Url | None = None


class Sound(Struct):
    """Carries a sound in an answer."""

    id: str
    data: str
    expires_at: int
    """At once, since a later message cannot refer to it."""
    transcript: str = ""


class Answer(Struct):
    """Holds the assistant's message."""

    content: str | list[MediaPart] | None = None
    audio: Sound | None = None
    role: Literal["assistant"] = "assistant"


class Choice(Struct):
    """Holds one answer."""

    message: Answer
    index: int = 0
    finish_reason: Literal["stop", "length"] = "stop"


class PromptTokens(Struct):
    """Counts the prompt's tokens that came from the cache."""

    cached_tokens: int


class TokenUsage(Struct):
    """Counts the rewriter's tokens."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokens


class ChatCompletion(views.Summary, kw_only=True):
    """Answers a chat request."""

    id: str
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[Choice]
    usage: TokenUsage


class ChatRoutes:
    """Handles chat requests."""

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def routes(self) -> list[Route]:
        return [Route("POST", "/v1/chat/completions", self.complete, "Chat", ChatCompletion, [EVENTS], ChatBody)]

    async def complete(self, request: web.Request) -> web.StreamResponse:
        parsed = await read_request(request, ChatBody, self._models)
        asked, audio = parsed.submission.request, parsed.body.audio
        asked = replace(asked, modality=_modality(parsed.engine, parsed.body.modalities))
        if asked.modality == "audio" and audio and audio.format:
            asked = replace(asked, output_format="pcm" if audio.format == "pcm16" else audio.format)
        results.refuse_trajectory(asked)
        parsed.submission.request = asked
        as_markdown = parsed.engine.plan.config.chat.content == "markdown"
        async with results.client_job(parsed.engine, request, parsed.submission) as job:
            if parsed.body.stream:
                return await _stream(request, job, as_markdown)
            record = (await results.succeeded(job)).record
            inliner = Base64Json()
            choices = [_choice(inliner, job, index, as_markdown) for index in range(_count_choices(record))]
            completion = ChatCompletion(
                **views.summary_of(record), id=_id_of(job), choices=choices, usage=_usage(record)
            )
            return results.inlined_reply(inliner, completion, job)


def _modality(engine: Engine, asked: list[str] | None) -> Modality:
    """Clients add "text" to what they really want, so it is let pass beside a medium."""
    admission = engine.require_ready().admission
    wanted = {*(asked or admission.modalities[:1])}
    if "video" in wanted and admission.rules.makes_sound:
        wanted.discard("audio")
    for name in admission.modalities:
        if (wanted - {"text"} or wanted) == {name}:
            return name
    what = schema.show(asked) + (" at once" if wanted <= {*admission.modalities} else "")
    raise cannot_make("modalities", what, admission.modalities)


def _id_of(job: JobHandle) -> str:
    return f"chatcmpl-{job.record.id}"


def _count_choices(record: JobRecord) -> int:
    """Pictures and clips are the parts of one message, but a message holds only one text or sound."""
    return record.request.n if record.request.modality in ("text", "audio") else 1


def _choice(inliner: Base64Json, job: JobHandle, index: int, as_markdown: bool) -> Choice:
    record, asked, file = job.record, job.record.request, job.record.files[index]
    if file.tokens:
        return Choice(Answer(file.revised_prompt), index, "length" if file.tokens.is_cut else "stop")
    if asked.modality == "audio":
        sound = Sound(record.part(index), results.inlined_output(inliner, job, index), int(record.ended_at or 0))
        return Choice(Answer(audio=sound), index)
    prefix = f"data:{views.MEDIA_TYPES[asked.output_format]};base64,"
    urls = [Url(prefix + results.inlined_output(inliner, job, output)) for output in range(asked.n)]
    if as_markdown:
        mark = "!" if views.MEDIA_TYPES[asked.output_format].startswith("image/") else ""
        return Choice(Answer("\n\n".join(f"{mark}[{asked.modality}]({url.url})" for url in urls)))
    if asked.modality == "image":
        return Choice(Answer([MediaPart("image_url", image_url=url) for url in urls]))
    return Choice(Answer([MediaPart("video_url", video_url=url) for url in urls]))


def _usage(record: JobRecord) -> TokenUsage:
    counts = [file.tokens for file in record.files if file.tokens]
    prompt, cached = (counts[0].prompt, counts[0].cached) if counts else (0, 0)
    written = sum(count.written for count in counts)
    return TokenUsage(prompt, written, prompt + written, PromptTokens(cached))


def _rest_of(answer: Answer, sent: str) -> dict[str, object]:
    if not isinstance(answer.content, str):
        return {"audio": answer.audio} if answer.audio else {"content": answer.content}
    if not answer.content.startswith(sent):
        raise HttpError(500, "stage_error", "the job was tried again on other hardware, and wrote another text there")
    return {"content": answer.content.removeprefix(sent)}


async def _stream(request: web.Request, job: JobHandle, as_markdown: bool) -> web.StreamResponse:
    record, modality = job.record, job.record.request.modality
    head = {
        "id": _id_of(job),
        "object": "chat.completion.chunk",
        "created": int(record.created_at),
        "model": record.model,
    }

    def chunk(delta: dict[str, object], index: int = 0, finish_reason: str | None = None, **extra: Any) -> object:
        return {**head, "choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}], **extra}

    with JobSubscription(job, previews=modality == "text", chunks=False) as follower:
        async with event_stream(request) as stream:
            for index in range(count := _count_choices(record)):
                # With `content: ""` here, the SDK's helper would join strings and lose a list that follows.
                await stream.send(chunk({"role": "assistant"}, index))
            progress, sent = -1, ""
            async for event in follower:
                if isinstance(event, TextEvent):
                    await stream.send(chunk({"content": event.delta}, modality=modality))
                    sent = event.text
                elif modality != "text" and job.record.progress > progress:
                    await stream.send(chunk({}, progress=(progress := job.record.progress)))
            record = (await results.succeeded(job)).record
            for index in range(count):
                choice = _choice(inliner := Base64Json(), job, index, as_markdown)
                rest = _rest_of(choice.message, "" if index else sent)
                await stream.send(chunk(rest, index, modality=modality), inliner=inliner)
                summary = views.summary_of(record) | {"usage": _usage(record)} if index == count - 1 else {}
                await stream.send(chunk({}, index, choice.finish_reason, **summary))
    return stream.response
