"""Gets a request's reference image: an upload, a data URL, or a URL on a host that the config lists."""

import asyncio
import base64
from collections.abc import Mapping

import aiohttp
from yarl import URL

from stagepipe import schema
from stagepipe.config.keys import Config
from stagepipe.errors import RequestError
from stagepipe.gateway.parsing.bodies import parse_json, read_at_most

_FETCH_TIMEOUT_S = 20


async def load_image(given: Mapping[str, object], config: Config, warnings: list[str]) -> bytes | None:
    """`given` has the value of each field that can hold the image."""
    images = [(name, one) for name, value in given.items() for one in (value if isinstance(value, list) else [value])]
    # A browser sends an empty part for a file input that was left alone.
    warnings += [f"{name} was empty, so it was ignored" for name, image in images if image == ""]
    images = [(name, image) for name, image in images if image not in ("", {}, None)]
    if len(images) > 1:
        raise _refusal(images[1][0], "only one reference image can be used")
    return await _load(*images[0], config) if images else None


async def _load(name: str, value: object, config: Config) -> bytes:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parse_json(value, name)
    for key in ("image_url", "url"):
        value = value.get(key, value) if isinstance(value, dict) else value
    if isinstance(value, bytes):
        return value
    if isinstance(value, str) and value[:5].lower() == "data:":
        try:
            return await asyncio.to_thread(base64.b64decode, value.partition(",")[2])
        except ValueError:
            raise _refusal(name, "the data URL is not valid base64") from None
    if isinstance(value, str) and value[:8].lower().startswith(("http://", "https://")):
        return await _fetch(name, value, config)
    raise _refusal(name, f"expected an uploaded PNG, JPEG or WebP file, or its data URL; got {schema.show(value)}")


async def _fetch(name: str, address: str, config: Config) -> bytes:
    """A listed host without a port allows only the scheme's own. Redirects could lead anywhere, so none is followed."""
    try:
        url = URL(address)
        names = {url.host_port_subcomponent, f"{url.host_subcomponent}:{url.port}"}
    except (ValueError, IndexError):
        names = set()
    if not names & {host.lower() for host in config.access.image_hosts}:
        raise _refusal(name, "this server does not fetch from that host (access.image_hosts); send a data URL")
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_FETCH_TIMEOUT_S), auto_decompress=False) as session,
            session.get(url, allow_redirects=False, headers={"Accept-Encoding": "identity"}) as reply,
        ):
            if reply.status != 200:
                raise _refusal(name, f"its host answered {reply.status}")
            return bytes(await read_at_most(reply.content, config.limits.max_upload_bytes))
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise _refusal(name, f"it could not be fetched ({type(error).__name__})") from None


def _refusal(name: str, problem: str) -> RequestError:
    return RequestError(f"{name}: {problem}", param=name, code="invalid_image")
