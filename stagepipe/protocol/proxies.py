"""Finds the proxy that the environment names for a URL, by the rules that other tools follow."""

from urllib.parse import urlsplit

from stagepipe.protocol.addresses import Address


def proxy_for(url: str) -> str | None:
    """A proxy is never used for this host's own addresses: it would reach its own, and be shown our keys."""
    address = Address(urlsplit(url).hostname or "", 0)
    if address.is_loopback or address.is_wildcard:
        return None
    from requests import utils  # It is slow to import, and most calls go to loopback.

    proxy = utils.select_proxy(url, utils.get_environ_proxies(url))
    if proxy and "://" not in proxy:
        return f"http://{proxy}"
    return proxy if proxy and proxy.lower().startswith("http") else None  # Our clients do not speak SOCKS.
