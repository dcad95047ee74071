"""Reads network addresses, as people write them."""

import ipaddress
import re
import socket
from typing import NamedTuple

_PATTERN = r"^(?:tcp://)?(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]+))(?::([0-9]{1,5}))?\Z"
_LAST_PORT = 65535


class Address(NamedTuple):
    """Holds a host and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int | None = None) -> "Address":
        found = re.match(_PATTERN, text.strip())
        port = int(found[3]) if found and found[3] else default_port
        if not found or port is None or port > _LAST_PORT:
            raise ValueError(f"expected HOST:PORT, such as 10.0.0.5:7000, got {text!r}")
        return cls(found[1] or found[2], port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def resolved(self) -> "Address":
        """With an IP address for its host; IPv4 where there is a choice. It may wait for DNS, or raise OSError."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except UnicodeError:
            raise OSError(f"{self.host!r} is no host name") from None
        return Address(str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0]), self.port)

    def reached_from(self) -> str:
        """This host's address on the way there. Nothing is sent."""
        target = self.resolved()
        with socket.socket(socket.AF_INET6 if ":" in target.host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" or ((ip := self._ip) is not None and ip.is_loopback)

    @property
    def is_wildcard(self) -> bool:
        return (ip := self._ip) is not None and ip.is_unspecified

    @property
    def _ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None
