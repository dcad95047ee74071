"""Shows a stored job of any kind, as /v1/jobs does: a video's fields, and what it takes to make the job again."""

from typing import Any, Literal

from msgspec import Struct, to_builtins
from msgspec.structs import asdict

from stagepipe.gateway.responses.views import Video
from stagepipe.protocol.jobs import JobRecord
from stagepipe.protocol.request import Modality

_NOT_SETTINGS = ("prompt", "modality", "priority", "affinity_key")
_OF_CLIPS = ("num_frames", "fps", "enable_frame_interpolation", "frame_interpolation_exp")
_NOT_TAKEN: dict[Modality, tuple[str, ...]] = {
    "video": (),
    "image": _OF_CLIPS,
    "audio": (*_OF_CLIPS, "width", "height"),
}
_OF_TEXT = ("seed", "n", "max_tokens", "output_format")


class StoredJob(Video, frozen=True, kw_only=True):
    """Describes a stored job of any kind."""

    object: Literal["job"] = "job"  # type: ignore[assignment]
    modality: Modality
    waiting_for: str | None
    """The pool that it is to go on in, while no worker is computing it."""
    inputs: list[str]
    """The names of the files that came with it."""
    settings: dict[str, Any]
    """With its model, prompt and inputs, these request fields make it again."""


class JobList(Struct, kw_only=True):
    """Holds one page of jobs."""

    object: Literal["list"] = "list"
    data: list[StoredJob]
    first_id: str | None
    last_id: str | None
    has_more: bool


class JobDeleted(Struct):
    """Confirms that a job was removed."""

    id: str
    object: Literal["job.deleted"] = "job.deleted"
    deleted: bool = True


def job_of(video: Video, record: JobRecord, waiting_for: str | None) -> StoredJob:
    request = record.request
    fields: dict[str, Any] = asdict(video) | {"object": "job"}
    if request.audio_length:
        fields["seconds"] = f"{request.audio_length:g}"
    # An extension's image is its clip's last frame, which the user never sent.
    inputs = [name for name in record.inputs if not (name == "image" and "extend" in record.inputs)]
    settings = _settings_of(record) | ({"lora": to_builtins(video.lora)} if video.lora else {})
    return StoredJob(**fields, modality=request.modality, waiting_for=waiting_for, inputs=inputs, settings=settings)


def _settings_of(record: JobRecord) -> dict[str, Any]:
    """Adapters are left out, since the stored ones hold paths on the server."""
    request = record.request
    asked = {name: value for name, value in request.asked_again().items() if value is not None}
    if request.modality == "text":
        return {name: asked[name] for name in _OF_TEXT if name in asked}
    if request.output_format in ("jpeg", "webp"):
        asked["output_compression"] = request.output_compression
    left_out = (*_NOT_SETTINGS, *_NOT_TAKEN[request.modality], "lora")
    return {name: value for name, value in asked.items() if name not in left_out}
