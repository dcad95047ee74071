"""Holds a client's URL to the hosts that a config lists."""

import string
from collections.abc import Iterable
from urllib.parse import quote, urlsplit

from yarl import URL


def endpoint_of(url: URL) -> str:
    return f"{url.host_subcomponent}:{url.port}"


def endpoints_of(hosts: Iterable[str]) -> set[str]:
    """Each HOST:PORT that a listed URL can have."""
    return {endpoint_of(URL(f"{scheme}://{host}")) for host in hosts for scheme in ("http", "https")}


def listed_url(address: str, hosts: Iterable[str]) -> URL | None:
    """A listed host without a port allows only the scheme's own. A signed URL must keep its escapes as they are."""
    try:
        url, given = URL(address), urlsplit(address)
        names = {url.host_port_subcomponent, endpoint_of(url)}
        path, query = (quote(text, safe=string.punctuation) for text in (given.path, given.query))
    except (ValueError, IndexError):
        return None
    if not names & {host.lower() for host in hosts} or url.scheme not in ("http", "https"):
        return None
    return URL.build(scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True)
