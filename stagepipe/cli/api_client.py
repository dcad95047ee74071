"""Runs jobs on a server through its public routes, and waits out a full queue or a restart."""

import asyncio
import base64
import contextlib
import json
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import aiohttp
import click
import msgspec
from msgspec import Struct

from stagepipe.cli import admin_client
from stagepipe.cli.outputs import JobOutputs, modality_of
from stagepipe.config.secrets import read_key
from stagepipe.errors import JobError, RequestError, StagepipeError
from stagepipe.gateway.responses.replies import ErrorDetail, ErrorReply
from stagepipe.gateway.responses.views import VideoError
from stagepipe.protocol.proxies import proxy_for
from stagepipe.protocol.request import Modality

T = TypeVar("T")

_CONNECT_S, _SILENCE_S = 10, 120
_FIRST_CONTACT_S = 5
"""A server that has never answered is more likely mistyped than restarting."""
_LONG_WAIT_S = 30
_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _LONGEST_RETRY_AFTER_S = 0.25, 5.0, 300.0
_MOST_SUBMISSIONS = 3


class ServerError(StagepipeError):
    """The server cannot be used, for this job or any other."""


class ModelListing(Struct):
    """Reads what a server says about one of its models."""

    id: str
    modalities: tuple[Modality, ...] = ()
    arguments: dict[str, Any] = {}


class _VideoState(Struct):
    """Reads how far a stored job has come."""

    id: str
    status: str
    progress: int
    n: int
    error: VideoError | None = None


class _Reply(Struct):
    """Holds a reply that has been read to its end."""

    status: int
    headers: Mapping[str, str]
    body: bytes

    def error(self) -> ErrorDetail | None:
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(self.body, type=ErrorReply).error
        return None

    def number_in(self, header: str, default: float) -> float:
        text = self.headers.get(header, "")
        return float(text) if text.isascii() and text.isdecimal() else default


