"""Generates the OpenAPI document from the routes and their msgspec types."""

import re
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import msgspec

from stagepipe.gateway.responses.replies import ErrorReply
from stagepipe.gateway.routes.route import Route

_JSON = "application/json"
_BODY_TYPES = (_JSON, "multipart/form-data", "application/x-www-form-urlencoded")
_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")


def document(routes: Sequence[Route], has_several_models: bool) -> dict[str, Any]:
    types = [ErrorReply, *(cls for route in routes for cls in (route.reply, route.body, route.query) if cls)]
    found, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    references = dict(zip(types, found, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        path = _PARAMETER.sub(r"{\1}", route.path)
        operation = paths.setdefault(path, {})[route.method.lower()] = _operation(route, references)
        query = components[route.query.__name__]["properties"] if route.query else {}
        query = query | ({"model": {"type": "string"}} if route.takes_model and has_several_models else {})
        operation["parameters"] += [{"name": name, "in": "query", "schema": schema} for name, schema in query.items()]
    return {
        "openapi": "3.1.0",
        "info": {"title": "stagepipe", "version": metadata.version("stagepipe")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
    }


def _operation(route: Route, references: dict[Any, dict[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {media_type: {} for media_type in route.media_types}
    if route.reply:
        content[_JSON] = {"schema": references[route.reply]}
    responses = {
        "200": {"description": "Success", "content": content},
        "default": {"description": "An error", "content": {_JSON: {"schema": references[ErrorReply]}}},
    }
    if route.path == "/health":
        responses["503"] = {"description": "Starting, stopping or unhealthy", "content": content}
    if route.path.endswith("/content"):
        responses["302"] = {"description": "The file's own URL, with store.redirect"}
        responses["206"] = {"description": "The range that was asked for", "content": content}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in _PARAMETER.findall(route.path)
    ]
    operation = {"summary": route.summary, "parameters": parameters, "responses": responses}
    if route.body:
        body = {media_type: {"schema": references[route.body]} for media_type in _BODY_TYPES}
        return operation | {"requestBody": {"required": True, "content": body}}
    return operation
