"""The cuda_ipc connector between two processes through the real driver, and in one through a pretend driver."""

import ctypes
import subprocess
import sys

import msgspec
import pytest
import torch

from stagepipe import PayloadError
from stagepipe.payload import packing
from stagepipe.protocol.manifest import PayloadRef
from stagepipe.transport.connectors import connector_set, cuda_ipc
from stagepipe.transport.connectors.base import ConnectorContext
from stagepipe.transport.connectors.cuda_driver import CudaDriver
from stagepipe.transport.connectors.cuda_ipc import CudaIpcConnector
from stagepipe.worker import failures
from tests.support.pretend_driver import PretendDriver

SLOT_BYTES = 2**20
SENDER = """
import sys, msgspec, torch
from stagepipe.transport.connectors.cuda_driver import CudaDriver
from stagepipe.transport.connectors.cuda_ipc import CudaIpcConnector
from stagepipe.payload import packing
from stagepipe.protocol.manifest import Manifest
from stagepipe.payload.flat import map_tensors

owner, slot_bytes = sys.argv[1], int(sys.argv[2])
connector = CudaIpcConnector(owner, slot_bytes, CudaDriver(torch.device("cuda:0")))
for line in sys.stdin:
    slot, manifest, data = msgspec.json.decode(line, type=tuple[int, Manifest, bytearray])
    values = packing.views(manifest, torch.frombuffer(data + bytes(1), dtype=torch.uint8))
    try:
        reply = connector.send(slot, map_tensors(values, torch.Tensor.cuda)) if slot else connector.send_trial()
    except Exception as error:
        reply = str(error)
    print(msgspec.json.encode(reply).decode(), flush=True)
"""


