"""Maps the fields that OpenAI's and vLLM-Omni's clients send onto a GenerationRequest."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from stagepipe import schema
from stagepipe.config.plan import Plan
from stagepipe.errors import RequestError
from stagepipe.gateway.bodies import parse_json
from stagepipe.gateway.replies import HttpError
from stagepipe.protocol.admission import parse_fields
from stagepipe.protocol.request import GenerationRequest

_GROUPS = ("extra_body", "video_params", "extra_params")
"""Their fields count as top-level ones, unless the top level has them too."""

_OFF = ("false", "no", "off", "0")
_EMPTY = ("", "{}", "[]", "null")
_ONE = ("1", "1.0")
_NOT_SUPPORTED = {
    "n": _ONE,
    "num_outputs_per_prompt": _ONE,
    "true_cfg_scale": _ONE,
    "cfg_scale": _ONE,
    "guidance_scale_2": (),
    "boundary_ratio": (),
    "input_reference": _EMPTY,
    "image_reference": _EMPTY,
    "lora": _EMPTY,
    "stream": _OFF,
    "enhance_prompt": _OFF,
    "enable_frame_interpolation": _OFF,
    "return_trajectory_latents": _OFF,
    "return_trajectory_decoded": _OFF,
    "return_trajectory_log_probs": _OFF,
}
"""Known fields that nothing here can honour, each with the values that ask for nothing."""

_WITHOUT_EFFECT = (
    "user",
    "affinity_key",
    "frame_interpolation_exp",
    "frame_interpolation_scale",
    "frame_interpolation_model_path",
)
_MOST_WARNINGS = 10


class _Envelope(Struct):
    """Fields about the exchange, not about the clip."""

    model: str | None = None
    response_format: Literal["file", "b64_json"] = "file"


@dataclass(frozen=True)
class ParsedRequest:
    request: GenerationRequest
    warnings: list[str]
    response_format: str


def parse_request(fields: dict[str, Any], plan: Plan) -> ParsedRequest:
    fields = _without_nulls(fields)
    for group in _GROUPS:
        fields = _object(fields.pop(group, {}), group) | fields
    if "video_codec_options" in fields:
        fields["video_codec_options"] = _object(fields["video_codec_options"], "video_codec_options")
    for name, neutral in _NOT_SUPPORTED.items():
        if name in fields and _spelling(value := fields.pop(name)) not in neutral:
            message = f"{name}: {schema.show(value)} is not supported by this model; leave the field out"
            raise RequestError(message, param=name, code="unsupported_parameter")
    for name in _WITHOUT_EFFECT:
        fields.pop(name, None)

    envelope = parse_fields(_Envelope, {name: fields.pop(name, None) for name in _Envelope.__struct_fields__})
    if envelope.model is not None:
        require_model(envelope.model, plan)
    unknown: list[str] = []
    request = parse_fields(GenerationRequest, fields, unknown)
    for name in unknown:
        if name.startswith("video_codec_options."):
            raise RequestError(f"{schema.show(name)} is not allowed; choose from crf, preset", param=name[:80])
    warnings = [f"unknown field {schema.show(name)} was ignored" for name in unknown[:_MOST_WARNINGS]]
    if len(unknown) > _MOST_WARNINGS:
        warnings.append(f"{len(unknown) - _MOST_WARNINGS} more unknown fields were ignored")
    return ParsedRequest(request, warnings, envelope.response_format)


def require_model(name: str, plan: Plan) -> None:
    if name not in (plan.served_name, *plan.config.aliases):
        message = f"model: {schema.show(name)} is not served here; use '{plan.served_name}' or leave the field out"
        raise HttpError(404, "model_not_found", message, "model")


def _object(value: object, name: str) -> dict[str, Any]:
    """In a form, an object comes as brackets or as JSON text."""
    if isinstance(value, str):
        value = parse_json(value.strip() or "{}", name)
    if not isinstance(value, dict | None):
        raise RequestError(f"{name}: expected an object, got {schema.show(value)}", param=name)
    return _without_nulls(value or {})


def _spelling(value: object) -> str:
    """The same for JSON's `false` and a form's `False`."""
    return schema.show(value).removeprefix("b'").strip("'").lower()


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