class ApiClient:
    """Makes jobs on the server at `url`. A job that is refused or fails raises RequestError or JobError."""

    def __init__(self, url: str, api_key: bytes | None, wait_s: float, on_notice: Callable[[str], None]) -> None:
        self._url, self._base = url, admin_client.base_of(url)
        self._headers = admin_client.headers_with(api_key)
        del self._headers["Content-Type"]
        self._wait_s = wait_s
        self._on_notice = on_notice
        self._has_answered = self._is_away = False
        self._models: dict[str | None, ModelListing] = {}

    async def __aenter__(self) -> Self:
        try:
            proxy = proxy_for(self._base)
        except ValueError as error:
            raise RequestError(f"--url: {self._url} is no URL: {error}") from None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), headers=self._headers, proxy=proxy, requote_redirect_url=False
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def served_name(self, model: str | None) -> str:
        return (await self.describe(model)).id

    async def describe(self, model: str | None) -> ModelListing:
        """It waits for a model that is loading, since that does not know yet what it makes."""
        path = f"/v1/models/{quote(model or 'default', safe='')}"
        while model not in self._models:
            listing = self._read(await self._call("GET", path), ModelListing)
            if listing.modalities:
                self._models[model] = listing
            else:
                await self._call("GET", f"/ready?model={quote(listing.id, safe='')}")
                await asyncio.sleep(_FIRST_PAUSE_S)
        return self._models[model]

    async def make(
        self, fields: Mapping[str, Any], key: str | None, on_progress: Callable[[int], None] = lambda percent: None
    ) -> JobOutputs:
        """A job with a `key` outlives this process, and the same key finds it again. One without ends with it."""
        modality = modality_of(fields, (await self.describe(fields.get("model"))).modalities)
        sent = {name: value for name, value in fields.items() if name != "modality"}
        if modality == "video":
            return await self._video(sent, key, on_progress)
        if modality == "image":
            reply = await self._call("POST", "/v1/images/generations", sent, key, blocks=True)
            files = [base64.b64decode(item["b64_json"]) for item in self._read(reply, dict)["data"]]
        else:
            # Unlike the route for sound, chat can answer with several outputs.
            chat = {"messages": [{"role": "user", "content": sent.pop("prompt")}], "modalities": [modality]}
            reply = await self._call("POST", "/v1/chat/completions", sent | chat, key, blocks=True)
            answers = [choice["message"] for choice in self._read(reply, dict)["choices"]]
            files = [
                base64.b64decode(one["audio"]["data"]) if one["audio"] else one["content"].encode() for one in answers
            ]
        outputs = self._read(reply, JobOutputs)
        outputs.id, outputs.files, outputs.channels = None, files, int(reply.number_in("X-Channels", 0)) or None
        return outputs

    async def _video(self, fields: dict[str, Any], key: str | None, on_progress: Callable[[int], None]) -> JobOutputs:
        path, own_key, submissions = "/v1/videos", key or secrets.token_hex(16), 0
        if "extend" in fields:
            if "video" in fields:
                raise RequestError("video: a job either edits a clip or extends one; leave one of the two out")
            path, fields["video"] = "/v1/videos/extensions", fields.pop("extend")
        while True:
            reply = await self._call("POST", path, fields, own_key)
            submissions += 1
            try:
                return await self._collect(reply, on_progress)
            except RequestError as error:
                # The job is gone if it expired, or if the server came back with another state folder.
                if error.code != "video_not_found" or submissions == _MOST_SUBMISSIONS:
                    raise
            except asyncio.CancelledError:
                if key is None:
                    await self._cancel(self._read(reply, _VideoState).id)
                raise

    async def _collect(self, reply: _Reply, on_progress: Callable[[int], None]) -> JobOutputs:
        job = self._read(reply, _VideoState)
        path = f"/v1/videos/{quote(job.id, safe='')}"
        while job.status in ("queued", "in_progress"):
            on_progress(job.progress)
            await asyncio.sleep(reply.number_in("openai-poll-after-ms", 1000) / 1000)
            job = self._read(reply := await self._call("GET", path), _VideoState)
        if job.error:
            raise JobError(job.error.message, code=job.error.code)
        outputs = self._read(reply, JobOutputs)
        for index in range(job.n):
            content = await self._call("GET", f"{path}/content?index={index}")
            outputs.files.append(content.body)
            outputs.channels = int(content.number_in("X-Channels", 0)) or None
        return outputs

    async def _cancel(self, job: str) -> None:
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(_CONNECT_S):
                await self._send("POST", f"/v1/videos/{quote(job, safe='')}/cancel", None, None, False)

    async def _call(
        self,
        method: str,
        path: str,
        fields: Mapping[str, Any] | None = None,
        key: str | None = None,
        blocks: bool = False,
    ) -> _Reply:
        """A full queue is waited for as long as it takes, and any other trouble that may pass for `wait_s`."""
        failing_since, pause_s = None, _FIRST_PAUSE_S
        while True:
            began, reply = time.monotonic(), None
            try:
                reply = await self._send(method, path, fields, key, blocks)
            except (aiohttp.ClientSSLError, aiohttp.InvalidURL, ValueError) as error:
                raise ServerError(f"no stagepipe server answers at {self._url}: {error}") from None
            except (aiohttp.ClientError, OSError) as error:
                trouble = f"no stagepipe server answers at {self._url}: {str(error) or 'timed out'}"
            else:
                self._has_answered = True
                if (passing := self._passing_trouble(reply)) is None:
                    self._is_away = False
                    return reply
                trouble = passing
            if reply and reply.status == 429:
                failing_since = None
            elif blocks and key and time.monotonic() - began > _LONG_WAIT_S:
                # A long job is silent, and a proxy may tire of it. The server has not failed if it answers this.
                await self._call("GET", "/v1/models")
                failing_since = None
            else:
                failing_since = failing_since or time.monotonic()
                self._go_on_waiting(time.monotonic() - failing_since, trouble)
            await asyncio.sleep(
                min(reply.number_in("Retry-After", pause_s), _LONGEST_RETRY_AFTER_S) if reply else pause_s
            )
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _go_on_waiting(self, waited_s: float, trouble: str) -> None:
        if waited_s >= (self._wait_s if self._has_answered else min(self._wait_s, _FIRST_CONTACT_S)):
            raise ServerError(trouble)
        if self._has_answered and not self._is_away:
            self._is_away = True
            self._on_notice(f"{trouble}; waiting for up to {self._wait_s:g} s")

    async def _send(
        self, method: str, path: str, fields: Mapping[str, Any] | None, key: str | None, blocks: bool
    ) -> _Reply:
        # To hang up on a blocking job that has no key would cancel it.
        timeout = aiohttp.ClientTimeout(connect=_CONNECT_S, sock_read=None if blocks and not key else _SILENCE_S)
        headers, body = {"Idempotency-Key": key} if key else {}, _body_of(fields) if fields else None
        # A result may be at a signed URL of the server's bucket. aiohttp sends the key to no other origin.
        is_download = "/content?" in path
        async with self._session.request(
            method, self._base + path, data=body, headers=headers, timeout=timeout, allow_redirects=is_download
        ) as reply:
            return _Reply(reply.status, (*reply.history, reply)[0].headers, await reply.read())

    def _passing_trouble(self, reply: _Reply) -> str | None:
        """None for a success. It raises for a refusal that would only be repeated."""
        if reply.status == 200:
            return None
        if (error := reply.error()) is None:
            answer = f"{self._url} answered {reply.status}"
            if reply.status == 413:
                raise RequestError(f"{answer}: the request is too large for a proxy on the way")
            if reply.status not in (408, 429, 502, 503, 504):
                raise ServerError(f"{answer}, and not as a stagepipe server does")
            return answer
        has_ended = reply.headers.get("x-should-retry") == "false" and error.code != "shutting_down"
        if reply.status in (408, 429, 503) and not has_ended:
            return error.message
        if reply.status == 401:
            raise ServerError(f"{error.message}; set STAGEPIPE_API_KEY or --api-key-file")
        raise (RequestError if reply.status < 500 else JobError)(error.message, code=error.code)

    def _read(self, reply: _Reply, cls: type[T]) -> T:
        try:
            return msgspec.json.decode(reply.body, type=cls)
        except (msgspec.DecodeError, UnicodeError):
            raise ServerError(f"what answers at {self._url} is no stagepipe server") from None


def client_for(url: str, api_key_file: Path | None, wait_s: float) -> ApiClient:
    return ApiClient(url, read_key("api", api_key_file), wait_s, lambda notice: click.echo(notice, err=True))


def _body_of(fields: Mapping[str, Any]) -> aiohttp.Payload:
    """Files go as they are, since base64 would take a third more of the server's limit."""
    lists = {name: value if isinstance(value, list) else [value] for name, value in fields.items()}
    files = {name: items for name, items in lists.items() if any(isinstance(item, bytes) for item in items)}
    if not files:
        return aiohttp.JsonPayload(fields)
    form = aiohttp.FormData()
    for name, value in fields.items():
        for item in files.get(name, [value]):
            if isinstance(item, bytes):
                form.add_field(name, item, filename=name)
            else:
                form.add_field(name, item if isinstance(item, str) else json.dumps(item))
    return form()
