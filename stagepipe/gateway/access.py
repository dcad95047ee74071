"""Decides who may call what: keys, the admin rule, and browser origins."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from stagepipe.config.plan import Plan
from stagepipe.config.secrets import configured_keys
from stagepipe.gateway import page
from stagepipe.gateway.responses.replies import HttpError

# An image's URL is handed to browsers, which send no key. Its id cannot be guessed, and listing needs a key.
_NEEDS_NO_KEY = ("/health", "/ready", "/liveness", "/openapi.json", "/v1/images/{id}/content", *page.ROUTES)


class AccessControl:
    """Checks each request's key and origin, and adds CORS headers."""

    def __init__(self, plan: Plan, on_loopback: bool) -> None:
        self._api_key, self._admin_key = configured_keys(plan)
        self._origins = _origins_of(plan)
        self._on_loopback = on_loopback

    @property
    def is_open_to_the_network(self) -> bool:
        return self._api_key is None and not self._on_loopback

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        route = resource.canonical if resource else request.path
        is_admin = route.startswith("/admin")
        if is_admin or request.method not in (hdrs.METH_GET, hdrs.METH_HEAD):
            self._check_origin(request)
        if request.method == hdrs.METH_OPTIONS and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers:
            return _preflight_reply(request)
        if is_admin:
            self._check_admin(request)
        elif self._api_key and route not in _NEEDS_NO_KEY:
            _require_key(request, "API", self._api_key, self._admin_key)
        return await handler(request)

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._origins:
            response.headers.add(hdrs.VARY, hdrs.ORIGIN)
        if (origin := request.headers.get(hdrs.ORIGIN)) and self._is_listed(origin):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = "*" if "*" in self._origins else origin
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = "*"

    def _is_listed(self, origin: str) -> bool:
        return bool(self._origins & {origin.lower(), "*"})

    def _check_origin(self, request: web.Request) -> None:
        origin = request.headers.get(hdrs.ORIGIN)
        if origin is None or self._is_listed(origin):
            return
        is_ours = origin.partition("://")[2].lower() == request.host.lower()
        if not is_ours or not (self._api_key or _is_addressed_directly(request)):
            message = "pages from this origin may not do that; list it in access.allowed_origins"
            raise HttpError(403, "origin_not_allowed", message)

    def _check_admin(self, request: web.Request) -> None:
        if self._admin_key:
            _require_key(request, "admin", self._admin_key)
        elif not (self._on_loopback and _is_addressed_directly(request)) or _came_through_a_proxy(request):
            message = "with no admin key, /admin is served only on loopback; set STAGEPIPE_ADMIN_KEY"
            raise HttpError(403, "admin_disabled", message)


def require_same_access(plans: Sequence[Plan]) -> None:
    """Callers are checked before it is known which model they want, so one port has one set of rules."""
    first, *others = plans
    for plan in others:
        own, usual = ((*configured_keys(one), _origins_of(one)) for one in (plan, first))
        for key, ours, theirs in zip(("api_key_file", "admin_key_file", "allowed_origins"), own, usual, strict=True):
            if ours != theirs:
                problem = f"differs from {first.document.path}; models on one port share their keys and origins"
                raise plan.document.error(("access", key), f"{problem}, so give all the same, e.g. with --set")
        if plan.config.http != first.config.http:
            problem = f"differs from {first.document.path}; models on one port share its limits, so give all the same"
            raise plan.document.error(("http",), problem)


def _origins_of(plan: Plan) -> set[str]:
    """Browsers leave a scheme's own port out of the Origin header."""
    listed = (origin.rstrip("/").lower() for origin in plan.config.access.allowed_origins)
    return {origin.removesuffix(":443" if origin.startswith("https") else ":80") for origin in listed}


def _require_key(request: web.Request, kind: str, *keys: bytes | None) -> None:
    scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    # Digests are compared, so that the time taken does not even tell a key's length.
    given = hashlib.sha256(token.strip().encode(errors="surrogateescape")).digest()
    matches = [hmac.compare_digest(given, hashlib.sha256(key).digest()) for key in keys if key]
    if scheme.lower() != "bearer" or not any(matches):
        message = f"this route needs the {kind} key, as 'Authorization: Bearer KEY'"
        raise HttpError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})


def _is_addressed_directly(request: web.Request) -> bool:
    """Anyone can point a domain of theirs at this server, and a browser then takes their page for ours."""
    try:
        host = request.url.host or ""
        return host == "localhost" or bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def _came_through_a_proxy(request: web.Request) -> bool:
    return any(name in request.headers for name in ("Forwarded", "X-Forwarded-For", "X-Real-IP"))


def _preflight_reply(request: web.Request) -> web.Response:
    asked = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
    allowed = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": asked if asked.isascii() else "",
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=allowed)
