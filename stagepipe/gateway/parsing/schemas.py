"""Defines the request bodies. The parser reads requests into these classes, and /openapi.json publishes them."""

from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from stagepipe import schema
from stagepipe.errors import RequestError
from stagepipe.protocol.request import FORMATS, Modality, Settings

Prompt = Annotated[str, Meta(extra_json_schema={"minLength": 1})]
"""Admission refuses a blank one, with a better message than a schema could give."""
SoundFormat = Literal["wav", "flac", "mp3", "opus", "pcm", "npy"]

# A file comes in many shapes, which `references.py` tells apart. Only the usual one of each field is published.
_Upload = Annotated[
    Any,
    Meta(
        description="An uploaded image, or its data URL.",
        extra_json_schema={"type": ["string", "null"]},
    ),
]
_Link = Annotated[
    Any,
    Meta(
        description="Its image_url is a data URL, or a URL on a host that the config lists.",
        extra_json_schema={
            "type": ["object", "null"],
            "properties": {"image_url": {"type": "string"}},
            "required": ["image_url"],
        },
    ),
]
_Clip = Annotated[
    Any,
    Meta(
        description="An uploaded clip, its data URL, an object with a video_url, or one with a completed job's id.",
        extra_json_schema={"type": ["string", "object", "null"]},
    ),
]
_Uploads = Annotated[
    Any,
    Meta(
        description="One image or several, each an upload, a data URL, or an object with an image_url.",
        extra_json_schema={"type": ["string", "array", "null"]},
    ),
]
LONGEST_USER = 1024
_User = (
    Annotated[str, Meta(description=f"It is kept with the job, if it has at most {LONGEST_USER} characters.")] | None
)
_Metadata = Annotated[dict[str, Any], Meta(description="Any object. It is kept with the job.")] | None
_WebhookUrl = Annotated[str, Meta(max_length=2048, extra={"expected": "a URL of up to 2048 characters"})] | None
_INPUTS = {
    "image": ("input_reference", "reference_url", "image_reference", "image"),
    "mask": ("mask", "mask_image"),
    "last_frame": ("last_frame", "last_image"),
    "video": ("video_reference", "video"),
}


class GenerationBody(Settings, frozen=True, kw_only=True):
    """Holds the fields that every route which starts a job takes."""

    modality: ClassVar[Modality | None] = None
    aliases: ClassVar[dict[str, str]] = {}
    """Other names that this route alone takes for its fields."""
    structured: ClassVar[tuple[str, ...]] = ()
    """Its fields that a form sends as JSON text, and within which unknown keys are no cause for a warning."""
    ignored: ClassVar[tuple[str, ...]] = ("stream_options",)
    input_fields: ClassVar[dict[str, tuple[str, ...]]] = _INPUTS
    """Its fields that hold files, by the field of a GenerationRequest that they fill, in the order of their use."""
    edits: ClassVar[tuple[str, str] | None] = None
    """The input that the route cannot do without: its field in a GenerationRequest, and its name here."""

    model: str | None = None
    user: _User = None
    metadata: _Metadata = None
    input_reference: _Upload = None
    image_reference: _Link = None
    reference_url: _Upload = None
    image: _Uploads = None
    mask: _Upload = None
    mask_image: _Upload = None
    last_frame: _Upload = None
    last_image: _Upload = None
    video_reference: _Clip = None
    video: _Clip = None

    def request_fields(self) -> dict[str, Any]:
        """The prompt, and any other field of a GenerationRequest that this route has its own name for."""
        raise NotImplementedError

    def uploads(self) -> dict[str, dict[str, object]]:
        return {kind: {name: getattr(self, name) for name in names} for kind, names in self.input_fields.items()}

    def without_uploads(self) -> Self:
        return replace(self, **{name: None for names in self.input_fields.values() for name in names})


class _PromptBody(GenerationBody, frozen=True, kw_only=True):
    """Adds the prompt under its usual name."""

    prompt: Prompt

    def request_fields(self) -> dict[str, Any]:
        return {"prompt": self.prompt}


class VideoBody(_PromptBody, frozen=True, kw_only=True):
    """Asks for a stored video job."""

    modality = "video"
    stream: bool = False
    webhook_url: _WebhookUrl = None


class VideoEditBody(VideoBody, frozen=True, kw_only=True):
    """Asks for a stored job that changes the clip in `video`."""

    edits = ("video", "video")


