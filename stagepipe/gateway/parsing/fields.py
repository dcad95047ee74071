"""Maps the fields that OpenAI's and vLLM-Omni's clients send onto a GenerationRequest."""

from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, TypeVar

from aiohttp import web
from msgspec import Meta, Struct

from stagepipe import schema
from stagepipe.admission.arguments import resolve_arguments
from stagepipe.admission.resolver import parse_fields
from stagepipe.engine import Engine, Submission
from stagepipe.errors import RequestError
from stagepipe.gateway.callers import origin_of
from stagepipe.gateway.parsing.bodies import MAX_VALUES, parse_json, read_fields, too_large
from stagepipe.gateway.parsing.budget import BUFFER, BodyBuffer
from stagepipe.gateway.parsing.references import LoadedInputs, load_inputs
from stagepipe.gateway.parsing.schemas import LONGEST_USER, GenerationBody, RemixBody
from stagepipe.gateway.parsing.sources import find_source
from stagepipe.gateway.registry import ModelRegistry
from stagepipe.protocol.inputs import param_of
from stagepipe.protocol.request import CodecOptions, GenerationRequest, Modality, Settings
from stagepipe.protocol.rules import ModelRules

Body = TypeVar("Body", bound=GenerationBody)

_GROUPS = ("extra_body", "video_params", "extra_params")
"""Their fields count as top-level ones, unless the top level has them too."""

_ALIASES = {
    "num_outputs_per_prompt": "n",
    "sample_solver": "sampler",
    "cfg_scale": "true_cfg_scale",
    "max_completion_tokens": "max_tokens",
    "callback_url": "webhook_url",
}
_BLANK_IS_ABSENT = {*Settings.__struct_fields__, *_ALIASES, "model", "response_format", "stream", "steps", "duration"}
_BLANK_IS_ABSENT -= {"negative_prompt", "lora", "affinity_key"}
"""Forms send "" for a box that was left empty. Where that can be meant, as in "no negative prompt", it is a value."""
_SOLVERS = {"euler": "euler_linear"}
"""Our names for the values of vLLM-Omni's `sample_solver`, where they differ."""
_LORA_ALIASES = {
    "lora_name": "name",
    "adapter": "name",
    "lora_scale": "scale",
    "local_path": "path",
    "lora_path": "path",
}
_INPUTS_OF_OTHERS = ("audio_reference", "markup", "encrypted_edit_state", "previous_request_id")
"""OpenAI's and vLLM-Omni's fields for inputs that nothing here takes."""
_MOST_WARNINGS = 10


class _OfOtherRoutes(Struct):
    """Lists the fields that only some routes act on. The others check them, and say that they were ignored."""

    response_format: Literal["file", "b64_json", "url"] | None = None
    stream: bool = False
    partial_images: Annotated[int, Meta(ge=0, le=3)] = 0


class _ModelName(Struct):
    """Holds the one field that is read before the model is known."""

    model: str | None = None


class _Unsupported(Struct):
    """Lists the known fields that nothing here can honour. Each one's default is the value that asks for nothing."""

    frame_interpolation_scale: float = 1
    background: str = "opaque"


@dataclass(frozen=True)
class ParsedRequest(Generic[Body]):
    """Holds a request's body, the engine that it is for, and the job that it asks of that engine."""

    body: Body
    engine: Engine
    submission: Submission


async def read_request(request: web.Request, cls: type[Body], models: ModelRegistry) -> ParsedRequest[Body]:
    fields = await read_fields(request, models.max_upload_bytes)
    return await parse_request(fields, cls, models, request[BUFFER], request.content.total_bytes)


