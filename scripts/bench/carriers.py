"""Ways to get a tensor to another process. Each object lives in the producer and starts its own consumer."""

import asyncio
import ctypes
import mmap
import os
import statistics
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from multiprocessing.connection import Connection

import msgspec
import numpy as np
import torch
import torch.multiprocessing
import zmq

from scripts.bench.peers import ray_cluster
from stagepipe import OmniPayload
from stagepipe.payload.flat import flatten, unflatten
from stagepipe.protocol.addresses import Address
from stagepipe.protocol.connectors import ConnectorName
from stagepipe.protocol.manifest import PayloadRef
from stagepipe.protocol.to_worker import Network
from stagepipe.transport import curve
from stagepipe.transport.connectors.base import ConnectorContext
from stagepipe.transport.connectors.connector_set import ConnectorSet
from stagepipe.transport.descriptors import DescriptorStore

WARM_UPS, REPEATS = 2, 7
_KEY = bytes(range(32))
_SPAWN = torch.multiprocessing.get_context("spawn")


def touch(tensor: torch.Tensor, device: str) -> int:
    """What every consumer does."""
    return int(tensor.to(device)[:: mmap.PAGESIZE].sum())


class Carrier(ABC):
    def __init__(self, device: str) -> None:
        _settle_on(device)
        self.device = device
        self._sources: dict[int, torch.Tensor] = {}

    def median_s(self, nbytes: int) -> float:
        if nbytes not in self._sources:
            self._sources[nbytes] = torch.randint(256, [nbytes], dtype=torch.uint8, device=self.device)
        times = []
        for _ in range(WARM_UPS + REPEATS):
            tensor = self._sources[nbytes].add_(1).clone()  # A stage's output is new each time.
            expected, began = touch(tensor, self.device), time.perf_counter()
            seen = self.hand_off(tensor)
            times.append(time.perf_counter() - began)
            assert seen == expected, "the consumer saw other bytes"
        return statistics.median(times[WARM_UPS:])

    @abstractmethod
    def hand_off(self, tensor: torch.Tensor) -> int:
        """What `touch` gave the consumer."""


class Memcpy(Carrier):
    """The limit: one copy within a process, into memory that is already mapped."""

    _target = torch.empty(0)

    def hand_off(self, tensor: torch.Tensor) -> int:
        if self._target.shape != tensor.shape:
            self._target = torch.zeros_like(tensor)
        if tensor.is_cpu:
            ctypes.memmove(self._target.data_ptr(), tensor.data_ptr(), tensor.nbytes)
        else:
            self._target.copy_(tensor)
        return touch(self._target, self.device)


class Ours(Carrier):
    """Flatten, write a slot, send the manifest over ZeroMQ, and build the payload again."""

    def __init__(self, connector: ConnectorName, slot_bytes: int, device: str) -> None:
        super().__init__(device)
        folder = tempfile.gettempdir()
        _serve_descriptors(f"{folder}/descriptors")
        self._connector = _connectors("producer", device, slot_bytes, folder)[connector]
        self._socket = zmq.Context.instance().socket(zmq.PAIR)
        self._socket.setsockopt(zmq.RCVTIMEO, 120_000)
        self._socket.bind(f"ipc://{folder}/control")
        _SPAWN.Process(target=self._consume, args=[folder, device, slot_bytes], daemon=True).start()

    def hand_off(self, tensor: torch.Tensor) -> int:
        self._socket.send(msgspec.msgpack.encode(self._connector.send(1, flatten(OmniPayload(latent=tensor)))))
        return int(self._socket.recv())

    @staticmethod
    def _consume(folder: str, device: str, slot_bytes: int) -> None:
        _settle_on(device)
        connectors = _connectors("consumer", device, slot_bytes, folder)
        with zmq.Context() as context, context.socket(zmq.PAIR) as socket:
            socket.connect(f"ipc://{folder}/control")
            while True:
                ref = msgspec.msgpack.decode(socket.recv(), type=PayloadRef)
                try:
                    payload = unflatten(connectors[ref.connector].receive(ref), OmniPayload)
                    socket.send(b"%d" % touch(payload.latent, device))
                except (OSError, RuntimeError) as error:
                    socket.send_string(str(error))  # The producer then fails with it, and does not wait.


class BareSocket(Carrier):
    """ZeroMQ with CURVE on loopback, with no copy of our own at either end."""

    def __init__(self, frame_bytes: int, device: str) -> None:
        super().__init__(device)
        self._frame_bytes = frame_bytes
        self._socket = curve.new_socket(zmq.Context(), zmq.DEALER, -1)
        address, self._stop_authenticating = curve.listen(self._socket, Address("127.0.0.1", 0), _KEY)
        _SPAWN.Process(target=self._consume, args=[address, device], daemon=True).start()

    def hand_off(self, tensor: torch.Tensor) -> int:
        for piece in tensor.cpu().split(self._frame_bytes):
            self._socket.send(piece.numpy(), copy=False)
        self._socket.send(b"")
        return int(self._socket.recv())

    @staticmethod
    def _consume(address: Address, device: str) -> None:
        _settle_on(device)
        curve.connect(socket := curve.new_socket(zmq.Context(), zmq.DEALER, -1), address, _KEY)
        while True:
            total = 0
            while len(frame := socket.recv(copy=False)):
                total += touch(torch.frombuffer(frame.buffer, dtype=torch.uint8), device)
            socket.send(b"%d" % total)


class TorchPipe(Carrier):
    """A pipe and not a queue, which would add a thread."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._pipe, theirs = _SPAWN.Pipe()
        _SPAWN.Process(target=self._consume, args=[theirs, device], daemon=True).start()

    def hand_off(self, tensor: torch.Tensor) -> int:
        self._pipe.send(tensor)
        return self._pipe.recv()

    @staticmethod
    def _consume(pipe: Connection, device: str) -> None:
        _settle_on(device)
        while True:
            tensor = pipe.recv()  # Kept until the next one comes, so that unmapping is not before the reply.
            pipe.send(touch(tensor, device))


class RayObjectStore(Carrier):
    """As a NumPy array, which the actor reads in place."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        os.environ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
        ray_cluster.start()
        import ray

        self._ray = ray
        self._consumer = ray.remote(_RayConsumer).remote(device)

    def hand_off(self, tensor: torch.Tensor) -> int:
        return self._ray.get(self._consumer.read.remote(self._ray.put(tensor.cpu().numpy())))


class _RayConsumer:
    def __init__(self, device: str) -> None:
        _settle_on(device)
        self._device = device

    def read(self, array: np.ndarray) -> int:
        return touch(torch.from_numpy(array), self._device)


def _connectors(owner: str, device: str, slot_bytes: int, folder: str) -> ConnectorSet:
    network = Network(key=_KEY, bind=("127.0.0.1", 0), front_host="127.0.0.1", timeout_s=120)
    descriptors = f"{folder}/descriptors"
    return ConnectorSet(ConnectorContext(owner, torch.device(device), slot_bytes, 1, descriptors, network, slot_bytes))


def _settle_on(device: str) -> None:
    torch.set_num_threads(1)
    if device != "cpu":
        torch.cuda.set_device(device)


def _serve_descriptors(path: str) -> None:
    """The front process's part, which only the first hand-off needs."""

    async def listen() -> None:
        DescriptorStore(path).expect("producer")

    loop = asyncio.new_event_loop()
    loop.run_until_complete(listen())
    threading.Thread(target=loop.run_forever, daemon=True).start()
