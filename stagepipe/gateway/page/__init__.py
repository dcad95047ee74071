"""Serves the web page at `/`, from the files in this folder as they are."""

from pathlib import Path

from aiohttp import web

ROUTES = ("/", "/page/{name}")

# Not from `mimetypes`, which reads the host's tables: a browser refuses a module of the wrong type.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data: blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # The browser itself then refuses to parse a string as HTML.
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Page:
    """Handles the page's routes.

    Files are read once, so that an upgrade on disk cannot put a newer page in front of this server.
    """

    def __init__(self) -> None:
        folder = Path(__file__).parent
        self._assets = {
            path.relative_to(folder).as_posix(): (path.read_bytes(), _MEDIA_TYPES[path.suffix])
            for path in folder.rglob("*")
            if path.suffix in _MEDIA_TYPES
        }
        self._index = self._assets.pop("index.html")

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/", self.index), web.get("/page/{name:.+}", self.asset)]

    async def index(self, request: web.Request) -> web.Response:
        return _reply(*self._index)

    async def asset(self, request: web.Request) -> web.Response:
        if (asset := self._assets.get(request.match_info["name"])) is None:
            raise web.HTTPNotFound
        return _reply(*asset)


def _reply(body: bytes, media_type: str) -> web.Response:
    return web.Response(body=body, content_type=media_type, charset="utf-8", headers=_HEADERS)
