"""Maps the fields that OpenAI's and vLLM-Omni's clients send onto a GenerationRequest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stagepipe import schema
from stagepipe.admission.arguments import resolve_arguments
from stagepipe.admission.resolver import parse_fields
from stagepipe.config.plan import Plan
from stagepipe.engine.engine import Engine
from stagepipe.engine.jobs.service import Submission
from stagepipe.errors import RequestError
from stagepipe.gateway.parsing import references
from stagepipe.gateway.parsing.bodies import MAX_VALUES, parse_json
from stagepipe.gateway.responses.replies import HttpError
from stagepipe.protocol.request import CodecOptions, GenerationRequest, Modality
from stagepipe.protocol.rules import ModelRules

_GROUPS = ("extra_body", "video_params", "extra_params")
"""Their fields count as top-level ones, unless the top level has them too."""

_ALIASES = {
    "num_outputs_per_prompt": "n",
    "sample_solver": "sampler",
    "cfg_scale": "true_cfg_scale",
    "max_completion_tokens": "max_tokens",
}
_SOLVERS = {"euler": "euler_linear"}
"""Our names for the values of vLLM-Omni's `sample_solver`, where they differ."""
_LORA_ALIASES = {
    "lora_name": "name",
    "adapter": "name",
    "lora_scale": "scale",
    "local_path": "path",
    "lora_path": "path",
}
_WITHOUT_EFFECT = ("user", "stream_options")
_MOST_WARNINGS = 10


class Envelope(Struct):
    """Fields about the exchange, not about what is generated."""

    model: str | None = None
    response_format: Literal["file", "b64_json", "url"] | None = None
    stream: bool = False
    partial_images: Annotated[int, Meta(ge=0, le=3)] = 0


class _Unsupported(Struct):
    """Known fields that nothing here can honour. Each one's default is the value that asks for nothing."""

    frame_interpolation_scale: float = 1
    background: str = "opaque"


@dataclass(frozen=True)
class ParsedRequest:
    submission: Submission
    envelope: Envelope


async def parse_request(
    fields: dict[str, Any], modality: Modality, honoured: Sequence[str], engine: Engine
) -> ParsedRequest:
    """`honoured` names the fields of the Envelope that the route acts on."""
    plan, model = engine.plan, engine.orchestrator.model
    warnings: list[str] = []
    fields = flatten_fields(fields, warnings)
    if model and (arguments := _take_arguments(fields, model.admission.rules)):
        fields["extra_params"] = arguments
    _refuse_unsupported(fields)
    given = {name: fields.pop(name) for name in Envelope.__struct_fields__ if name in fields}
    envelope = parse_fields(Envelope, given)
    if envelope.model is not None:
        require_model(envelope.model, plan)
    idle = given.keys() - {"model", *honoured} | (
        {"partial_images"} if envelope.partial_images and not envelope.stream else set()
    )
    warnings += [f"{name} was ignored: it does not apply to this request" for name in sorted(idle)]
    if "video_codec_options" in fields:
        fields["video_codec_options"] = _codec_options(fields["video_codec_options"])
    if "lora" in fields:
        fields["lora"] = _loras(fields["lora"])
    if isinstance(sigmas := fields.get("sigmas"), str):
        fields["sigmas"] = parse_json(sigmas, "sigmas") if sigmas.lstrip().startswith("[") else _split(sigmas)
    unknown = ["modality"] if fields.get("modality", modality) != modality else []
    fields |= {"modality": modality, "image": await references.take_image(fields, plan.config, warnings)}
    request = parse_fields(GenerationRequest, fields, unknown)
    warnings += [f"unknown field {schema.show(name)} was ignored" for name in unknown]
    if len(warnings) > _MOST_WARNINGS:
        warnings[_MOST_WARNINGS:] = [f"{len(warnings) - _MOST_WARNINGS} more fields were ignored"]
    return ParsedRequest(Submission(request, warnings), envelope)