class SenderProcess:
    """CUDA refuses to open a handle in the process that made it."""

    def __init__(self, owner):
        self.owner = owner
        command = [sys.executable, "-c", SENDER, owner, str(SLOT_BYTES)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def send(self, slot, values):
        manifest, pieces = packing.lay_out(values)
        packing.copy_pieces(pieces, buffer := torch.zeros(manifest.nbytes, dtype=torch.uint8))
        self.process.stdin.write(msgspec.json.encode([slot, manifest, buffer.numpy().tobytes()]) + b"\n")
        self.process.stdin.flush()
        reply = msgspec.json.decode(self.process.stdout.readline(), type=PayloadRef | str)
        if isinstance(reply, str):
            raise PayloadError(reply)
        return reply

    def send_trial(self):
        return self.send(0, {})


@pytest.fixture
def library(pretend, monkeypatch):
    library = PretendDriver()
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": library}.get)
    cuda_ipc._driver_for.cache_clear()
    yield library
    cuda_ipc._driver_for.cache_clear()


def connector_of(owner, card):
    return CudaIpcConnector(owner, SLOT_BYTES, CudaDriver(torch.device("cuda", card)))


@pytest.fixture(scope="module")
def sender():
    sender = SenderProcess("producer")
    with sender.process:
        yield sender


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def pair(request):
    if request.param == "pretend":
        request.getfixturevalue("library")
    producer = request.getfixturevalue("sender") if request.param == "real" else connector_of("producer", 0)
    consumer = connector_of("consumer", torch.cuda.device_count() - 1)
    yield producer, consumer
    consumer.close()


def test_tensors_of_every_width_arrive_on_the_card_unchanged(pair):
    producer, consumer = pair
    raw = torch.randint(256, (3, 40), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    kinds = torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64, torch.complex64
    received = consumer.receive(producer.send(1, {str(kind): raw.view(kind) for kind in kinds} | {"empty": raw[:0]}))
    assert received.pop("empty").shape == (0, 40)
    assert [tensor.dtype for tensor in received.values()] == list(kinds)
    assert all(tensor.is_cuda and torch.equal(tensor.view(torch.uint8).cpu(), raw) for tensor in received.values())


def test_full_slots_do_not_overlap(pair):
    producer, consumer = pair
    slots = (1, 2, 3, 12)
    refs = [producer.send(slot, {"latent": torch.full([SLOT_BYTES], slot, dtype=torch.uint8)}) for slot in slots]
    assert [consumer.receive(ref)["latent"].unique().tolist() for ref in refs] == [[slot] for slot in slots]


def test_a_trial_passes_only_if_the_bytes_arrive(pair):
    producer, consumer = pair
    ref = producer.send_trial()
    consumer.check_trial(ref)
    with pytest.raises(PayloadError, match="arrived changed"):
        consumer.check_trial(producer.send(1, {"trial": torch.zeros(ref.manifest.nbytes, dtype=torch.uint8)}))


def test_what_does_not_fit_in_a_slot_is_refused_at_both_ends(pair):
    producer, consumer = pair
    with pytest.raises(PayloadError, match=f"only {SLOT_BYTES} are available"):
        producer.send(1, {"latent": torch.zeros(SLOT_BYTES + 1, dtype=torch.uint8)})
    ref = producer.send(1, {"latent": torch.ones(4)})
    huge = msgspec.structs.replace(ref, manifest=msgspec.structs.replace(ref.manifest, nbytes=2**50))
    with pytest.raises(PayloadError, match="outside"):
        consumer.receive(huge)


@pytest.mark.gpu
def test_a_read_ends_while_the_step_is_still_running(sender):
    consumer, ref = connector_of("consumer", 0), sender.send(1, {"latent": torch.ones(4)})
    consumer.receive(ref)  # Opening a block and allocating may wait for the whole card, but happen once.
    torch.cuda.synchronize(0)
    with torch.cuda.device(0):
        torch.cuda._sleep(5 * 10**9)  # These are cycles, and make some seconds.
    received = consumer.receive(ref)
    assert not torch.cuda.default_stream(0).query()
    assert received["latent"].tolist() == [1] * 4
    consumer.close()


def test_a_consumer_neither_uses_nor_waits_for_the_stream_that_computes(pretend, library):
    ref, consumer = connector_of("producer", 0).send(1, {"latent": torch.ones(4)}), connector_of("consumer", 1)
    library.streams_used.clear()
    pretend.streams_waited_for.clear()
    consumer.receive(ref)
    consumer.forget("producer")
    (stream,) = pretend.streams_waited_for
    assert stream not in pretend.default_streams and library.streams_used == {stream.cuda_stream}


def test_a_worker_that_joins_again_frees_no_open_block_and_serves_no_stale_reader(library):
    def membership(owner):
        return connector_set.ConnectorSet(ConnectorContext(owner, torch.device("cuda:0"), SLOT_BYTES, 2, "unused"))

    consumer, refs = connector_of("consumer", 1), []
    for number in range(3):
        producer = membership(f"producer-{number}")
        refs.append(producer["cuda_ipc"].send(1, {"latent": torch.full([4], number)}))
        assert consumer.receive(refs[-1])["latent"].tolist() == [number] * 4
        producer.close()
    assert len(library.blocks) == 1
    with pytest.raises(OSError, match="producer-0 has left"):
        consumer.receive(refs[0])


def test_a_block_that_cannot_be_exported_is_freed(library):
    library.failing["cuIpcGetMemHandle"] = 801
    with pytest.raises(OSError, match=r"cuIpcGetMemHandle failed.*801"):
        connector_of("producer", 0).send_trial()
    assert library.blocks == {}


@pytest.mark.parametrize(
    ("status", "kind", "ends_the_worker"),
    [(2, "out_of_memory", False), (1, "stage_error", False), (801, "stage_error", False)]
    + [(status, "stage_error", True) for status in (214, 226, 700, 719, 721, 810, 911)],
)
def test_only_an_error_that_stays_ends_the_worker(library, status, kind, ends_the_worker):
    library.failing["cuMemcpyAsync"] = status
    with pytest.raises((OSError, MemoryError, RuntimeError), match=rf"\({status}\)") as raised:
        connector_of("producer", 0).send_trial()
    assert (failures.kind_of(raised.value), failures.breaks_the_device(raised.value)) == (kind, ends_the_worker)
