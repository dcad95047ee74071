"""Wraps one connection to a ZeroMQ listener.

ZeroMQ would reconnect by itself and silently lose what was on its way. This one stays broken, and says so.
"""

import contextlib

import zmq
from zmq.utils.monitor import recv_monitor_message

from stagepipe.protocol.addresses import Address
from stagepipe.transport import curve

PIECE_BYTES = 2**20
"""Bulk data crosses in pieces, so that no frame is large and both ends work at once."""

_PING_MS, _PING_TIMEOUT_MS = 20_000, 60_000
_BREAKS: dict[int, str] = {
    zmq.EVENT_CLOSED: "nothing answers there",
    zmq.EVENT_DISCONNECTED: "it hung up",
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: "the handshake failed; do both sides have the same key?",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "the handshake failed; do both sides have the same key?",
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "it does not accept this key",
}


class Connection:
    """Sends and receives frames, for one thread at a time.

    Whatever goes wrong is an OSError, after which it can only be closed.
    """

    def __init__(
        self,
        context: curve.Context,
        address: Address | str,
        key: bytes | None,
        max_frame_bytes: int,
        identity: str = "",
    ) -> None:
        """`address` is a TCP port, or the ZeroMQ name of a local socket."""
        self.address = address.resolved() if isinstance(address, Address) else address
        self._socket = curve.new_socket(context, zmq.DEALER, max_frame_bytes)
        self._socket.reconnect_ivl = -1
        if identity:
            self._socket.identity = identity.encode()
        self._monitor = self._socket.get_monitor_socket(sum(_BREAKS), f"inproc://monitor-{id(self)}-{self._socket.FD}")
        try:
            if isinstance(self.address, Address):
                # With pings no NAT forgets an idle connection, and one that has been forgotten breaks.
                self._socket.heartbeat_ivl, self._socket.heartbeat_timeout = _PING_MS, _PING_TIMEOUT_MS
                curve.connect(self._socket, self.address, key)
            else:
                self._socket.connect(self.address)
        except zmq.ZMQError as error:
            self.close()
            raise ConnectionError(f"cannot reach {address}: {error}") from None

    @property
    def is_broken(self) -> bool:
        return bool(self._monitor.poll(0))

    def send(self, data: bytes) -> None:
        with contextlib.suppress(zmq.Again):  # It is broken, and `wait` will say why.
            self._socket.send(data, zmq.DONTWAIT)

    def wait(self, timeout_s: float | None, also: curve.Socket | None = None) -> bool:
        """Whether a message has come. It returns early once `also` can be read."""
        sockets = [self._socket, self._monitor, *filter(None, [also])]
        timeout_ms = -1 if timeout_s is None else max(round(timeout_s * 1000), 0)
        ready = dict(zmq.zmq_poll([(socket, zmq.POLLIN) for socket in sockets], timeout_ms))
        if self._socket not in ready and self._monitor in ready:
            raise ConnectionError(f"{self.address}: {_BREAKS[recv_monitor_message(self._monitor)['event']]}")
        return self._socket in ready

    def receive(self, timeout_s: float) -> bytes:
        self._expect(timeout_s)
        return self._socket.recv()

    def receive_into(self, buffer: memoryview, timeout_s: float) -> int:
        """Returns the frame's whole length. What does not fit is dropped."""
        self._expect(timeout_s)
        return self._socket.recv_into(buffer)

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close()

    def _expect(self, timeout_s: float) -> None:
        if not self.wait(timeout_s):
            raise TimeoutError(f"{self.address} sent nothing for {timeout_s:g} s")
