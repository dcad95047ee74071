"""Implements a worker's end of the control plane, on the front process's host or on another."""

import itertools
import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec
import zmq

from stagepipe.protocol.addresses import Address
from stagepipe.protocol.file_transfer import FileReply, FileRequest
from stagepipe.protocol.from_worker import PROTOCOL_VERSION, Fatal, FromWorker, Join, Ping
from stagepipe.protocol.to_worker import HEARTBEATS_PER_LIMIT, Assign, Dismissed, FrontMessage, Pong, Setup, ToWorker
from stagepipe.transport import curve
from stagepipe.transport.connection import Connection
from stagepipe.transport.control.server import MAX_MESSAGE_BYTES

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=FrontMessage)

_FIRST_PING_S = 2.0
"""It holds until the front process has said what it wants."""
_CHECK_S = 0.1


class DisconnectedError(Exception):
    """The worker is no longer a member of the pipeline."""


def join_message(stage: str, device: str, replaces: str | None = None) -> Join:
    host, pid = socket.gethostname(), os.getpid()
    return Join(protocol=PROTOCOL_VERSION, stage=stage, host=host, pid=pid, device=device, replaces=replaces)


class ControlClient:
    """Holds one membership of a pipeline, under one worker id. One thread receives, and any may send.

    `address` is a control port, or a local socket. A lost connection ends the membership, since messages may have
    gone with it, and `on_end` hears why. Only over the network does it ping, so an idle local pipeline is silent.
    """

    def __init__(
        self,
        address: Address | str,
        key: bytes | None,
        worker: str,
        join: Join,
        on_end: Callable[[Dismissed], None],
    ) -> None:
        self.ending: Dismissed | None = None
        self.step_limit_s = 0.0
        """The longest that any job of this membership was allowed."""
        self._context: curve.Context = zmq.Context()
        try:
            self._connection = Connection(self._context, address, key, MAX_MESSAGE_BYTES, worker)
        except OSError:
            self._context.destroy()
            raise
        self.address = self._connection.address
        self._is_remote = isinstance(address, Address)
        self._key, self._worker, self._on_end = key, worker, on_end
        self._inbox: queue.SimpleQueue[ToWorker | None] = queue.SimpleQueue()
        self._outbox, self._outgoing = (curve.new_socket(self._context, zmq.PAIR, -1) for _ in range(2))
        self._outgoing.bind("inproc://outbox")
        self._outbox.connect("inproc://outbox")
        self._lock = threading.Lock()
        self._idle_connections: list[Connection] = []
        self._connection_numbers = itertools.count()
        self._connection.send(_encode(join))
        self._thread = threading.Thread(target=self._run, name="control-io", daemon=True)
        self._thread.start()

    def send(self, message: FromWorker) -> None:
        if isinstance(message, Fatal) and self._is_remote:  # Whoever started it may not see the front process's log.
            logger.error("%s", message.message)
        body = _encode(message)
        with self._lock:
            if not self._outbox.closed:
                self._outbox.send(body)

    def receive(self, timeout_s: float | None = None) -> ToWorker | None:
        try:
            message = self._inbox.get(timeout=None if timeout_s is None else max(timeout_s, 0))
        except queue.Empty:
            return None
        if message is None:
            raise DisconnectedError
        return message

    def wait_for(self, kind: type[M]) -> M:
        while not isinstance(message := self.receive(), kind):
            pass
        return message

    def ask(self, request: FileRequest) -> FileReply:
        """It uses a connection of the caller's own, so that a large file does not hold up heartbeats."""
        connection = self._spare_connection()
        try:
            connection.send(_encode(request))
            while not connection.wait(_CHECK_S):
                if self.ending:
                    raise ConnectionError(self.ending.reason)
            answer = msgspec.msgpack.decode(connection.receive(0), type=FileReply)
        except (OSError, msgspec.DecodeError) as error:
            connection.close()
            raise ConnectionError(0, f"the front process cannot be reached ({error})") from None
        self._idle_connections.append(connection)
        return answer

    def close(self) -> None:
        """Call it once the membership has ended, and no thread asks any more."""
        self._thread.join()
        for connection in [self._connection, *self._idle_connections]:
            connection.close()
        with self._lock:
            self._context.destroy()

    def _spare_connection(self) -> Connection:
        with self._lock:
            while self._idle_connections:
                if not (connection := self._idle_connections.pop()).is_broken:
                    return connection
                connection.close()
        identity = f"{self._worker}/{next(self._connection_numbers)}"
        return Connection(self._context, self.address, self._key, MAX_MESSAGE_BYTES, identity)

    def _run(self) -> None:
        try:
            ending = self._relay()
        except (OSError, msgspec.DecodeError) as error:
            ending = Dismissed(str(error), "rejoin")
        self.ending = ending
        self._on_end(ending)
        self._inbox.put(None)

    def _relay(self) -> Dismissed:
        decoder: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
        # Silence is counted in pings and not timed, because this process may be the one that was held up.
        ping_s, pinged_at, unanswered = _FIRST_PING_S, time.monotonic(), 0
        while True:
            wait_s = pinged_at + ping_s - time.monotonic() if self._is_remote else None
            if self._connection.wait(wait_s, self._outgoing):
                unanswered, message = 0, decoder.decode(self._connection.receive(0))
                if isinstance(message, Dismissed):
                    return message
                if isinstance(message, Setup):
                    ping_s = message.heartbeat_s
                if isinstance(message, Assign):
                    self.step_limit_s = max(self.step_limit_s, message.step_limit_s)
                if not isinstance(message, Pong):
                    self._inbox.put(message)
            while self._outgoing.poll(0):
                self._connection.send(self._outgoing.recv())
            if self._is_remote and (now := time.monotonic()) >= pinged_at + ping_s:
                if unanswered >= HEARTBEATS_PER_LIMIT:
                    raise TimeoutError(f"{self.address} sent nothing for {unanswered * ping_s:g} s")
                pinged_at, unanswered = now, unanswered + 1
                self._connection.send(_encode(Ping()))


def _encode(message: FromWorker | FileRequest) -> bytes:
    if len(body := msgspec.msgpack.encode(message)) > MAX_MESSAGE_BYTES:
        raise ValueError(f"a control message of {len(body)} bytes is too large; put bulk data in tensors")
    return body
