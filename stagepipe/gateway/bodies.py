"""Reads a JSON, multipart or urlencoded body into the same nested fields."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Iterable
from typing import Any
from urllib.parse import parse_qsl

from aiohttp import BodyPartReader, hdrs, web
from aiohttp.http_exceptions import HttpProcessingError

from stagepipe import schema
from stagepipe.errors import RequestError
from stagepipe.gateway.replies import HttpError

_MAX_FIELDS = 256
_MAX_DEPTH = 8
_MAX_VALUES = 20_000
_MAX_FORM_TEXT_BYTES = 2**20
_PARSE_OFF_LOOP_BYTES = 64 * 1024
_READ_BYTES = 256 * 1024
_FORM_KEY = re.compile(r"([^\[\]]+)((?:\[[^\[\]]*\])*)")
_UNREADABLE = (ValueError, AssertionError, LookupError, RuntimeError, HttpProcessingError, web.RequestPayloadError)


async def read_fields(request: web.Request, limit: int) -> dict[str, Any]:
    """Form values are text, and an upload is bytes."""
    if (request.content_length or 0) > limit:
        raise _too_large(limit)
    try:
        if request.content_type == "multipart/form-data":
            return _nest([field async for field in _read_parts(request, limit)])
        body = bytearray()
        while chunk := await request.content.read(_READ_BYTES):
            body += chunk
            if len(body) > limit:
                raise _too_large(limit)
    except _UNREADABLE as error:
        raise RequestError(f"the body cannot be read: {error}", code="invalid_body") from None
    # `curl -d '{...}'` sends JSON under the form type.
    is_form = request.content_type == "application/x-www-form-urlencoded" and body[:64].lstrip()[:1] != b"{"
    parse = _parse_form if is_form else _parse_json_body
    return await asyncio.to_thread(parse, body) if len(body) > _PARSE_OFF_LOOP_BYTES else parse(body)


def parse_json(text: str | bytes | bytearray, name: str) -> Any:
    """Python's parser takes NaN and Infinity, as Python clients write them, so the error can name the field."""
    raw = text.encode(errors="replace") if isinstance(text, str) else text
    if sum(map(raw.count, b",[{")) > _MAX_VALUES:  # Each would become an object many times its size.
        raise RequestError(f"{name} holds more than {_MAX_VALUES} values", code="invalid_body")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        param = None if name == "the body" else name
        raise RequestError(f"{name} is not valid JSON: {error}", param=param, code="invalid_body") from None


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
                raise _too_large(limit)
        data = b"".join(chunks)
        is_upload = part.filename is not None or part.headers.get(hdrs.CONTENT_TYPE, "").startswith("image/")
        yield part.name, data if is_upload else data.decode(part.get_charset(default="utf-8"))


def _nest(pairs: Iterable[tuple[str, object]]) -> dict[str, Any]:
    """`a[b]=1` becomes {"a": {"b": "1"}}, and `a[]=1` becomes {"a": ["1"]}."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        found = _FORM_KEY.fullmatch(name)
        path = [found[1], *re.findall(r"\[(.*?)\]", found[2])] if found else [name]
        appends = len(path) > 1 and path[-1] == ""
        *parents, leaf = path[:-1] if appends else path
        if len(path) > _MAX_DEPTH:
            raise RequestError(f"{schema.show(name)} is nested more than {_MAX_DEPTH} deep", param=path[0])
        node: Any = fields
        for parent in parents:
            node = node.setdefault(parent, {}) if isinstance(node, dict) else None
        if not isinstance(node, dict) or (leaf in node and not (appends and isinstance(node[leaf], list))):
            raise RequestError(f"{schema.show(name)} is given more than once", param=path[0])
        if appends:
            node.setdefault(leaf, []).append(value)
        else:
            node[leaf] = value
    return fields


def _too_large(limit: int) -> HttpError:
    return HttpError(413, "body_too_large", f"the body is larger than {limit} bytes (limits.max_upload_bytes)")
