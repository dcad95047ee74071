"""Reads the values of a model's own arguments, by the types of their defaults."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any

import msgspec

from stagepipe import schema
from stagepipe.errors import RequestError, StartupError
from stagepipe.protocol.request import ArgumentValue, GenerationRequest, ResolvedRequest
from stagepipe.protocol.rules import Argument, ModelRules, PoolFacts

_LONGEST_TEXT = 1000
_LARGEST_INTEGER = 2**62
_COMMON_FIELDS = {*GenerationRequest.__struct_fields__, *dir(ResolvedRequest), "model", "stream", "response_format"}
_COMMON_FIELDS -= {"strength", "mask", "last_frame", "video", "extend", "aspect_ratio"}
"""Stages of earlier releases were free to declare these. Where one does, its own meaning holds."""


def declared_arguments(rules: ModelRules) -> dict[str, Argument]:
    return {name: rule if isinstance(rule, Argument) else Argument(rule) for name, rule in rules.arguments.items()}


def with_stage_arguments(rules: ModelRules, pools: Mapping[str, PoolFacts]) -> ModelRules:
    """The model's rules, with the request fields that the pools' stages add."""
    arguments = dict(rules.arguments)
    for pool, facts in pools.items():
        for name, rule in facts.arguments.items():
            if name in _COMMON_FIELDS or arguments.setdefault(name, rule) != rule:
                raise StartupError(
                    f"stage '{pool}' declares the request field '{name}', which has another meaning here"
                )
    merged = msgspec.structs.replace(rules, arguments=arguments)
    switches = {name for name, rule in declared_arguments(merged).items() if isinstance(rule.default, bool)}
    for pool, facts in pools.items():
        if facts.only_if and facts.only_if not in switches and not hasattr(ResolvedRequest, facts.only_if):
            raise StartupError(f"stage '{pool}': only_if names '{facts.only_if}', which is no true-or-false field")
    return merged


def resolve_arguments(rules: ModelRules, given: Mapping[str, object]) -> dict[str, ArgumentValue]:
    declared = declared_arguments(rules)
    for name in given.keys() - declared:
        problem = f"this model has no argument {schema.show(name)}; {schema.suggest(str(name), declared)}"
        raise RequestError(f"extra_params: {problem}", param="extra_params", code="unsupported_parameter")
    return {name: _read(name, rule, given.get(name)) for name, rule in declared.items()}


def check_caps(rules: ModelRules, values: Mapping[str, ArgumentValue], usual: Mapping[str, ArgumentValue]) -> None:
    """`usual` holds the values of a request that sets none."""
    for name in (name for name, rule in declared_arguments(rules).items() if rule.is_capped):
        value, cap, param = values[name], usual[name], f"extra_params.{name}"
        if isinstance(value, str) or isinstance(cap, str):
            if value != cap:
                raise RequestError(f"{param}: only the server's defaults.extra_params may set this", param=param)
        elif value > cap:
            raise RequestError(f"{param}: the limit is {cap}, which defaults.extra_params can raise", param=param)


def read_like(known: Mapping[str, ArgumentValue], given: Mapping[str, object]) -> dict[str, ArgumentValue]:
    """Those of the given fields that `known` has, each read as the type that it has there."""
    rules = {
        name: Argument(value, is_json=isinstance(value, str) and not isinstance(given[name], str))
        for name, value in known.items()
        if name in given
    }
    return {name: _read(name, rule, given[name]) for name, rule in rules.items()}


def _read(name: str, rule: Argument, given: object) -> ArgumentValue:
    if given is None:
        return rule.default
    param = f"extra_params.{name}"
    kind: Any = type(rule.default)
    try:
        if rule.is_json and not isinstance(given, str):
            given = msgspec.json.encode(given).decode()
        holder = schema.parse(_holder(kind, rule.minimum, rule.maximum), {"value": given})
        if rule.is_json and holder.value:
            msgspec.json.decode(holder.value)
    except schema.FieldError as error:
        raise RequestError(f"{param}: {error.problem}", param=param) from None
    except (msgspec.MsgspecError, TypeError, RecursionError):
        raise RequestError(f"{param}: expected a JSON value, got {schema.show(given)}", param=param) from None
    value: ArgumentValue = holder.value
    if rule.choices and value not in rule.choices:
        choices = ", ".join(map(str, rule.choices))
        raise RequestError(f"{param}: {schema.show(value)} is not available; there is: {choices}", param=param)
    return value


@cache
def _holder(kind: Any, minimum: float | None, maximum: float | None) -> Any:
    """A Struct with one field, since that is what `schema` reads."""
    if kind is str:
        meta = msgspec.Meta(max_length=_LONGEST_TEXT, extra={"expected": f"text of up to {_LONGEST_TEXT} characters"})
    elif kind is int:
        low, high = -_LARGEST_INTEGER if minimum is None else minimum, _LARGEST_INTEGER if maximum is None else maximum
        meta = msgspec.Meta(ge=int(low), le=int(high))
    else:
        meta = msgspec.Meta(ge=minimum, le=maximum)
    return msgspec.defstruct("Holder", [("value", Annotated[kind, meta])])