async def parse_request(
    fields: dict[str, Any], cls: type[Body], models: ModelRegistry, buffer: BodyBuffer, nbytes: int = 0
) -> ParsedRequest[Body]:
    """`nbytes` is the size of the body, which is held to the limit of the model that it names."""
    warnings: list[str] = []
    fields = _renamed(flatten_fields(fields, warnings), cls.aliases)
    source, model = await find_source(fields, models), parse_fields(_ModelName, {"model": fields.get("model")}).model
    engine = models.maker_of(source.job.record, source.engine) if source and model is None else models.named(model)
    if nbytes > (limit := engine.plan.config.limits.max_upload_bytes):
        raise too_large(limit)
    if engine.model and (arguments := _take_arguments(fields, engine.model.admission.rules)):
        fields["extra_params"] = arguments
    _take_loose_names(fields, cls.modality or _chat_modality(fields, engine), warnings)
    _refuse_unsupported(fields)
    _take_user(fields, warnings)
    if source:
        fields[source.param] = await source.read(buffer, limit)
        fields.setdefault("fps", source.missing_fps)
    unknown: list[str] = []
    body = parse_fields(cls, _normalized(fields, cls), unknown)
    inapplicable = {name for name in unknown if name in _OfOtherRoutes.__struct_fields__}
    parse_fields(_OfOtherRoutes, {name: fields[name] for name in inapplicable})
    if getattr(body, "partial_images", 0) and not getattr(body, "stream", False):
        inapplicable.add("partial_images")
    warnings += [f"{name} was ignored: it does not apply to this request" for name in sorted(inapplicable)]
    settings = {name: getattr(body, name) for name in Settings.__struct_fields__} | body.request_fields()
    _refuse_unknown_inputs(fields, unknown)
    inputs = await load_inputs(body.uploads(), engine.plan.config, buffer, warnings)
    if cls.edits and cls.edits[0] not in inputs.files:
        raise RequestError(f"{cls.edits[1]}: is required, as an upload or a reference to one", param=cls.edits[1])
    unknown = [name for name in unknown if name not in inapplicable and name.partition(".")[0] not in cls.structured]
    warnings += [f"unknown field {schema.show(name)} was ignored" for name in unknown]
    if len(warnings) > _MOST_WARNINGS:
        warnings[_MOST_WARNINGS:] = [f"{len(warnings) - _MOST_WARNINGS} more fields were ignored"]
    request = GenerationRequest(**settings | inputs.request_fields(), modality=cls.modality)
    undecided = {} if engine.model else {name: fields[name] for name in unknown if name in fields}
    origin = origin_of(engine.plan.config, body.user, body.metadata, getattr(body, "webhook_url", None))
    submission = Submission(request, warnings, undecided=undecided, spellings=_spellings(cls, inputs), origin=origin)
    return ParsedRequest(body.without_uploads(), engine, submission)


def parse_remix(fields: dict[str, Any], unknown: list[str]) -> RemixBody:
    _take_user(fields, unknown)
    return parse_fields(RemixBody, _with_labels(_renamed(fields, {"callback_url": "webhook_url"})), unknown)


def _take_user(fields: dict[str, Any], warnings: list[str]) -> None:
    """An id is often a number. Clients may send anything here, so what cannot be kept fails no request."""
    user = fields.get("user")
    if isinstance(user, int):
        fields["user"] = user = str(user)
    if user is not None and not (isinstance(user, str) and len(user) <= LONGEST_USER):
        del fields["user"]
        warnings.append(f"user was ignored: only text of up to {LONGEST_USER} characters is kept")


def _with_labels(fields: dict[str, Any]) -> dict[str, Any]:
    """In a form `metadata` is JSON text."""
    if isinstance(fields.get("metadata"), str):
        fields["metadata"] = as_object(fields["metadata"], "metadata")
    return fields


def _spellings(cls: type[GenerationBody], inputs: LoadedInputs) -> dict[str, str]:
    """An error names an input as the client did. Only images keep one name, since several fields can hold them."""
    spellings = {"video": "video_reference"} | {kind: name for kind, name in inputs.sent_as.items() if kind != "image"}
    return spellings | ({param_of(cls.edits[0]): cls.edits[1]} if cls.edits else {})


