"""Reads a JSON, multipart or urlencoded body into the same nested fields."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import Any
from urllib.parse import parse_qsl

from aiohttp import BodyPartReader, StreamReader, web
from aiohttp.http_exceptions import HttpProcessingError

from stagepipe import schema
from stagepipe.errors import RequestError
from stagepipe.gateway.responses.replies import HttpError
from stagepipe.media.uploads import is_image

_MAX_FIELDS = 256
_MAX_DEPTH = 8
_MAX_JSON_DEPTH = 32
MAX_VALUES = 100_000
_MAX_FORM_TEXT_BYTES = 2**20
_PARSE_OFF_LOOP_BYTES = 64 * 1024
_READ_BYTES = 256 * 1024
_FORM_KEY = re.compile(r"([^\[\]]+)((?:\[[^\[\]]*\])*)")
_UNREADABLE = (ValueError, AssertionError, LookupError, RuntimeError, HttpProcessingError, web.RequestPayloadError)


async def read_fields(request: web.Request, limit: int) -> dict[str, Any]:
    """Form values are text, and an upload that is not text is bytes."""
    if (request.content_length or 0) > limit:
        raise too_large(limit)
    try:
        if request.content_type == "multipart/form-data":
            return _nest([field async for field in _read_parts(request, limit)])
        body = await read_at_most(request.content, limit)
    except _UNREADABLE as error:
        raise RequestError(f"the body cannot be read: {error}", code="invalid_body") from None
    # `curl -d '{...}'` sends JSON under the form type.
    is_form = request.content_type == "application/x-www-form-urlencoded" and body[:64].lstrip()[:1] != b"{"
    parse = _parse_form if is_form else _parse_json_body
    return await asyncio.to_thread(parse, body) if len(body) > _PARSE_OFF_LOOP_BYTES else parse(body)


async def read_at_most(content: StreamReader, limit: int) -> bytearray:
    body = bytearray()
    while chunk := await content.read(_READ_BYTES):
        body += chunk
        if len(body) > limit:
            raise too_large(limit)
    return body


def parse_json(text: str | bytes | bytearray, name: str) -> Any:
    """Python's parser takes NaN and Infinity, as Python clients write them, so the error can name the field."""
    raw = text.encode(errors="replace") if isinstance(text, str) else text
    if sum(map(raw.count, b",[{")) > MAX_VALUES:  # Each would become an object many times its size.
        raise RequestError(f"{name} holds more than {MAX_VALUES} commas and brackets", code="invalid_body")
    param = None if name == "the body" else name
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not valid JSON: {error}", param=param, code="invalid_body") from None
    level = [value] if raw.count(b"[") + raw.count(b"{") >= _MAX_JSON_DEPTH else []
    for _ in range(_MAX_JSON_DEPTH if level else 0):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        level = [item for container in containers for item in container]
    if level:
        raise RequestError(f"{name} is nested more than {_MAX_JSON_DEPTH} deep", param=param, code="invalid_body")
    return value


def _parse_json_body(body: bytearray) -> dict[str, Any]:
    fields = parse_json(body, "the body") if body.strip() else {}
    if not isinstance(fields, dict):
        raise RequestError(f"the body must be a JSON object, got {schema.show(fields)}", code="invalid_body")
    return fields


def _parse_form(body: bytearray) -> dict[str, Any]:
    if body.count(b"%") > _MAX_FORM_TEXT_BYTES:
        raise HttpError(413, "body_too_large", "the form has too many escapes; send large values as multipart")
    try:
        pairs = parse_qsl(body.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MAX_FIELDS)
    except ValueError as error:
        raise RequestError(f"the form cannot be read: {error}", code="invalid_body") from None
    return _nest(pairs)


async def _read_parts(request: web.Request, limit: int) -> AsyncIterator[tuple[str, str | bytes]]:
    """aiohttp's own size limit does not cover multipart bodies, so the bytes are counted here."""
    reader, count = await request.multipart(), 0
    while part := await reader.next():
        count += 1
        if not isinstance(part, BodyPartReader) or not part.name or count > _MAX_FIELDS:
            raise ValueError(f"a form has at most {_MAX_FIELDS} parts, each with a name, and none nested")
        chunks = []
        while not part.at_eof():
            chunks.append(await part.read_chunk(_READ_BYTES))
            if request.content.total_bytes > limit:
                raise too_large(limit)
        if part.headers.get("Content-Transfer-Encoding", "binary").lower() not in ("binary", "8bit", "7bit"):
            raise ValueError("Content-Transfer-Encoding is not supported; send each part as it is")
        yield part.name, _text_or_file(b"".join(chunks), part.get_charset(default="utf-8-sig"))


def _text_or_file(data: bytes, charset: str) -> str | bytes:
    """A part's file name and type mean nothing: clients label text as files, and files as anything."""
    try:
        return data if is_image(data) else data.decode(charset)
    except (UnicodeError, LookupError):
        return data


def _nest(pairs: Sequence[tuple[str, object]]) -> dict[str, Any]:
    """`a[b]=1` gives {"a": {"b": "1"}}. `a[]=1` and `a[0]=1` give {"a": ["1"]}, and `a[][b]=1` a list of objects."""
    _refuse_ragged_lists(Counter(name for name, _ in pairs))
    fields: dict[str, Any] = {}
    seen: Counter[str] = Counter()
    for name, value in pairs:
        found = _FORM_KEY.fullmatch(name)
        path = [found[1], *(key or str(seen[name]) for key in re.findall(r"\[(.*?)\]", found[2]))] if found else [name]
        seen[name] += 1
        if len(path) > _MAX_DEPTH:
            raise RequestError(f"{schema.show(name)} is nested more than {_MAX_DEPTH} deep", param=path[0][:80])
        node: Any = fields
        for parent in path[:-1]:
            node = node.setdefault(parent, {}) if isinstance(node, dict) else None
        if not isinstance(node, dict) or path[-1] in node:
            raise RequestError(f"{schema.show(name)} is given more than once", param=path[0][:80])
        node[path[-1]] = value
    return {name: _with_lists(value) for name, value in fields.items()}


def _refuse_ragged_lists(counts: Counter[str]) -> None:
    """The SDK sends a list of objects key by key, so if one object lacks a key there is no telling which."""
    lengths: dict[str, int] = {}
    for name, count in counts.items():
        owner, is_listed, _ = name.partition("[][")
        if is_listed and lengths.setdefault(owner, count) != count:
            problem = "in a form, every object of a list must have the same keys; or send the list as JSON text"
            raise RequestError(f"{owner[:80]}: {problem}", param=owner[:80])


def _with_lists(node: object) -> object:
    if not isinstance(node, dict):
        return node
    items = {key: _with_lists(value) for key, value in node.items()}
    indices = [str(index) for index in range(len(items))]
    return [items[index] for index in indices] if items.keys() == set(indices) else items


def too_large(limit: int) -> HttpError:
    return HttpError(413, "body_too_large", f"the body is larger than {limit} bytes (limits.max_upload_bytes)")