class VideoExtensionBody(VideoBody, frozen=True, kw_only=True):
    """Asks for a stored job that goes on from the clip in `video`, for `seconds` more."""

    input_fields: ClassVar[dict[str, tuple[str, ...]]] = {
        "extend" if kind == "video" else kind: names for kind, names in _INPUTS.items()
    }
    edits = ("extend", "video")


class SyncVideoBody(_PromptBody, frozen=True, kw_only=True):
    """Asks for a clip in the reply."""

    modality = "video"
    response_format: Annotated[
        Literal["file", "b64_json"], Meta(extra={"expected": "'file' or 'b64_json'; for a URL, use POST /v1/videos"})
    ] = "file"
    stream: Annotated[bool, Meta(description="Only false is taken. POST /v1/videos can stream.")] = False


class ImageBody(_PromptBody, frozen=True, kw_only=True):
    """Asks for images."""

    modality = "image"
    response_format: Literal["b64_json", "url", "file"] = "b64_json"
    stream: bool = False
    partial_images: Annotated[int, Meta(ge=0, le=3)] = 0


class ImageEditBody(ImageBody, frozen=True, kw_only=True):
    """Asks for images that are made from those given."""

    input_fields: ClassVar[dict[str, tuple[str, ...]]] = _INPUTS | {
        "image": (*_INPUTS["image"], "images", "url", "reference_image")
    }
    edits = ("image", "image")
    images: _Uploads = None
    url: _Uploads = None
    reference_image: _Upload = None


class AudioBody(GenerationBody, frozen=True, kw_only=True):
    """Asks for a sound."""

    modality = "audio"
    aliases: ClassVar[dict[str, str]] = {"prompt": "input"}
    input: Prompt
    response_format: Annotated[SoundFormat, Meta(description="By default it is output_format, or wav.")] | None = None

    def request_fields(self) -> dict[str, Any]:
        return {"prompt": self.input, "output_format": self.response_format or self.output_format}


class JobBody(_PromptBody, frozen=True, kw_only=True):
    """Asks for a stored job, of the first kind that the model makes and `output_format` can hold."""

    webhook_url: _WebhookUrl = None


class RemixBody(Struct):
    """Asks for an earlier job again, with a new prompt."""

    prompt: Prompt
    user: _User = None
    metadata: _Metadata = None
    webhook_url: _WebhookUrl = None


class Url(Struct):
    """Wraps a URL, as chat messages do."""

    url: str


class MessagePart(Struct):
    """Holds a text or an image within a message."""

    type: str
    text: str | None = None
    image_url: Url | str | None = None


class Message(Struct):
    """Holds one turn of a chat."""

    role: str
    content: str | list[MessagePart] | None = None


class AudioOptions(Struct):
    """Chooses a sound's format. OpenAI's clients also send a `voice`, which means nothing here."""

    format: Literal[SoundFormat, "pcm16"] | None = None


class ChatBody(GenerationBody, frozen=True, kw_only=True):
    """Asks in chat's form. The last user message is the prompt."""

    structured = ("messages", "modalities", "audio")
    ignored = (*GenerationBody.ignored, "response_format")  # In chat that is about JSON.
    messages: Annotated[list[Message], Meta(min_length=1)]
    modalities: list[Annotated[str, Meta(extra_json_schema={"enum": list(FORMATS)})]] | None = None
    audio: AudioOptions | None = None
    stream: bool = False

    def request_fields(self) -> dict[str, Any]:
        prompt = "\n".join(part.text for part in self._parts() if part.text)
        if not prompt.strip():
            raise RequestError("messages: there is no user message with text to take the prompt from", param="messages")
        return {"prompt": prompt}

    def uploads(self) -> dict[str, dict[str, object]]:
        found = [part.image_url for part in self._parts() if part.image_url]
        urls = [image.url if isinstance(image, Url) else image for image in found]
        uploads = super().uploads()
        if urls:
            uploads["image"]["image"] = [*(self.image if isinstance(self.image, list) else [self.image]), *urls]
        return uploads

    def without_uploads(self) -> Self:
        return replace(super().without_uploads(), messages=[])

    def _parts(self) -> list[MessagePart]:
        content = next((message.content for message in self.messages[::-1] if message.role == "user"), None)
        parts = [MessagePart("text", content)] if isinstance(content, str) else content or []
        for part in parts:
            if not (part.type == "text" or (part.type == "image_url" and part.image_url)):
                advice = "send text, or image_url with an image_url in it"
                raise RequestError(
                    f"messages: a {schema.show(part.type)} part cannot be used; {advice}", param="messages"
                )
        return parts
