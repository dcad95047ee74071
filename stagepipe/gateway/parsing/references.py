"""Gets a request's reference image: an upload, a data URL, or a URL on a host that the config lists."""

import asyncio
import base64
import string
from collections.abc import Mapping
from functools import partial
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from aiohttp import hdrs
from yarl import URL

from stagepipe import schema
from stagepipe.config.keys import Config
from stagepipe.errors import RequestError
from stagepipe.gateway.parsing.bodies import parse_json, read_at_most
from stagepipe.gateway.parsing.budget import BodyBuffer
from stagepipe.protocol.proxies import proxy_for

_FETCH_TIMEOUT_S = 20
_REDIRECTS, _MOST_REDIRECTS = (301, 302, 303, 307, 308), 5


async def load_image(
    given: Mapping[str, object], config: Config, buffer: BodyBuffer, warnings: list[str]
) -> bytes | None:
    """`given` has the value of each field that can hold the image."""
    images = [(name, one) for name, value in given.items() for one in (value if isinstance(value, list) else [value])]
    # A browser sends an empty part for a file input that was left alone.
    warnings += [f"{name} was empty, so it was ignored" for name, image in images if image == ""]
    images = [(name, image) for name, image in images if image not in ("", {}, None)]
    if len(images) > 1:
        raise _refusal(images[1][0], "only one reference image can be used")
    return await _load(*images[0], config, buffer) if images else None


async def _load(name: str, value: object, config: Config, buffer: BodyBuffer) -> bytes:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parse_json(value, name)
    for key in ("image_url", "url"):
        value = value.get(key, value) if isinstance(value, dict) else value
    if isinstance(value, bytes):
        return value
    if isinstance(value, str) and value[:5].lower() == "data:":
        try:
            return await buffer.process(partial(_from_base64, value))
        except ValueError:
            raise _refusal(name, "the data URL is not valid base64") from None
    if isinstance(value, str) and value[:8].lower().startswith(("http://", "https://")):
        with buffer.standing_aside():
            return await _fetch(name, value, config, buffer)
    raise _refusal(name, f"expected an uploaded image, or its data URL; got {schema.show(value)}")


def _from_base64(text: str) -> bytes:
    """Surplus padding is ignored, so text that lacks its own is read too."""
    return base64.b64decode(text.partition(",")[2] + "==", altchars="-_")


async def _fetch(name: str, address: str, config: Config, buffer: BodyBuffer) -> bytes:
    start = buffer.size
    try:
        async with asyncio.timeout(_FETCH_TIMEOUT_S), aiohttp.ClientSession(auto_decompress=False) as session:
            for _ in range(1 + _MOST_REDIRECTS):
                url = _listed_url(name, address, config)
                headers, proxy = {"Accept-Encoding": "identity"}, await asyncio.to_thread(proxy_for, str(url))
                async with session.get(url, allow_redirects=False, headers=headers, proxy=proxy) as reply:
                    if reply.status in _REDIRECTS and hdrs.LOCATION in reply.headers:
                        address = urljoin(str(url), reply.headers[hdrs.LOCATION])
                        continue
                    if reply.status != 200:
                        raise _refusal(name, f"its host answered {reply.status}")
                    buffer.restart_clock()
                    await read_at_most(reply.content, buffer, config.limits.max_upload_bytes)
                    break
            else:
                raise _refusal(name, f"it redirects more than {_MOST_REDIRECTS} times")
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise _refusal(name, f"it could not be fetched ({type(error).__name__})") from None
    return await buffer.process(lambda: buffer.read(start))


def _listed_url(name: str, address: str, config: Config) -> URL:
    """A listed host without a port allows only the scheme's own. A signed URL must keep its escapes as they are."""
    try:
        url, given = URL(address), urlsplit(address)
        names = {url.host_port_subcomponent, f"{url.host_subcomponent}:{url.port}"}
    except (ValueError, IndexError):
        names = set()
    if not names & {host.lower() for host in config.access.image_hosts} or url.scheme not in ("http", "https"):
        raise _refusal(name, "this server does not fetch from that host (access.image_hosts); send a data URL")
    path, query = (quote(text, safe=string.punctuation) for text in (given.path, given.query))
    return URL.build(scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True)


def _refusal(name: str, problem: str) -> RequestError:
    return RequestError(f"{name}: {problem}", param=name, code="invalid_image")
