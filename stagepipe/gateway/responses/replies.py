"""Makes JSON replies, and gives every error one shape."""

import logging
import re
from collections.abc import Callable, Mapping

import msgspec
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from stagepipe.errors import NotAllowedError, QueueFullError, RequestError, StagepipeError, UnavailableError
from stagepipe.gateway.callers import request_id
from stagepipe.protocol.jobs import Failure

logger = logging.getLogger(__name__)

RELEASE_BODY: web.RequestKey[Callable[[], None]] = web.RequestKey("release_body")
"""Gives a POST's share of the body budget back, before its handler has returned."""

_FOLDERS = re.compile(r"""(?<![\w/:.])/(?:[^\s/'"]+/)+""")
_UNKNOWN_IN_PATH = ("stage_not_found", "worker_not_found", "device_not_found")
_KIND_OF_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_STATUS_OF_FAILURE = {
    "invalid_request": 400,
    "cancelled": 422,
    "deadline_exceeded": 504,
    "queue_timeout": 504,
    "run_timeout": 504,
    "shutting_down": 503,
    "stage_unavailable": 503,
    "storage_unavailable": 503,
    "result_too_large": 507,
}


class ErrorDetail(msgspec.Struct):
    """Says what went wrong, in OpenAI's form."""

    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(msgspec.Struct):
    """Wraps an error."""

    error: ErrorDetail


class HttpError(StagepipeError):
    """Carries an error's HTTP status and headers to the middleware that replies."""

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message, code=code)
        self.status = status
        self.param = param
        self.headers = dict(headers or {})

    def detail(self) -> ErrorDetail:
        kind = "server_error" if self.status >= 500 else _KIND_OF_STATUS.get(self.status, "invalid_request_error")
        return ErrorDetail(_encodable(str(self)), kind, self.param and _encodable(self.param), self.code)


def json_reply(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")


def without_paths(text: str) -> str:
    """A worker's error may name files on the server. Clients are told only the last part of each path."""
    return _FOLDERS.sub(".../", text)


def failure_error(failure: Failure) -> HttpError:
    """For a job that was waited for. The SDK would retry a 5xx, and spend the same compute again."""
    status = 400 if failure.is_refusal else _STATUS_OF_FAILURE.get(failure.code, 500)
    headers = {"x-should-retry": "false"} | ({"Retry-After": "5"} if status == 503 else {})
    return HttpError(status, failure.code, without_paths(failure.message), failure.param, headers)


def http_error(error: HttpError | RequestError | UnavailableError) -> HttpError:
    if isinstance(error, RequestError):
        status = 403 if isinstance(error, NotAllowedError) else 404 if error.code in _UNKNOWN_IN_PATH else 400
        return HttpError(status, error.code, str(error), error.param)
    if isinstance(error, UnavailableError):
        status, headers = 429 if isinstance(error, QueueFullError) else 503, {"Retry-After": str(error.retry_after_s)}
        return HttpError(status, error.code, without_paths(str(error)), None, headers)
    return error


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (HttpError, RequestError, UnavailableError) as error:
        reply = error_reply(http_error(error))
        if hdrs.EXPECT in request.headers and not request.content.is_eof():  # The body may never be sent.
            reply.force_close()
        return reply
    except web.HTTPError as error:
        message = f"{error.reason}: {request.method} {request.rel_url.raw_path[:200]!a}"
        allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return error_reply(HttpError(error.status, error.reason.lower().replace(" ", "_"), message, None, allowed))
    except ConnectionError:
        raise
    except Exception:
        logger.exception("a request failed", extra={"request_id": request_id(request)})
        return error_reply(HttpError(500, "internal_error", "the server failed; its log has the details"))


def error_reply(error: HttpError) -> web.Response:
    return json_reply(ErrorReply(error.detail()), error.status, error.headers)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
