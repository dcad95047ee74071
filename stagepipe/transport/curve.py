"""Sets up sockets that encrypt with CURVE, and admit only those who hold the same key.

Every member uses the one key pair, at both ends of a connection.
"""

from collections.abc import Callable

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from stagepipe.protocol.addresses import Address

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

_DOMAIN = "stagepipe"


def new_socket(context: Context, kind: int, max_frame_bytes: int) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.maxmsgsize = max_frame_bytes
    socket.sndhwm = 0  # Credits and windows bound what is sent, and a ROUTER at its own bound would drop messages.
    return socket


def listen(socket: Socket, address: Address, key: bytes | None) -> tuple[Address, Callable[[], None]]:
    """Returns the address that was bound, and what to call after closing the socket. It needs its own context."""
    address = address.resolved()
    stop: Callable[[], None] = lambda: None  # noqa: E731
    if key is not None:
        socket.curve_server = True
        socket.curve_secretkey = z85.encode(key)
        socket.zap_domain = _DOMAIN.encode()
        authenticator = ThreadAuthenticator(socket.context)  # Without one, CURVE takes any client's key.
        authenticator.start()
        authenticator.configure_curve_callback(_DOMAIN, _OnlyKey(_public(key)))
        stop = authenticator.stop
    socket.ipv6 = ":" in address.host
    try:
        socket.bind(f"tcp://{address}")
    except zmq.ZMQError as error:
        stop()
        raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None
    return Address.parse(socket.getsockopt_string(zmq.LAST_ENDPOINT)), stop


def connect(socket: Socket, address: Address, key: bytes | None) -> None:
    if key is not None:
        socket.curve_secretkey = z85.encode(key)
        socket.curve_publickey = socket.curve_serverkey = _public(key)
    socket.ipv6 = ":" in address.host
    socket.connect(f"tcp://{address}")


def _public(key: bytes) -> bytes:
    return zmq.curve_public(z85.encode(key))


class _OnlyKey:
    """Tells ZeroMQ's authenticator to accept one public key."""

    def __init__(self, public: bytes) -> None:
        self._public = public

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public
