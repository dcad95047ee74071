"""Turns loose input (YAML scalars, form fields, JSON, keyword arguments) into Structs.

Text is read by the type that the schema expects: `no` stays text in a prompt and `1e-3` is a number where one is
wanted. `None` means absent. A number may have a unit if its key ends in `_bytes`, `_s` or `_ms`.
"""

import difflib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect as types

from stagepipe.errors import StagepipeError

KeyPath = tuple[str | int, ...]
T = TypeVar("T", bound=msgspec.Struct)

_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)[^/\s]*(?=@)|([?&]password=)[^&\s']*")
_MISMATCH = object()
_SPELLINGS = {"jpg": "jpeg", "bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}
"""Other words for a choice. Each counts only where that choice is offered."""
_QUANTITY = re.compile(r"([0-9]{1,20}\.?[0-9]{0,20})\s*([a-z]+)")
_BYTES = {"b": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_MILLISECONDS = {"ms": 1, "s": 1000, "m": 60_000, "min": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}
_SECONDS = {unit: Decimal(count) / 1000 for unit, count in _MILLISECONDS.items()}
_UNITS: dict[str, tuple[Mapping[str, int | Decimal], str]] = {
    "_bytes": (_BYTES, "20GiB"),
    "_ms": (_MILLISECONDS, "2s"),
    **dict.fromkeys(("_s", "seconds", "audio_length"), (_SECONDS, "90s, 5m, 2h or 7d")),
}
"""By the end of a key's name: the worth of each unit, and an example."""
_ALIKE = 0.72
"""Below this, difflib's nearest word is more often another key than the one that was meant."""


class FieldError(StagepipeError):
    """A value does not fit its field. `path` names the field."""

    def __init__(self, path: KeyPath, problem: str) -> None:
        super().__init__(f"{dotted(path)}: {problem}" if path else problem)
        self.path = path
        self.problem = problem


class UnknownKeyError(FieldError):
    """A mapping has a key that its class does not."""


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def show(value: object) -> str:
    """A value as it may be quoted in a message: short, on one line."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge integer"
    text = without_passwords(repr(value[:1000] if isinstance(value, str | bytes) else value)[:1000])
    return text if len(text) <= 60 else text[:57] + "..."


def without_passwords(text: str) -> str:
    """A database's URL that was put under the wrong key must not give its password to a log."""
    return _URL_PASSWORD.sub(r"\1\2***", text)


def suggest(word: str, choices: Iterable[str]) -> str:
    """It names one choice only if `word` is a part of that alone, or a slip of the pen away from it."""
    valid, parts = list(choices), set(_words_of(word))
    longer = [choice for choice in valid if parts and parts <= set(_words_of(choice))]
    nearest = longer if len(longer) == 1 else difflib.get_close_matches(word.lower(), valid, n=1, cutoff=_ALIKE)
    if nearest:
        return f"did you mean '{nearest[0]}'?"
    valid = longer or valid
    return f"choose from {', '.join(valid)}" if valid else "there are none to choose from"


def key_paths(cls: type) -> Iterator[tuple[str, ...]]:
    """Every key of a Struct, at any depth. The items of a list add nothing to a path."""
    return _key_paths(_describe_type(cls))


def parse(cls: type[T], data: object, path: KeyPath = (), *, unknown: list[str] | None = None) -> T:
    """Build `cls`, or raise FieldError. Unknown keys are errors unless `unknown` is given to collect them."""
    plain = _read(_describe_type(cls), data, path, unknown)
    try:
        return msgspec.convert(plain, cls, strict=False)
    except msgspec.ValidationError as error:
        raise FieldError(path, str(error)) from None


def _words_of(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _key_paths(kind: types.Type) -> Iterator[tuple[str, ...]]:
    match kind:
        case types.Metadata(inner) | types.ListType(inner):
            yield from _key_paths(inner)
        case types.UnionType(members):
            yield from (path for member in members for path in _key_paths(member))
        case types.StructType():
            for field in kind.fields:
                yield from ((field.encode_name, *rest) for rest in [(), *_key_paths(field.type)])


@cache
def _describe_type(cls: type) -> types.Type:
    return types.type_info(cls)


@cache
def _fields_of(cls: type) -> tuple[dict[str, types.Field], list[str]]:
    kind = _describe_type(cls)
    assert isinstance(kind, types.StructType)
    return {field.encode_name: field for field in kind.fields}, [f.encode_name for f in kind.fields if f.required]


def _read(kind: types.Type, value: object, path: KeyPath, unknown: list[str] | None) -> Any:
    result = _try(kind, value, path, unknown)
    if result is _MISMATCH:
        example = _units_of(path)[1] if isinstance(value, str) and not _NUMBER.fullmatch(value) else ""
        advice = f"; a unit may follow the number, as in {example}" if example else ""
        raise FieldError(path, f"expected {_expected(kind)}, got {show(value)}{advice}")
    return result


def _try(kind: types.Type, value: object, path: KeyPath, unknown: list[str] | None) -> Any:
    match kind:
        case types.Metadata():
            return _try(kind.type, value, path, unknown)
        case types.UnionType():
            for member in kind.types:
                if (result := _try(member, value, path, unknown)) is not _MISMATCH:
                    return result
            return _MISMATCH
        case types.StructType() if isinstance(value, Mapping):
            return _read_struct(kind, value, path, unknown)
        case types.ListType() if isinstance(value, list | tuple) and len(value) >= (kind.min_length or 0):
            return [_read(kind.item_type, item, (*path, index), unknown) for index, item in enumerate(value)]
        case types.DictType() if isinstance(value, Mapping):
            return {key: _read(kind.value_type, item, (*path, key), unknown) for key, item in value.items()}
        case types.IntType() | types.FloatType():
            return _number(kind, _without_unit(kind, value, path))
        case types.BoolType() if isinstance(value, int | str):
            return _BOOLEANS.get(str(value).strip().lower(), _MISMATCH)
        case types.StrType() if isinstance(value, str):
            return _text(kind, value, path)
        case types.BytesType():
            return value if isinstance(value, bytes) else _MISMATCH
        case types.LiteralType():
            return _choice(kind, value)
        case types.NoneType():
            return None if value is None else _MISMATCH
        case types.StructType() | types.ListType() | types.DictType() | types.BoolType() | types.StrType():
            return _MISMATCH
    return value


def _read_struct(
    kind: types.StructType, data: Mapping[Any, object], path: KeyPath, unknown: list[str] | None
) -> dict[str, Any]:
    fields, required = _fields_of(kind.cls)
    values = {}
    for key, value in data.items():
        if key not in fields:
            if unknown is None:
                raise UnknownKeyError((*path, str(key)), f"unknown key; {suggest(str(key), fields)}")
            unknown.append(dotted((*path, str(key))))
        elif value is not None:
            values[key] = _read(fields[key].type, value, (*path, key), unknown)
    for name in required:
        if name not in values:
            raise FieldError((*path, name), f"is required, as {_expected(fields[name].type)}")
    return values


def _choice(kind: types.LiteralType, value: object) -> Any:
    word = value.strip().lower() if isinstance(value, str) else ""
    spellings = [value, word, _SPELLINGS.get(word)] if word else [value]
    return next((choice for given in spellings for choice in kind.values if given in (choice, str(choice))), _MISMATCH)


def _units_of(path: KeyPath) -> tuple[Mapping[str, int | Decimal], str]:
    name = str(path[-1]) if path else ""
    is_rate = name.endswith("_per_s")
    return next((units for ending, units in _UNITS.items() if name.endswith(ending) and not is_rate), ({}, ""))


def _without_unit(kind: types.Type, value: object, path: KeyPath) -> object:
    found = _QUANTITY.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if not (found and (worth := _units_of(path)[0].get(found[2]))):
        return value
    amount = Decimal(found[1]) * worth
    return round(amount) if isinstance(kind, types.IntType) and found[2] in _BYTES else float(amount)


def _number(kind: types.IntType | types.FloatType, value: object) -> Any:
    if isinstance(value, str):
        text = value.strip()
        value = int(text) if _INTEGER.fullmatch(text) else float(text) if _NUMBER.fullmatch(text) else None
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        return _MISMATCH
    if isinstance(kind, types.IntType) and value != math.floor(value):
        return _MISMATCH
    too_low = (kind.ge is not None and value < kind.ge) or (kind.gt is not None and value <= kind.gt)
    too_high = (kind.le is not None and value > kind.le) or (kind.lt is not None and value >= kind.lt)
    if too_low or too_high:
        return _MISMATCH
    return int(value) if isinstance(kind, types.IntType) else float(value)


def _text(kind: types.StrType, value: str, path: KeyPath) -> Any:
    try:
        value.encode()
    except UnicodeEncodeError:
        raise FieldError(path, "is not valid Unicode text") from None
    is_too_long = kind.max_length is not None and len(value) > kind.max_length
    if is_too_long or len(value) < (kind.min_length or 0) or (kind.pattern and not re.search(kind.pattern, value)):
        return _MISMATCH
    return value


def _expected(kind: types.Type) -> str:
    match kind:
        case types.Metadata():
            return (kind.extra or {}).get("expected") or _expected(kind.type)
        case types.UnionType():
            return " or ".join(_expected(member) for member in kind.types if not isinstance(member, types.NoneType))
        case types.IntType() | types.FloatType():
            limits = {"at least": kind.ge, "above": kind.gt, "at most": kind.le, "below": kind.lt}
            bounds = " and ".join(f"{words} {bound}" for words, bound in limits.items() if _is_telling(bound))
            noun = "an integer" if isinstance(kind, types.IntType) else "a finite number"
            return f"{noun} that is {bounds}" if bounds else noun
        case types.LiteralType():
            return " or ".join(map(repr, kind.values))
        case types.BoolType():
            return "true or false"
        case types.StrType():
            return "text"
        case types.BytesType():
            return "a file's bytes"
        case types.ListType():
            return "a list that is not empty" if kind.min_length else "a list"
    return "a mapping of keys to values"


def _is_telling(bound: float | None) -> bool:
    """Some bounds exist only to keep a number within 64 bits."""
    return bound is not None and abs(bound) < 2**62