def _refuse_unknown_inputs(fields: dict[str, Any], unknown: list[str]) -> None:
    """A job that lacks one of its files is not the job that was asked for, so a warning would not do."""
    for name in unknown:
        values = fields[name] if isinstance(fields.get(name), list) else [fields.get(name)]
        if name in _INPUTS_OF_OTHERS or any(isinstance(value, bytes) for value in values):
            message = f"{name[:80]}: no model here can use this input; leave the field out"
            raise RequestError(message, param=name[:80], code="unsupported_parameter")


def _normalized(fields: dict[str, Any], cls: type[GenerationBody]) -> dict[str, Any]:
    """Gives the fields that clients spell in several ways the one form that the schema has."""
    fields = _with_labels({name: value for name, value in fields.items() if name not in cls.ignored})
    if fields.get("modality") == cls.modality:
        fields.pop("modality", None)
    for name in cls.structured:
        if isinstance(fields.get(name), str):
            fields[name] = parse_json(fields[name], name)
    if "video_codec_options" in fields:
        fields["video_codec_options"] = _codec_options(fields["video_codec_options"])
    if "lora" in fields:
        fields["lora"] = _loras(fields["lora"])
    if isinstance(sigmas := fields.get("sigmas"), str):
        fields["sigmas"] = parse_json(sigmas, "sigmas") if sigmas.lstrip().startswith("[") else _split(sigmas)
    return fields


def flatten_fields(fields: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
    """A field's own name beats its aliases, and the top level beats the groups."""
    fields = {name: value for name, value in _without_nulls(fields).items() if not _is_blank(name, value)}
    if isinstance(solver := fields.get("sample_solver"), str):
        fields["sample_solver"] = _SOLVERS.get(solver, solver)
    aliased = [{name: fields.pop(alias)} for alias, name in _ALIASES.items() if alias in fields]
    nested = [flatten_fields(as_object(fields.pop(name), name), warnings) for name in _GROUPS if name in fields]
    for source in [*aliased, *nested]:
        for name, value in source.items():
            _fill_in(fields, name, value, warnings)
    return fields


def _fill_in(fields: dict[str, Any], name: str, value: object, warnings: list[str]) -> None:
    first = fields.setdefault(name, value)
    if first not in (value, schema.show(value)) and value != schema.show(first):  # A form spells a number as text.
        warnings.append(f"{schema.show(name)} was given twice, and {schema.show(value)} was ignored")


def _is_blank(name: str, value: object) -> bool:
    return name in _BLANK_IS_ABSENT and isinstance(value, str) and not value.strip()


def _take_loose_names(fields: dict[str, Any], modality: Modality | None, warnings: list[str]) -> None:
    """These aliases are read after a model's own arguments, since a stage is free to give them another meaning."""
    length = "seconds" if modality == "video" else "audio_length" if modality == "audio" else None
    for alias, name in (("steps", "num_inference_steps"), ("duration", length)):
        if name and alias in fields and (value := fields.pop(alias)) != "auto":
            _fill_in(fields, name, value, warnings)


def _chat_modality(fields: dict[str, Any], engine: Engine) -> Modality | None:
    """It is only a first look. The chat route judges `modalities`."""
    made, asked = engine.model.admission.modalities if engine.model else (), str(fields.get("modalities", ""))
    return next((name for name in made if name in asked), next(iter(made), None))


def _take_arguments(fields: dict[str, Any], rules: ModelRules) -> dict[str, object]:
    given = {name: fields.pop(name) for name in rules.arguments if name in fields}
    return {name: value for name, value in resolve_arguments(rules, given).items() if name in given}


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    given = {name: fields.pop(name) for name in _Unsupported.__struct_fields__ if name in fields}
    for name in given:
        if (value := getattr(parse_fields(_Unsupported, given), name)) not in (getattr(_Unsupported(), name), "auto"):
            message = f"{name}: {schema.show(value)} is not supported by this model; leave the field out"
            raise RequestError(message, param=name, code="unsupported_parameter")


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
