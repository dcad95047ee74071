"""The request bodies as /openapi.json publishes them. The parser also takes the aliases in docs/http-api.md."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from stagepipe.protocol.request import Modality, Settings

Prompt = Annotated[str, Meta(min_length=1)]
SoundFormat = Literal["wav", "flac", "mp3", "opus", "pcm", "npy"]


class ImageReference(Struct):
    image_url: Annotated[str, Meta(description="A data URL, or a URL on a host that the config lists.")]


class _Generation(Settings, frozen=True, kw_only=True):
    model: str | None = None
    image_reference: ImageReference | None = None


class RemixBody(Struct):
    prompt: Prompt


class _Prompted(_Generation, frozen=True, kw_only=True):
    prompt: Prompt
    input_reference: Annotated[str, Meta(description="An uploaded PNG, JPEG or WebP file, or its data URL.")] | None = (
        None
    )


class VideoBody(_Prompted, frozen=True, kw_only=True):
    stream: bool = False


class SyncVideoBody(_Prompted, frozen=True, kw_only=True):
    response_format: Literal["file", "b64_json"] = "file"


class ImageBody(_Prompted, frozen=True, kw_only=True):
    response_format: Literal["b64_json", "url", "file"] = "b64_json"
    stream: bool = False
    partial_images: Annotated[int, Meta(ge=0, le=3)] = 0


class AudioBody(_Generation, frozen=True, kw_only=True):
    input: Prompt
    response_format: SoundFormat = "wav"


class Url(Struct):
    url: str


class MessagePart(Struct):
    type: str
    text: str | None = None
    image_url: Url | str | None = None


class Message(Struct):
    role: str
    content: str | list[MessagePart] | None = None


class AudioOptions(Struct):
    """OpenAI's clients also send a `voice`, which means nothing here."""

    format: Literal[SoundFormat, "pcm16"] | None = None


class Conversation(Struct):
    messages: Annotated[list[Message], Meta(min_length=1)]
    modalities: list[str] | None = None
    audio: AudioOptions | None = None


class ChatBody(_Generation, frozen=True, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    modalities: list[Modality] | None = None
    audio: AudioOptions | None = None
    stream: bool = False
