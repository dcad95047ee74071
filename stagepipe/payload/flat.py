"""Flattens a Struct of payload values to dotted keys and back, checking every value against its annotation."""

import types
import typing
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec
import torch

from stagepipe import schema
from stagepipe.errors import PayloadError

Flat = dict[str, Any]
T = TypeVar("T", bound=msgspec.Struct)

_PLAIN = (torch.Tensor, bool, int, float, str)


def flatten(struct: msgspec.Struct, prefix: str = "") -> Flat:
    """Fields that hold their default of None are left out."""
    flat: Flat = {}
    for name, field in _fields(type(struct)).items():
        value = getattr(struct, name)
        if value is None and field.default is None:
            continue
        key = prefix + name
        if isinstance(value, msgspec.Struct) and _is_struct(field.type) and isinstance(value, field.type):
            flat |= flatten(value, f"{key}.")
        elif isinstance(value, dict) and (parts := _dict_parts(field.type)):
            for entry, item in value.items():
                _check(entry, parts[0], f"a key of {key}")
                flat[f"{key}.{entry}"] = _check(item, parts[1], f"{key}.{entry}")
        else:
            flat[key] = _check(value, field.type, key)
    return flat


def unflatten(flat: Mapping[str, Any], cls: type[T], prefix: str = "") -> T:
    fields = _fields(cls)
    values: dict[str, Any] = {}
    groups: dict[str, Flat] = {}
    for key, value in flat.items():
        name, dot, rest = key.partition(".")
        if name not in fields:
            raise PayloadError(f"{prefix}{key}: unknown key in {cls.__name__}; {schema.suggest(name, fields)}")
        if dot:
            groups.setdefault(name, {})[rest] = value
        else:
            values[name] = _check(value, fields[name].type, prefix + key)
    for name, group in groups.items():
        values[name] = _unflatten_group(group, fields[name].type, f"{prefix}{name}.")
    for name in _required(cls):
        if name not in values:
            values[name] = _empty(fields[name].type, prefix + name)
    return cls(**values)


def map_tensors(flat: Mapping[str, Any], convert: Callable[[torch.Tensor], torch.Tensor]) -> Flat:
    return {key: _map(value, convert) for key, value in flat.items()}


def _map(value: object, convert: Callable[[torch.Tensor], torch.Tensor]) -> object:
    if isinstance(value, (list, tuple)):
        return type(value)(_map(item, convert) for item in value)
    return convert(value) if isinstance(value, torch.Tensor) else value


def _unflatten_group(group: Flat, annotation: Any, prefix: str) -> Any:
    if _is_struct(annotation):
        return unflatten(group, annotation, prefix)
    if typing.get_origin(annotation) is not dict:
        raise PayloadError(f"{prefix}{next(iter(group))}: unknown key; {prefix[:-1]} has no parts")
    key_type, value_type = typing.get_args(annotation)
    entries = {}
    for key, value in group.items():
        if key_type is int and not key.removeprefix("-").isdecimal():
            raise PayloadError(f"{prefix}{key}: expected an integer key")
        entries[key_type(key)] = _check(value, value_type, prefix + key)
    return entries


def _empty(annotation: Any, key: str) -> Any:
    """An empty group leaves no key behind."""
    if _is_struct(annotation) or typing.get_origin(annotation) is dict:
        return _unflatten_group({}, annotation, f"{key}.")
    raise PayloadError(f"{key}: is required but missing")


@cache
def _fields(cls: type[msgspec.Struct]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(cls)}


@cache
def _required(cls: type[msgspec.Struct]) -> list[str]:
    return [name for name, field in _fields(cls).items() if field.required]


@cache
def _dict_parts(annotation: Any) -> tuple[Any, ...]:
    return typing.get_args(annotation) if typing.get_origin(annotation) is dict else ()


@cache
def _plain_types(annotation: Any) -> tuple[type, ...]:
    """Those whose instances match with no further look."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return tuple(member for member in (typing.get_args(annotation) if is_union else [annotation]) if member in _PLAIN)


def _is_struct(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, msgspec.Struct)


def _check(value: object, annotation: Any, key: str) -> object:
    if not _is_payload_value(value):
        raise PayloadError(
            f"{key}: a payload holds dense tensors, 64-bit numbers, text, booleans, and lists and tuples of those; "
            f"got {type(value).__name__}"
        )
    if type(value) not in _plain_types(annotation) and not _matches(value, annotation):
        expected = annotation.__name__ if isinstance(annotation, type) else annotation
        raise PayloadError(f"{key}: expected {expected}, got {type(value).__name__}")
    return value


def _is_payload_value(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_payload_value, value))
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not value.is_quantized
    return -(2**63) <= value < 2**64 if type(value) is int else type(value) in (bool, float, str, types.NoneType)


def _matches(value: object, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return any(_matches(value, member) for member in arguments)
    if origin is typing.Annotated:
        return _matches(value, arguments[0])
    if origin is typing.Literal:
        return not isinstance(value, torch.Tensor) and value in arguments
    if origin in (list, tuple) and isinstance(value, list | tuple) and isinstance(value, origin):
        if origin is list or arguments[-1] is ...:
            return all(_matches(item, arguments[0]) for item in value)
        return len(value) == len(arguments) and all(map(_matches, value, arguments))
    if annotation in (int, float):
        return type(value) in (int, annotation)
    return annotation is Any or (origin is None and isinstance(value, annotation))
