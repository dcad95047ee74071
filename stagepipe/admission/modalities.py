"""Chooses what kind of output a request gets, and in which format."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict, replace

from stagepipe.errors import RequestError
from stagepipe.protocol.inputs import INPUT_FIELDS, InputFacts
from stagepipe.protocol.request import FORMATS, GenerationRequest, Modality, ResolvedRequest

_NOT_A_CLIP = ("num_frames", "seconds", "enable_frame_interpolation")
_REFUSED: dict[Modality, tuple[tuple[str, ...], str]] = {
    "video": (("audio_length",), "a video is as long as its frames; set seconds or num_frames"),
    "image": ((*_NOT_A_CLIP, "audio_length"), "an image is one frame; leave the field out"),
    "audio": ((*_NOT_A_CLIP, "width", "height", "fps", "size"), "sound has no frames; its length is audio_length"),
    "text": (INPUT_FIELDS, "the language model reads only text"),
}
_FIXED: dict[Modality, dict[str, Any]] = {
    "video": {"audio_length": None},
    "image": {"audio_length": None, "num_frames": 1, "enable_frame_interpolation": False},
    "audio": {"width": 0, "height": 0, "num_frames": 0, "fps": 0, "enable_frame_interpolation": False},
}
_OF_TEXT = ("prompt", "seed", "n", "max_tokens", "priority", "deadline_s", "affinity_key")


def cannot_make(param: str, wanted: str, possible: Sequence[Modality]) -> RequestError:
    made = ", ".join(f"{name} ({', '.join(FORMATS[name])})" for name in possible)
    message = f"{param}: this model cannot make {wanted}; it makes {made}"
    return RequestError(message, param=param, code="unsupported_parameter")


def choose_modality(request: GenerationRequest, possible: Sequence[Modality], inputs: InputFacts) -> Modality:
    asked = request.output_format
    modality = request.modality or next((name for name in possible if asked in (None, *FORMATS[name])), None)
    if modality is None:
        raise cannot_make("output_format", str(asked), possible)
    if modality not in possible:
        raise cannot_make("modality", modality, possible)
    if asked not in (None, *FORMATS[modality]):
        message = f"output_format: '{asked}' is no {modality} format; choose from {', '.join(FORMATS[modality])}"
        raise RequestError(message, param="output_format")
    names, reason = _REFUSED[modality]
    for name in names:
        if (value := name in inputs or getattr(request, name)) and (name, value) not in (
            ("num_frames", 1),
            ("size", "auto"),
        ):
            raise RequestError(f"{name}: {reason}", param=name)
    return modality


def as_text(
    values: dict[str, Any], request: GenerationRequest, usual: ResolvedRequest
) -> tuple[ResolvedRequest, list[str]]:
    """It keeps the usual job's shape, since that is what a pool's measured times are filed under."""
    own = {name: values[name] for name in _OF_TEXT if name in values}
    used = (*_OF_TEXT, "modality", "output_format", "enhance_prompt")
    idle = [name for name, value in asdict(request).items() if value is not None and name not in used]
    off: dict[str, Any] = {name: False for name, value in asdict(usual).items() if value is True}
    job = replace(usual, **off | own | {"enhance_prompt": True}, modality="text", output_format="txt", loras=())
    job = replace(job, other_inputs=())
    return job, [f"{name} was ignored because the output is text" for name in idle]


def as_modality(values: dict[str, Any], modality: Modality) -> dict[str, Any]:
    """A job's values, with those set that this kind of output leaves no choice in."""
    formats = FORMATS[modality]
    output_format = values["output_format"] if values.get("output_format") in formats else formats[0]
    return {"fps": 1, **values, **_FIXED[modality], "modality": modality, "output_format": output_format}
