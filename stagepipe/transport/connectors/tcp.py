"""Hands payloads over the network.

A payload stays in its producer's slot, and the consumer fetches it piece by piece.
"""

import mmap
import threading
import weakref
from collections import deque
from contextlib import suppress
from typing import Annotated, Self

import msgspec
import numpy as np
import torch
import zmq

from stagepipe.errors import PayloadError
from stagepipe.payload import packing
from stagepipe.protocol.addresses import Address
from stagepipe.protocol.manifest import Natural, PayloadRef
from stagepipe.protocol.to_worker import Network
from stagepipe.transport import curve
from stagepipe.transport.connection import PIECE_BYTES, Connection
from stagepipe.transport.connectors.base import Connector, ConnectorContext

_PIECES_AHEAD = 8
_SMALL_FRAME_BYTES = 1024


class _Wanted(msgspec.Struct, array_like=True):
    """Asks a producer for one piece of a slot.

    The answer is those bytes, or an empty frame. A later worker may have been given the producer's port.
    """

    producer: str
    slot: Natural
    start: Natural
    length: Annotated[int, msgspec.Meta(ge=1, le=PIECE_BYTES)]


class TcpConnector(Connector):
    """Serves its own slots on a port, and fetches from other workers' ports."""

    name = "tcp"

    def __init__(self, owner: str, slot_bytes: int, network: Network, max_input_bytes: int) -> None:
        super().__init__(owner, slot_bytes)
        self._network = network
        self._max_input_bytes = max_input_bytes
        self._own: dict[int, torch.Tensor] = {}
        self._offered: dict[int, memoryview] = {}
        self._spare: deque[mmap.mmap] = deque(maxlen=1)
        self._connections: dict[str, Connection] = {}
        self._context: curve.Context = zmq.Context()
        self._server: tuple[threading.Thread, curve.Socket] | None = None

    @classmethod
    def open(cls, context: ConnectorContext) -> Self:
        assert context.network
        return cls(context.owner, context.slot_bytes, context.network, context.max_input_bytes)

    def offer(self, slot: int, data: torch.Tensor) -> tuple[str, int]:
        """Let consumers fetch these bytes, which may be another connector's slot. Returns where they can do so."""
        self._offered[slot] = data.numpy().data
        self.address = self.address or self._listen()
        return self.address

    def forget(self, producer: str) -> None:
        if connection := self._connections.pop(producer, None):
            connection.close()

    def close(self) -> None:
        for producer in list(self._connections):
            self.forget(producer)
        if self._server:
            thread, stopper = self._server
            stopper.send(b"")
            thread.join()
        self._context.destroy(linger=0)

    def _write(self, slot: int, pieces: packing.Pieces, nbytes: int) -> bytes:
        if slot not in self._own or self._own[slot].numel() < nbytes:
            self._own[slot] = torch.zeros(nbytes, dtype=torch.uint8)
        packing.copy_pieces(pieces, self._own[slot])
        self.offer(slot, self._own[slot][:nbytes])
        return b""

    def _read(self, ref: PayloadRef) -> torch.Tensor:
        if ref.address is None or ref.manifest.nbytes > self._max_input_bytes:
            raise PayloadError(f"the payload lies outside the slots of {ref.producer}")
        try:
            return self._fetch(self._connection_to(ref.producer, Address(*ref.address)), ref)
        except (OSError, PayloadError):
            self.forget(ref.producer)
            raise

    def _connection_to(self, producer: str, address: Address) -> Connection:
        if producer in self._connections and self._connections[producer].is_broken:
            self.forget(producer)
        if producer not in self._connections:
            address = Address(address.host or self._network.front_host, address.port)
            self._connections[producer] = Connection(
                self._context, address, self._network.key, PIECE_BYTES + _SMALL_FRAME_BYTES
            )
        return self._connections[producer]

    def _fetch(self, connection: Connection, ref: PayloadRef) -> torch.Tensor:
        buffer = self._buffer_for(nbytes := ref.manifest.nbytes)
        target, starts = buffer.numpy().data, range(0, nbytes, PIECE_BYTES)

        def ask(some: range) -> None:
            for start in some:
                wanted = _Wanted(ref.producer, ref.slot, start, min(nbytes - start, PIECE_BYTES))
                connection.send(msgspec.msgpack.encode(wanted))

        ask(starts[:_PIECES_AHEAD])
        for number, start in enumerate(starts):
            piece = target[start : start + PIECE_BYTES]
            if connection.receive_into(piece, self._network.timeout_s) != len(piece):
                raise PayloadError(f"the payload lies outside what {ref.producer} holds")
            ask(starts[number + _PIECES_AHEAD :][:1])
        return buffer

    def _buffer_for(self, nbytes: int) -> torch.Tensor:
        """Its memory is used again once no view of it is left, since faulting in new pages is slow."""
        memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) < nbytes:
            memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        weakref.finalize(array := np.frombuffer(memory, np.uint8, nbytes), self._spare.append, memory)
        return torch.from_numpy(array)

    def _listen(self) -> tuple[str, int]:
        network = self._network
        socket = curve.new_socket(self._context, zmq.ROUTER, _SMALL_FRAME_BYTES)
        try:
            bound, stop_authenticating = curve.listen(socket, Address(*network.bind), network.key)
        except OSError as error:
            socket.close()
            raise OSError(f"cannot listen on {Address(*network.bind)}: {error.strerror or error}") from None
        stopper, stopped = self._context.socket(zmq.PAIR), self._context.socket(zmq.PAIR)
        stopped.bind("inproc://stop")
        stopper.connect("inproc://stop")

        def serve() -> None:
            while stopped not in dict(zmq.zmq_poll([(socket, zmq.POLLIN), (stopped, zmq.POLLIN)])):
                peer, *frames = socket.recv_multipart()
                socket.send_multipart([peer, self._piece(frames[0])], copy=False)
            socket.close()
            stop_authenticating()

        self._server = threading.Thread(target=serve, name="tcp", daemon=True), stopper
        self._server[0].start()
        return network.advertised_host, bound.port

    def _piece(self, request: bytes) -> memoryview | bytes:
        with suppress(ValueError, RecursionError, msgspec.DecodeError):
            wanted = msgspec.msgpack.decode(request, type=_Wanted)
            if wanted.producer == self.owner and wanted.slot in self._offered:
                return self._offered[wanted.slot][wanted.start : wanted.start + wanted.length]
        return b""
