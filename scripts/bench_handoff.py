"""Times a tensor's hand-off between two processes against one memcpy of it.

A hand-off runs from the producer holding the tensor to its hearing that the consumer has one: flatten, copy into the
arena, send the manifest over ZeroMQ, build the view, read a byte of every page, and reply. Short runs of memcpys and of
hand-offs alternate, each over the same buffers, so that both get what the caches can give.
"""

import asyncio
import ctypes
import mmap
import multiprocessing
import statistics
import tempfile
import timeit
from collections.abc import Callable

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
RUN_LENGTH = 15


def consume(folder: str) -> None:
    torch.set_num_threads(1)
    connector = ShmConnector("consumer", 0, 0, f"{folder}/descriptors")
    with zmq.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.connect(f"ipc://{folder}/control")
        while message := socket.recv():
            payload = unflatten(connector.receive(msgspec.msgpack.decode(message, type=Parcel)), OmniPayload)
            assert payload.latent is not None
            socket.send(b"%d" % payload.latent[:: mmap.PAGESIZE].sum())


def median_time(action: Callable[[], object]) -> float:
    action()  # The first use of a buffer also maps its pages.
    return statistics.median(timeit.repeat(action, number=1, repeat=RUN_LENGTH))


def measure(socket: zmq.Socket[bytes], connector: ShmConnector, megabytes: int) -> tuple[float, float]:
    tensor = torch.randint(256, [megabytes * 10**6], dtype=torch.uint8)
    target, expected = torch.zeros_like(tensor), b"%d" % tensor[:: mmap.PAGESIZE].sum()

    def hand_off() -> None:
        socket.send(msgspec.msgpack.encode(connector.send(1, flatten(OmniPayload(latent=tensor)))))
        assert socket.recv() == expected, "the consumer saw other bytes"

    return median_time(lambda: ctypes.memmove(target.data_ptr(), tensor.data_ptr(), tensor.nbytes)), median_time(
        hand_off
    )


def produce(folder: str, rounds: int) -> None:
    torch.set_num_threads(1)
    connector = ShmConnector("producer", max(TARGETS) * 10**6, 1, f"{folder}/descriptors")
    with zmq.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.bind(f"ipc://{folder}/control")
        for megabytes, target in TARGETS.items():
            pairs = [measure(socket, connector, megabytes) for _ in range(rounds)]
            memcpy_ms, handoff_ms = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
            low, ratio, high = statistics.quantiles([handoff / memcpy for memcpy, handoff in pairs])
            click.echo(
                f"{megabytes:3} MB: memcpy {memcpy_ms:.2f} ms, hand-off {handoff_ms:.2f} ms, "
                f"{ratio:.2f}x (quartiles {low:.2f}-{high:.2f}); "
                f"target {target}x {'met' if ratio <= target else 'MISSED'}"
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
@click.option("--rounds", default=15, show_default=True)
def main(rounds: int) -> None:
    asyncio.run(run(rounds))


if __name__ == "__main__":
    main()
