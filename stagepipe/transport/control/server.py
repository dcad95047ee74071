"""The control plane: msgspec messages over ZeroMQ. Workers on this host use a Unix socket in a private folder."""

import asyncio
import logging
import threading
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import msgspec
import zmq

from stagepipe.protocol import file_transfer
from stagepipe.protocol.addresses import Address
from stagepipe.protocol.from_worker import FromWorker, Hello
from stagepipe.protocol.to_worker import ToWorker
from stagepipe.transport import curve

logger = logging.getLogger(__name__)

M = TypeVar("M")

MAX_MESSAGE_BYTES = 16 * 2**20
_BATCH = 256
_SENDER_SUFFIX = b"/sender"
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
_NOW, _MORE_NOW = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)  # Arithmetic on the enums is slow.


class DisconnectedError(Exception):
    """The worker is no longer a member of the pipeline."""


class Control(Protocol):
    """A worker's end. One thread receives, and any may send."""

    def send(self, message: FromWorker) -> None: ...

    def receive(self, timeout_s: float | None = None) -> ToWorker | None: ...


def encode(message: FromWorker | file_transfer.FileRequest) -> bytes:
    if len(body := msgspec.msgpack.encode(message)) > MAX_MESSAGE_BYTES:
        raise ValueError(f"a control message of {len(body)} bytes is too large; put bulk data in tensors")
    return body


class ControlServer(Generic[M]):
    """The front process's end, for messages of type `kinds`. `on_message` returns False for one it had no use for."""

    def __init__(self, kinds: Any, on_message: Callable[[str, M], bool], on_drained: Callable[[], object]) -> None:
        self.dropped = 0
        self._on_message = on_message
        self._on_drained = on_drained
        self._decoder: msgspec.msgpack.Decoder[M] = msgspec.msgpack.Decoder(kinds)
        self._context: curve.Context = zmq.Context()
        self._socket = curve.new_socket(self._context, zmq.ROUTER, MAX_MESSAGE_BYTES)
        self._socket.router_mandatory = True
        self._stop_authenticating: Callable[[], None] = lambda: None
        self._descriptor = self._socket.fileno()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._descriptor, self.drain)
        self._drain_is_due = False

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
        self._drain_soon()  # The descriptor is edge-triggered, and sending can swallow the edge.

    def drain(self) -> None:
        self._drain_is_due = False
        if self._socket.closed:
            return
        for _ in range(_BATCH):
            if not self._socket.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                break
            self.dropped += not self._deliver(self._socket.recv_multipart(_NOW))
        else:
            self._drain_soon()
        self._on_drained()

    def close(self) -> None:
        self._loop.remove_reader(self._descriptor)
        self._socket.close()
        self._stop_authenticating()
        self._context.destroy()

    def _deliver(self, frames: list[bytes]) -> bool:
        try:
            identity, body = frames
            worker, message = identity.removesuffix(_SENDER_SUFFIX).decode(), self._decoder.decode(body)
        except (ValueError, RecursionError, msgspec.DecodeError):
            return False
        return self._on_message(worker, message)

    def _drain_soon(self) -> None:
        if not self._drain_is_due:
            self._drain_is_due = True
            self._loop.call_soon(self.drain)


class ControlClient:
    """For a worker on this host. It sends through a second socket, so that no thread has to hand a message over."""

    def __init__(self, address: str, worker: str) -> None:
        self._decoder: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
        self._context: curve.Context = zmq.Context()
        self._receiver = self._connect(address, worker.encode())
        self._sender = self._connect(address, worker.encode() + _SENDER_SUFFIX)
        self._lock = threading.Lock()
        self._timeout_ms = -1
        self._receiver.send(encode(Hello()))

    def send(self, message: FromWorker) -> None:
        body = encode(message)
        with self._lock:
            self._sender.send(body)

    def receive(self, timeout_s: float | None = None) -> ToWorker | None:
        if (timeout_ms := -1 if timeout_s is None else max(1, round(timeout_s * 1000))) != self._timeout_ms:
            self._receiver.setsockopt(zmq.RCVTIMEO, timeout_ms)
            self._timeout_ms = timeout_ms
        try:
            return self._decoder.decode(self._receiver.recv())
        except zmq.Again:
            return None

    def _connect(self, address: str, identity: bytes) -> curve.Socket:
        socket = curve.new_socket(self._context, zmq.DEALER, MAX_MESSAGE_BYTES)
        socket.identity = identity
        socket.connect(address)
        return socket
