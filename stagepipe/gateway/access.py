"""Decides who may call what: keys, tenants, the admin rule, and browser origins."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from stagepipe.config.plan import Plan
from stagepipe.config.secrets import configured_keys
from stagepipe.config.tenants import TenantDirectory, tenants_file_of
from stagepipe.gateway import page
from stagepipe.gateway.callers import CALLER, Caller
from stagepipe.gateway.responses.replies import HttpError

# An image's URL is handed to browsers, which send no key. Its id cannot be guessed, and listing needs a key.
_NEEDS_NO_KEY = ("/health", "/ready", "/liveness", "/openapi.json", "/v1/images/{id}/content", *page.ROUTES)
_SHARED_KEYS = ("api_key_file", "admin_key_file", "tenants_file", "allowed_origins")


class AccessControl:
    """Checks each request's key and origin, and adds CORS headers."""

    def __init__(self, plan: Plan, on_loopback: bool, tenants: TenantDirectory | None = None) -> None:
        self._tenants = tenants or TenantDirectory()
        self._api_key, self._admin_key = configured_keys(plan)
        self._origins = _origins_of(plan)
        self._on_loopback = on_loopback
        self._needs_key = bool(self._api_key or self._tenants.path)

    @property
    def is_open_to_the_network(self) -> bool:
        return not (self._needs_key or self._on_loopback)

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        route = resource.canonical if resource else request.path
        is_admin = route.startswith("/admin")
        if is_admin or request.method not in (hdrs.METH_GET, hdrs.METH_HEAD):
            self._check_origin(request)
        if request.method == hdrs.METH_OPTIONS and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers:
            return _preflight_reply(request)
        self._tenants.refresh()
        CALLER.set(caller := self._identify(request))
        if is_admin:
            self._check_admin(request, caller)
        elif route == "/metrics" and self._tenants.path:
            _require_operator(caller)
        elif caller.tenant is None and route not in _NEEDS_NO_KEY:
            raise _needs_key("API")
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
        if not is_ours or not (self._needs_key or _is_addressed_directly(request)):
            message = "pages from this origin may not do that; list it in access.allowed_origins"
            raise HttpError(403, "origin_not_allowed", message)

    def _identify(self, request: web.Request) -> Caller:
        # Digests are compared, so that the time taken does not even tell a key's length.
        scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        given = _digest(token.strip().encode(errors="surrogateescape")) if scheme.lower() == "bearer" else ""
        if self._admin_key and hmac.compare_digest(given, _digest(self._admin_key)):
            return Caller(sees_all=True, is_operator=True)
        if tenant := self._tenants.owner_of(given):
            return Caller(tenant)
        if not self._needs_key or (self._api_key and hmac.compare_digest(given, _digest(self._api_key))):
            return Caller(is_operator=True)
        is_local_admin = not self._admin_key and self._is_local(request)
        return Caller(None, is_operator=is_local_admin or not self._tenants.path)

    def _is_local(self, request: web.Request) -> bool:
        return self._on_loopback and _is_addressed_directly(request) and not _came_through_a_proxy(request)

    def _check_admin(self, request: web.Request, caller: Caller) -> None:
        if self._admin_key:
            if not caller.sees_all:
                raise _needs_key("admin")
        elif not self._is_local(request):
            message = "with no admin key, /admin is served only on loopback; set STAGEPIPE_ADMIN_KEY"
            raise HttpError(403, "admin_disabled", message)
        _require_operator(caller)


def require_same_access(plans: Sequence[Plan]) -> None:
    """Callers are checked before it is known which model they want, so one port has one set of rules."""
    first, *others = plans
    for plan in others:
        own, usual = ((*configured_keys(one), tenants_file_of(one), _origins_of(one)) for one in (plan, first))
        for key, ours, theirs in zip(_SHARED_KEYS, own, usual, strict=True):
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


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def _needs_key(kind: str) -> HttpError:
    message = f"this route needs the {kind} key, as 'Authorization: Bearer KEY'"
    return HttpError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})


def _require_operator(caller: Caller) -> None:
    if not caller.is_operator:
        message = "this route tells of every tenant, so a tenant's key does not open it"
        raise HttpError(403, "not_allowed", message) if caller.tenant else _needs_key("admin")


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
