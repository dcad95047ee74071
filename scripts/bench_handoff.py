"""Times a tensor's hand-off between two processes against one memcpy of it.

A hand-off runs from the producer holding the tensor to its hearing that the consumer has one: flatten, copy into the
arena, send the manifest over ZeroMQ, build the view, read a byte of every page, and reply. The two are measured in
turns, and the producer rotates through the slots that a worker has on default credits.
"""

import asyncio
import ctypes
import mmap
import multiprocessing
import statistics
import tempfile
import time

import click
import msgspec
import torch
import zmq

from stagepipe import OmniPayload
from stagepipe.payload.flat import flatten, unflatten
from stagepipe.protocol.manifest import Parcel
from stagepipe.transport.descriptors import DescriptorStore
from stagepipe.transport.shm import ShmConnector

TARGETS = {8: 4.0, 97: 1.3}
"""Megabytes, and the most that a hand-off may cost in memcpys."""
SLOTS = 4


def consume(folder: str) -> None:
    torch.set_num_threads(1)
    connector = ShmConnector("consumer", 0, 0, f"{folder}/descriptors")
    with zmq.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.connect(f"ipc://{folder}/control")
        while message := socket.recv():
            payload = unflatten(connector.receive(msgspec.msgpack.decode(message, type=Parcel)), OmniPayload)
            assert payload.latent is not None
            socket.send(b"%d" % payload.latent[:: mmap.PAGESIZE].sum())


def measure(
    socket: zmq.Socket[bytes], connector: ShmConnector, megabytes: int, rounds: int
) -> list[tuple[float, float]]:
    tensor = torch.randint(256, [megabytes * 10**6], dtype=torch.uint8)
    target, pairs = torch.zeros_like(tensor), []
    for turn in range(-SLOTS, rounds):
        tensor[0] = turn % 256
        began = time.perf_counter()
        ctypes.memmove(target.data_ptr(), tensor.data_ptr(), tensor.nbytes)
        copied = time.perf_counter()
        socket.send(msgspec.msgpack.encode(connector.send(1 + turn % SLOTS, flatten(OmniPayload(latent=tensor)))))
        reply = socket.recv()
        pairs.append((copied - began, time.perf_counter() - copied))
        assert int(reply) == tensor[:: mmap.PAGESIZE].sum(), "the consumer saw other bytes"
    return pairs[SLOTS:]  # The first use of a slot also maps its pages.


def produce(folder: str, rounds: int) -> None:
    torch.set_num_threads(1)
    connector = ShmConnector("producer", max(TARGETS) * 10**6, SLOTS, f"{folder}/descriptors")
    with zmq.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.bind(f"ipc://{folder}/control")
        for megabytes, target in TARGETS.items():
            pairs = measure(socket, connector, megabytes, rounds)
            memcpy_ms, handoff_ms = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
            low, ratio, high = statistics.quantiles([handoff / memcpy for memcpy, handoff in pairs])
            click.echo(
                f"{megabytes:3} MB: memcpy {memcpy_ms:.2f} ms, hand-off {handoff_ms:.2f} ms, "
                f"{ratio:.2f}x (quartiles {low:.2f}-{high:.2f}); target {target}x {'met' if ratio <= target else 'MISSED'}"
            )
        socket.send(b"")


async def run(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        store = DescriptorStore(f"{folder}/descriptors")
        store.expect("producer")
        consumer = multiprocessing.get_context("spawn").Process(target=consume, args=[folder], daemon=True)
        consumer.start()
        await asyncio.to_thread(produce, folder, rounds)
        consumer.join()
        store.close()


@click.command(help=__doc__)
@click.option("--rounds", default=100, show_default=True)
def main(rounds: int) -> None:
    asyncio.run(run(rounds))


if __name__ == "__main__":
    main()
