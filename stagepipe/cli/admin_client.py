"""Calls a running server's /admin routes."""

import json
import time
import urllib.error
import urllib.request
from collections.abc import Set
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote

from stagepipe.config.secrets import read_key
from stagepipe.errors import RequestError, StagepipeError
from stagepipe.protocol.proxies import proxy_for

_TIMEOUT_S = 10
_POLL_S = 0.25
_STATUS_KEYS = frozenset({"jobs", "stages", "edges"})


def base_of(url: str) -> str:
    base = url.rstrip("/").removesuffix("/v1")
    return base if base.startswith(("http://", "https://")) else f"http://{base}"


def headers_with(key: bytes | None) -> dict[str, str]:
    return {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key.decode('latin-1')}"} if key else {})


def call(
    url: str,
    admin_key_file: Path | None,
    *path: str,
    body: dict[str, object] | None = None,
    model: str | None = None,
    expected: Set[str] = _STATUS_KEYS,
) -> Any:
    """The reply, which must have the `expected` keys. With a body, the call is a POST."""
    base, headers = base_of(url), headers_with(read_key("admin", admin_key_file))
    try:
        address = "/".join([base, "admin", *(quote(part, safe="") for part in path)])
        address += f"?model={quote(model, safe='')}" if model else ""
        request = urllib.request.Request(address, None if body is None else json.dumps(body).encode(), headers)
        proxies = dict.fromkeys(("http", "https"), proxy) if (proxy := proxy_for(address)) else {}
        with urllib.request.build_opener(urllib.request.ProxyHandler(proxies)).open(
            request, timeout=_TIMEOUT_S
        ) as response:
            reply = json.load(response)
    except urllib.error.HTTPError as error:
        raise _refusal(url, error) from None
    except (OSError, ValueError, HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        raise StagepipeError(f"no stagepipe server answers at {url}: {cause}. --url names another") from None
    if not (isinstance(reply, dict) and reply.keys() >= expected):
        raise StagepipeError(f"what answers at {url} is no stagepipe server")
    return reply


def drain_server(url: str, admin_key_file: Path | None, model: str | None, wait: bool) -> Any:
    status = call(url, admin_key_file, "drain", body={}, model=model)
    for name in ([model] if model else status.get("models", [None])) if wait else ():
        while any((status := call(url, admin_key_file, "status", model=name))["jobs"].values()):
            time.sleep(_POLL_S)
    return status


def _refusal(url: str, error: urllib.error.HTTPError) -> StagepipeError:
    try:
        message = json.load(error)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        return StagepipeError(f"{url} answered {error.code} {error.reason}")
    return RequestError(message) if error.code in (400, 404) else StagepipeError(message)
