"""The cuda_ipc connector between two processes, through the real driver."""

import subprocess
import sys

import msgspec
import pytest
import torch

from stagepipe import PayloadError
from stagepipe.payload import packing
from stagepipe.protocol.manifest import Parcel
from stagepipe.transport.cuda_driver import CudaDriver
from stagepipe.transport.cuda_ipc import CudaIpcConnector

pytestmark = pytest.mark.gpu

SLOT_BYTES = 2**20
SENDER = """
import sys, msgspec, torch
from stagepipe.transport.cuda_driver import CudaDriver
from stagepipe.transport.cuda_ipc import CudaIpcConnector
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
        reply = msgspec.json.decode(self.process.stdout.readline(), type=Parcel | str)
        if isinstance(reply, str):
            raise PayloadError(reply)
        return reply

    def send_trial(self):
        return self.send(0, {})


@pytest.fixture(scope="module")
def pair():
    sender, last_card = SenderProcess("producer"), torch.device("cuda", torch.cuda.device_count() - 1)
    with sender.process:
        consumer = CudaIpcConnector("consumer", 0, CudaDriver(last_card))
        yield sender, consumer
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
    parcels = [producer.send(slot, {"latent": torch.full([SLOT_BYTES], slot, dtype=torch.uint8)}) for slot in slots]
    assert [consumer.receive(parcel)["latent"].unique().tolist() for parcel in parcels] == [[slot] for slot in slots]


def test_a_trial_passes_only_if_the_bytes_arrive(pair):
    producer, consumer = pair
    parcel = producer.send_trial()
    consumer.check_trial(parcel)
    with pytest.raises(PayloadError, match="arrived changed"):
        consumer.check_trial(producer.send(1, {"trial": torch.zeros(parcel.manifest.nbytes, dtype=torch.uint8)}))


def test_what_does_not_fit_in_a_slot_is_refused_at_both_ends(pair):
    producer, consumer = pair
    with pytest.raises(PayloadError, match=f"only {SLOT_BYTES} are available"):
        producer.send(1, {"latent": torch.zeros(SLOT_BYTES + 1, dtype=torch.uint8)})
    parcel = producer.send(1, {"latent": torch.ones(4)})
    huge = msgspec.structs.replace(parcel, manifest=msgspec.structs.replace(parcel.manifest, nbytes=2**50))
    with pytest.raises(PayloadError, match="outside"):
        consumer.receive(huge)
