"""Implements the front process's end of the control plane.

Workers on this host use a Unix socket in a private folder.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from stagepipe.protocol import file_transfer
from stagepipe.protocol.addresses import Address
from stagepipe.protocol.to_worker import ToWorker
from stagepipe.transport import curve

logger = logging.getLogger(__name__)

M = TypeVar("M")

MAX_MESSAGE_BYTES = 16 * 2**20
_BATCH = 256
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
_NOW, _MORE_NOW = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)  # Arithmetic on the enums is slow.


class ControlServer(Generic[M]):
    """Receives messages of type `kinds` on the event loop, and sends to a worker by its id.

    `on_message` returns False for one that it had no use for. `on_batch_end` is called once no more are waiting.
    """

    def __init__(
        self, kinds: Any, on_message: Callable[[str, M], bool | None], on_batch_end: Callable[[], object]
    ) -> None:
        self.dropped = 0
        self._on_message = on_message
        self._on_batch_end = on_batch_end
        self._decoder: msgspec.msgpack.Decoder[M] = msgspec.msgpack.Decoder(kinds)
        self._context: curve.Context = zmq.Context()
        self._socket = curve.new_socket(self._context, zmq.ROUTER, MAX_MESSAGE_BYTES)
        self._socket.router_mandatory = True
        self._stop_authenticating: Callable[[], None] = lambda: None
        self._descriptor = self._socket.fileno()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._descriptor, self.read_pending)
        self._read_is_due = False

    def bind(self, path: str) -> None:
        self._socket.bind(path)

    def listen(self, address: Address, key: bytes | None) -> Address:
        self._socket.tcp_keepalive = 1  # Or the connections of a host that has vanished would stay for ever.
        bound, self._stop_authenticating = curve.listen(self._socket, address, key)
        return bound

    def send(self, worker: str, message: ToWorker | file_transfer.FileReply) -> None:
        try:
            body = msgspec.msgpack.encode(message)
            self._socket.send(worker.encode(), _MORE_NOW)
            self._socket.send(body, _NOW)
        except zmq.ZMQError as error:
            # The worker has died. Its exit, or the heartbeat watchdog, takes care of its jobs.
            logger.debug("could not send %s: %s", type(message).__name__, error, extra={"worker": worker})
        self._read_soon()  # The descriptor is edge-triggered, and sending can swallow the edge.

    def read_pending(self) -> None:
        self._read_is_due = False
        if self._socket.closed:
            return
        for _ in range(_BATCH):
            if not self._socket.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                break
            self.dropped += not self._deliver(self._socket.recv_multipart(_NOW))
        else:
            self._read_soon()
        self._on_batch_end()

    def close(self) -> None:
        self._loop.remove_reader(self._descriptor)
        self._socket.close()
        self._stop_authenticating()
        self._context.destroy()

    def _deliver(self, frames: list[bytes]) -> bool:
        try:
            identity, body = frames
            worker, message = identity.decode(), self._decoder.decode(body)
        except (ValueError, RecursionError, msgspec.DecodeError):
            return False
        return bool(self._on_message(worker, message))

    def _read_soon(self) -> None:
        if not self._read_is_due:
            self._read_is_due = True
            self._loop.call_soon(self.read_pending)
