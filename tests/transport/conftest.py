import asyncio
import contextlib
import ctypes
import os
import tempfile
import threading

import pytest
import torch

from stagepipe.protocol.to_worker import Network
from stagepipe.transport.connectors.cuda_driver import Allocation
from stagepipe.transport.connectors.tcp import TcpConnector
from stagepipe.transport.descriptors import DescriptorStore

KEY = bytes(range(32))


def tcp_connector(owner, slot_bytes, key=KEY):
    network = Network(key=key, bind=("127.0.0.1", 0), front_host="127.0.0.1", timeout_s=60)
    return contextlib.closing(TcpConnector(owner, slot_bytes, network, slot_bytes))


class HostDriver:
    """CudaDriver's calls on host memory, with copies that happen only when waited for, as on a real stream."""

    device = torch.device("cpu")

    def __init__(self, machine, card="card-a"):
        self.card, self.visible_cards = card, [card]
        self.opened = []
        self._machine = machine
        self._queued = []

    def allocate(self, nbytes):
        block = ctypes.create_string_buffer(nbytes)
        return Allocation(ctypes.addressof(block), nbytes, self._export(block))

    def read(self, source, nbytes, trailer, trailer_bytes):
        body = torch.frombuffer(bytearray(ctypes.string_at(source, nbytes)), dtype=torch.uint8)
        return body, ctypes.string_at(trailer, trailer_bytes)

    def open(self, handle):
        self.opened.append(ctypes.addressof(self._machine[handle]))
        return self.opened[-1]

    def close(self, address):
        self.opened.remove(address)

    def copy(self, target, source, nbytes):
        self._queued.append((target, ctypes.string_at(source, nbytes)))

    def synchronize(self):
        while self._queued:
            target, data = self._queued.pop(0)
            ctypes.memmove(target, data, len(data))

    def _export(self, thing):
        self._machine[handle := os.urandom(64)] = thing
        return handle


@pytest.fixture(scope="module")
def store():
    async def create(path):
        return DescriptorStore(path)

    loop = asyncio.new_event_loop()
    with tempfile.TemporaryDirectory() as folder:
        store = loop.run_until_complete(create(f"{folder}/descriptors"))
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        yield store
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        store.close()
    loop.close()
