"""Reads a JSON, multipart or urlencoded body into the same nested fields."""

import json
import re
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from email.message import Message
from email.utils import collapse_rfc2231_value
from typing import Any
from urllib.parse import parse_qsl

from aiohttp import BodyPartReader, HttpVersion11, StreamReader, hdrs, web
from aiohttp.http_exceptions import HttpProcessingError

from stagepipe import schema
from stagepipe.errors import RequestError
from stagepipe.gateway.parsing.budget import BUFFER, SMALL_BYTES, BodyBuffer
from stagepipe.gateway.responses.replies import HttpError
from stagepipe.media.uploads import is_image

_MAX_FIELDS = 256
_MAX_DEPTH = 8
_MAX_JSON_DEPTH = 32
MAX_VALUES = 100_000
_MAX_FORM_TEXT_BYTES = 2**20
_LONGEST_NAME = 256
_READ_BYTES = 256 * 1024
_FORM_KEY = re.compile(r"([^\[\]]+)((?:\[[^\[\]]*\])*)")
_REPEATABLE = ("image", "url")
"""vLLM-Omni's clients send several images under one plain name."""
_UNREADABLE = (ValueError, AssertionError, LookupError, RuntimeError, HttpProcessingError, web.RequestPayloadError)

_Span = tuple[int, int, str]
"""Where a part begins and ends in the buffer, and its charset."""


async def read_fields(request: web.Request, limit: int) -> dict[str, Any]:
    """Form values are text, and an upload that is not text is bytes."""
    if (request.content_length or 0) > limit:
        raise too_large(limit)
    if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.version >= HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0  # Or aiohttp would take the reply for begun.
    buffer = request[BUFFER]
    try:
        if request.content_type == "multipart/form-data":
            parts = [part async for part in _read_parts(request, buffer, limit)]
            return await buffer.process(lambda: _nest([(name, _value_of(buffer, *span)) for name, span in parts]))
        await read_at_most(request.content, buffer, limit)
    except _UNREADABLE as error:
        raise RequestError(f"the body cannot be read: {error}", code="invalid_body") from None
    may_be_form = request.content_type == "application/x-www-form-urlencoded"
    return await buffer.process(lambda: _parse_body(buffer.read(), may_be_form))


async def read_at_most(content: StreamReader, buffer: BodyBuffer, limit: int) -> None:
    start = buffer.size
    # A body that has all come needs no timer.
    while (
        chunk := content.read_nowait(_READ_BYTES)
        if content.is_eof()
        else await buffer.wait_for(content.read(_READ_BYTES))
    ):
        if buffer.size + len(chunk) - start > limit:
            raise too_large(limit)
        buffer.append(chunk)


def parse_json(text: str | bytes, name: str) -> Any:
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


def _parse_body(body: bytes, may_be_form: bool) -> dict[str, Any]:
    if may_be_form and body[:64].lstrip()[:1] != b"{":  # `curl -d '{...}'` sends JSON under the form type.
        return _parse_form(body)
    fields = parse_json(body, "the body") if body.strip() else {}
    if not isinstance(fields, dict):
        raise RequestError(f"the body must be a JSON object, got {schema.show(fields)}", code="invalid_body")
    return fields


def _parse_form(body: bytes) -> dict[str, Any]:
    if body.count(b"%") > _MAX_FORM_TEXT_BYTES:
        raise HttpError(413, "body_too_large", "the form has too many escapes; send large values as multipart")
    try:
        pairs = parse_qsl(body.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MAX_FIELDS)
    except ValueError as error:
        raise RequestError(f"the form cannot be read: {error}", code="invalid_body") from None
    return _nest(pairs)


async def _read_parts(request: web.Request, buffer: BodyBuffer, limit: int) -> AsyncIterator[tuple[str, _Span]]:
    """aiohttp's own size limit does not cover multipart bodies, so the bytes are counted here."""
    reader, count = await request.multipart(), 0
    while part := await buffer.wait_for(reader.next()):
        count += 1
        if not isinstance(part, BodyPartReader) or not (name := _name_of(part)) or count > _MAX_FIELDS:
            raise ValueError(f"a form has at most {_MAX_FIELDS} parts, each with a name, and none nested")
        start = buffer.size
        while not part.at_eof():
            buffer.append(await buffer.wait_for(part.read_chunk(SMALL_BYTES)))
            if request.content.total_bytes > limit:
                raise too_large(limit)
        if part.headers.get("Content-Transfer-Encoding", "binary").lower() not in ("binary", "8bit", "7bit"):
            raise ValueError("Content-Transfer-Encoding is not supported; send each part as it is")
        yield name, (start, buffer.size, part.get_charset(default="utf-8-sig")[:_LONGEST_NAME])


def _name_of(part: BodyPartReader) -> str:
    """aiohttp's own parser gives up on the whole header if a file's name has several semicolons."""
    header = Message()
    header[hdrs.CONTENT_DISPOSITION] = part.headers.get(hdrs.CONTENT_DISPOSITION, "")
    return collapse_rfc2231_value(header.get_param("name", "", hdrs.CONTENT_DISPOSITION))[:_LONGEST_NAME]


def _value_of(buffer: BodyBuffer, start: int, end: int, charset: str) -> str | bytes:
    """A part's file name and type mean nothing: clients label text as files, and files as anything."""
    data = buffer.read(start, end)
    try:
        return data if is_image(data) else data.decode(charset)
    except (UnicodeError, LookupError):
        return data


def _nest(pairs: Sequence[tuple[str, object]]) -> dict[str, Any]:
    """`a[b]=1` gives {"a": {"b": "1"}}. `a[]=1` and `a[0]=1` give {"a": ["1"]}, and `a[][b]=1` a list of objects."""
    counts = Counter(name for name, _ in pairs)
    _refuse_ragged_lists(counts)
    repeated = [name for name in _REPEATABLE if counts[name] + counts[f"{name}[]"] > 1]
    pairs = [(f"{name}[]" if name in repeated else name, value) for name, value in pairs]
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
