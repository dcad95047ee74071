"""Defines a route together with its contract, so that the server and /openapi.json are made from one list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Struct

from stagepipe import schema
from stagepipe.admission.resolver import parse_fields

EVENTS = "text/event-stream"


@dataclass(frozen=True)
class Route:
    """Ties a handler to its path and its schemas."""

    method: Literal["GET", "POST", "DELETE"]
    path: str
    handler: Handler
    summary: str
    reply: type[Struct] | None = None
    """The JSON that a 200 holds."""
    media_types: Sequence[str] = ()
    """What else a 200 can be."""
    body: type[Struct] | None = None
    query: type[Struct] | None = None
    takes_model: bool = False
    """Whether `?model=` picks one of several pipelines."""


def query_of(request: web.Request, cls: type[schema.T]) -> schema.T:
    return parse_fields(cls, {name: value.strip() for name, value in request.query.items() if value}, unknown=[])
