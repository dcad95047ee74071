"""Gets a request's input files: uploads, data URLs, and URLs on hosts that the config lists."""

import asyncio
import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import urljoin

import aiohttp
from aiohttp import hdrs
from yarl import URL

from stagepipe import schema
from stagepipe.config.keys import Config
from stagepipe.errors import RequestError
from stagepipe.gateway.parsing.bodies import parse_json, read_at_most, too_large
from stagepipe.gateway.parsing.budget import BodyBuffer
from stagepipe.gateway.responses.replies import HttpError
from stagepipe.protocol.hosts import listed_url
from stagepipe.protocol.inputs import MOST_IMAGES
from stagepipe.protocol.proxies import proxy_for

_FETCH_TIMEOUT_S = 20
_REDIRECTS, _MOST_REDIRECTS = (301, 302, 303, 307, 308), 5


@dataclass
class LoadedInputs:
    """Holds the files of a request, by the field of a GenerationRequest that they belong in."""

    files: dict[str, list[bytes]] = field(default_factory=dict)
    sent_as: dict[str, str] = field(default_factory=dict)
    """The client's name for each field."""

    def request_fields(self) -> dict[str, Any]:
        return {kind: files if kind == "image" else files[0] for kind, files in self.files.items()}


async def load_inputs(
    given: Mapping[str, Mapping[str, object]], config: Config, buffer: BodyBuffer, warnings: list[str]
) -> LoadedInputs:
    """`given` has, for each field of a GenerationRequest, the value of each of the body's fields that stand for it."""
    references = [(kind, *one) for kind, fields in given.items() for one in _references(kind, fields, warnings)]
    loaded, fetcher = LoadedInputs(), _Fetcher(config, buffer)
    # All is fetched before any of it is read, so that no turn in memory is spent waiting for another host.
    readers = [await _reader_of(name, value, fetcher) for _, name, value in references]
    for (kind, name, value), read in zip(references, readers, strict=True):
        loaded.files.setdefault(kind, []).append(value if isinstance(value, bytes) else await buffer.process(read))
        loaded.sent_as[kind] = name
    return loaded


def _references(kind: str, fields: Mapping[str, object], warnings: list[str]) -> list[tuple[str, object]]:
    found = []
    for name, value in fields.items():
        if isinstance(value, str) and value[:64].lstrip().startswith(("{", "[")):
            value = parse_json(value, name)
        found += [(name, one) for one in (value if isinstance(value, list) else [value])]
    # A browser sends an empty part for a file input that was left alone.
    warnings += [f"{name} was empty, so it was ignored" for name, value in found if value == ""]
    found = [(name, value) for name, value in found if value not in ("", {}, None)]
    if len(found) > (most := MOST_IMAGES if kind == "image" else 1):
        problem = f"at most {most} images can be used" if most > 1 else "only one file can be given for this input"
        raise _refusal(found[most][0], problem)
    return found


async def _reader_of(name: str, value: object, fetcher: "_Fetcher") -> Callable[[], bytes]:
    if isinstance(value, str) and value[:64].lstrip().startswith("{"):
        value = parse_json(value, name)
    for key in ("image_url", "video_url", "url"):
        value = value.get(key, value) if isinstance(value, dict) else value
    if isinstance(value, bytes):
        return partial(bytes, value)
    if isinstance(value, str) and value[:5].lower() == "data:":
        return partial(_from_base64, name, value)
    if isinstance(value, str) and value[:8].lower().startswith(("http://", "https://")):
        return await fetcher.fetch(name, value)
    raise _refusal(name, f"expected an uploaded {_noun_of(name)}, or its data URL; got {schema.show(value)}")


def _from_base64(name: str, text: str) -> bytes:
    """Surplus padding is ignored, so text that lacks its own is read too."""
    try:
        return base64.b64decode(text.partition(",")[2] + "==", altchars="-_")
    except ValueError:
        raise _refusal(name, "the data URL is not valid base64") from None


class _Fetcher:
    """Fetches a request's URLs into its buffer. Together they get the time and the bytes that one would."""

    def __init__(self, config: Config, buffer: BodyBuffer) -> None:
        self._config, self._buffer = config, buffer
        self._deadline = asyncio.get_running_loop().time() + _FETCH_TIMEOUT_S
        self._largest_end = buffer.size + config.limits.max_upload_bytes

    async def fetch(self, name: str, address: str) -> Callable[[], bytes]:
        start = self._buffer.size
        try:
            async with asyncio.timeout_at(self._deadline), aiohttp.ClientSession(auto_decompress=False) as session:
                with self._buffer.standing_aside():
                    await self._follow(name, address, session)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise _refusal(name, f"it could not be fetched ({type(error).__name__})") from None
        except HttpError as error:
            raise too_large(self._config.limits.max_upload_bytes) if error.status == 413 else error from None
        return partial(self._buffer.read, start, self._buffer.size)

    async def _follow(self, name: str, address: str, session: aiohttp.ClientSession) -> None:
        for _ in range(1 + _MOST_REDIRECTS):
            url = _listed_url(name, address, self._config)
            headers, proxy = {"Accept-Encoding": "identity"}, await asyncio.to_thread(proxy_for, str(url))
            async with session.get(url, allow_redirects=False, headers=headers, proxy=proxy) as reply:
                if reply.status in _REDIRECTS and hdrs.LOCATION in reply.headers:
                    address = urljoin(str(url), reply.headers[hdrs.LOCATION])
                    continue
                if reply.status != 200:
                    raise _refusal(name, f"its host answered {reply.status}")
                self._buffer.restart_clock()
                return await read_at_most(reply.content, self._buffer, self._largest_end - self._buffer.size)
        raise _refusal(name, f"it redirects more than {_MOST_REDIRECTS} times")


def _listed_url(name: str, address: str, config: Config) -> URL:
    if url := listed_url(address, config.access.image_hosts):
        return url
    raise _refusal(name, "this server does not fetch from that host (access.image_hosts); send a data URL")


def _noun_of(name: str) -> str:
    return "video" if name.startswith("video") else "image"


def _refusal(name: str, problem: str) -> RequestError:
    return RequestError(f"{name}: {problem}", param=name, code=f"invalid_{_noun_of(name)}")