def take_fields(fields: dict[str, Any], cls: type[schema.T], json_text: bool = False) -> schema.T:
    """Removes a route's own fields, from the top level or `extra_body`. In a form, objects are `json_text`."""
    extra = fields["extra_body"] = as_object(fields.get("extra_body"), "extra_body")
    own = {name: fields.pop(name, extra.pop(name, None)) for name in cls.__struct_fields__}
    if json_text:
        own = {name: parse_json(value, name) if isinstance(value, str) else value for name, value in own.items()}
    return parse_fields(cls, own, unknown=[])


def flatten_fields(fields: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
    """A field's own name beats its aliases, and the top level beats the groups."""
    fields = _without_nulls(fields)
    if isinstance(solver := fields.get("sample_solver"), str):
        fields["sample_solver"] = _SOLVERS.get(solver, solver)
    aliased = [{name: fields.pop(alias)} for alias, name in _ALIASES.items() if alias in fields]
    nested = [flatten_fields(as_object(fields.pop(name), name), warnings) for name in _GROUPS if name in fields]
    for source in [*aliased, *nested]:
        for name, value in source.items():
            if schema.show(fields.setdefault(name, value)).strip("'") != schema.show(value).strip("'"):
                warnings.append(f"{schema.show(name)} was given twice, and {schema.show(value)} was ignored")
    return fields


def _take_arguments(fields: dict[str, Any], rules: ModelRules) -> dict[str, object]:
    given = {name: fields.pop(name) for name in rules.arguments if name in fields}
    return {name: value for name, value in resolve_arguments(rules, given).items() if name in given}


def require_model(name: str, plan: Plan) -> None:
    if name not in (plan.served_name, plan.config.model, *plan.config.aliases):
        message = f"model: {schema.show(name)} is not served here; use '{plan.served_name}' or leave the field out"
        raise HttpError(404, "model_not_found", message, "model")


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    given = {name: fields.pop(name) for name in _Unsupported.__struct_fields__ if name in fields}
    for name in given:
        if (value := getattr(parse_fields(_Unsupported, given), name)) not in (getattr(_Unsupported(), name), "auto"):
            message = f"{name}: {schema.show(value)} is not supported by this model; leave the field out"
            raise RequestError(message, param=name, code="unsupported_parameter")
    for name in _WITHOUT_EFFECT:
        fields.pop(name, None)


def _codec_options(value: object) -> dict[str, Any]:
    options, allowed = as_object(value, "video_codec_options"), CodecOptions.__struct_fields__
    for name in options.keys() - allowed:
        message = f"video_codec_options: {schema.show(name)} is not allowed; choose from {', '.join(allowed)}"
        raise RequestError(message, param="video_codec_options")
    return options


def _loras(value: object) -> list[dict[str, Any]]:
    """An object, a list of them, either as JSON text, or just a name."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = parse_json(value, "lora")
    entries = value if isinstance(value, list) else [] if value in ({}, "") else [value]
    return [
        {"name": entry} if isinstance(entry, str) else _renamed(as_object(entry, "lora"), _LORA_ALIASES)
        for entry in entries
    ]


def _split(sigmas: str) -> list[str]:
    """What is past the most that JSON may hold stays in one piece, and is then refused as no number."""
    return sigmas.split(",", MAX_VALUES)


def _renamed(fields: dict[str, Any], aliases: dict[str, str]) -> dict[str, Any]:
    """A field's own name beats its aliases."""
    by_alias = {aliases[name]: value for name, value in fields.items() if name in aliases}
    return by_alias | {name: value for name, value in fields.items() if name not in aliases}


def as_object(value: object, name: str) -> dict[str, Any]:
    """In a form, an object comes as brackets or as JSON text."""
    if isinstance(value, str):
        value = parse_json(value.strip() or "{}", name)
    if not isinstance(value, dict | None):
        raise RequestError(f"{name}: expected an object, got {schema.show(value)}", param=name)
    return _without_nulls(value or {})


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
