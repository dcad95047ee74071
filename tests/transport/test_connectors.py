"""One suite for every connector."""

import itertools
import math
import os
import resource

import msgspec
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stagepipe import OmniPayload, PayloadError
from stagepipe.payload.flat import flatten, unflatten
from stagepipe.payload.types import Embed, HiddenStates
from stagepipe.protocol.manifest import Manifest, PayloadRef, TensorEntry
from stagepipe.transport.connectors.cuda_ipc import CudaIpcConnector
from stagepipe.transport.connectors.shm import ShmConnector
from tests.transport.conftest import HostDriver, tcp_connector

SLOT_BYTES = 2**20
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
DTYPES += [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.complex64]
NAMES = (f"producer-{number}" for number in itertools.count())


@pytest.fixture(params=["shm", "shm without memfd", "tcp", "cuda_ipc on the host"])
def pair(request, store, monkeypatch):
    owner = next(NAMES)
    if request.param == "tcp":
        with tcp_connector(owner, SLOT_BYTES) as producer, tcp_connector("consumer", SLOT_BYTES) as consumer:
            yield producer, consumer
    elif request.param == "cuda_ipc on the host":
        machine = {}
        yield tuple(CudaIpcConnector(name, SLOT_BYTES, HostDriver(machine)) for name in (owner, "consumer"))
    else:
        if request.param == "shm without memfd":
            monkeypatch.delattr(os, "memfd_create")
            monkeypatch.delattr(os, "posix_fallocate")
        store.expect(owner)
        yield tuple(ShmConnector(name, SLOT_BYTES, 2, store.path) for name in (owner, "consumer"))


@st.composite
def tensors(draw):
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(st.lists(st.integers(0, 4), max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    count = math.prod(shape)
    raw = torch.randint(2 if dtype == torch.bool else 256, [(count + 1) * dtype.itemsize], generator=generator)
    tensor = raw.to(torch.uint8).view(dtype)[1:].view(shape)
    layouts = [lambda t: t, lambda t: t.permute(list(range(t.ndim))[::-1]), lambda t: t.expand(2, *shape), torch.conj]
    return draw(st.sampled_from(layouts + [lambda t: t[..., ::2]] * bool(shape)))(tensor)


scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(-1e300, 1e300) | st.text(max_size=5)
values = st.recursive(
    tensors() | scalars, lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner), max_leaves=4
)
payloads = st.builds(
    OmniPayload,
    request_id=st.text(max_size=5),
    latent=st.none() | tensors(),
    embed=st.builds(Embed, prompt=tensors()),
    hidden_states=st.builds(HiddenStates, layers=st.dictionaries(st.integers(-2, 40), tensors(), max_size=2)),
    cache=st.dictionaries(st.text(max_size=4), values, max_size=3),
)


def comparable(value):
    if isinstance(value, torch.Tensor):
        dense = torch.empty(value.numel(), dtype=value.dtype).copy_(value.resolve_conj().reshape(-1))
        return value.dtype, value.shape, dense.view(torch.uint8).tolist() if value.numel() else []
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return type(value), [comparable(item) for item in value] if isinstance(value, list | tuple) else value


@settings(suppress_health_check=list(HealthCheck))
@given(payload=payloads, slot=st.integers(1, 9))
def test_any_payload_survives(pair, payload, slot):
    producer, consumer = pair
    ref = msgspec.msgpack.decode(msgspec.msgpack.encode(producer.send(slot, flatten(payload))), type=PayloadRef)
    received = unflatten(consumer.receive(ref), OmniPayload)
    assert comparable(flatten(received)) == comparable(flatten(payload))


def test_full_slots_do_not_overlap_and_survive_growth(pair):
    producer, consumer = pair
    slots = (1, 2, 3, 12)
    refs = [producer.send(slot, {"latent": torch.full([SLOT_BYTES], slot, dtype=torch.uint8)}) for slot in slots]
    assert [consumer.receive(ref)["latent"].unique().tolist() for ref in refs] == [[slot] for slot in slots]


def test_a_payload_too_large_names_the_bytes_needed_and_available(pair):
    with pytest.raises(PayloadError, match=f"needs {SLOT_BYTES + 1} bytes but only {SLOT_BYTES} are available"):
        pair[0].send(1, {"latent": torch.zeros(SLOT_BYTES + 1, dtype=torch.uint8)})


def test_a_trial_passes_only_if_the_bytes_arrive(pair):
    producer, consumer = pair
    ref = producer.send_trial()
    consumer.check_trial(ref)
    other = producer.send(1, {"trial": torch.zeros(ref.manifest.nbytes, dtype=torch.uint8)})
    with pytest.raises(PayloadError, match="arrived changed"):
        consumer.check_trial(other)


def test_a_parcel_that_points_outside_is_refused(pair):
    producer, consumer = pair
    ref = producer.send(1, {"latent": torch.ones(4)})
    huge = msgspec.structs.replace(ref, manifest=msgspec.structs.replace(ref.manifest, nbytes=2**50))
    with pytest.raises(PayloadError, match="outside"):
        consumer.receive(huge)


NUMBERS = st.sampled_from([0, 1, 2, 4, 512, 1024, 4096, SLOT_BYTES, 2**31, 2**62, 2**63 - 1, 2**64 - 1])
KINDS = st.sampled_from([*{name for name, value in vars(torch).items() if isinstance(value, torch.dtype)}, "", "load"])
tensor_entries = st.builds(TensorEntry, KINDS, st.lists(NUMBERS, max_size=3).map(tuple), NUMBERS, NUMBERS)
sized_entries = st.builds(lambda kind, count: TensorEntry(kind, (count,), 0, 4), KINDS, st.sampled_from([1, 2, 4]))


@settings(suppress_health_check=list(HealthCheck), max_examples=300)
@given(entry=tensor_entries | sized_entries, nbytes=NUMBERS | st.just(4096), slot=st.just(1) | NUMBERS)
def test_a_fuzzed_manifest_is_refused_or_reads_within_the_slots(pair, entry, nbytes, slot):
    producer, consumer = pair
    ref = producer.send(1, {"latent": torch.ones(1024)})
    ref = msgspec.structs.replace(ref, slot=slot, manifest=Manifest({"latent": entry}, nbytes))
    try:
        tensor = consumer.receive(ref)["latent"]
    except PayloadError:
        return
    assert tensor.nbytes == entry.nbytes and entry.offset + entry.nbytes <= nbytes <= 3 * SLOT_BYTES
    assert tensor.nbytes == 0 or len(tensor.view(-1).view(torch.uint8).clone()) == entry.nbytes


def test_shm_gives_a_view_that_outlives_its_producer(store):
    store.expect(owner := next(NAMES))
    producer, consumer = (ShmConnector(name, SLOT_BYTES, 2, store.path) for name in (owner, "consumer"))
    view = consumer.receive(producer.send(1, {"latent": torch.zeros(4)}))["latent"]
    ref = producer.send(1, {"latent": torch.ones(4)})
    assert view.tolist() == [1] * 4
    os.close(producer._descriptor)
    del producer
    consumer.forget(owner)
    assert consumer.receive(ref)["latent"].tolist() == [1] * 4
    consumer.forget(owner)
    store.drop(owner)
    with pytest.raises(FileNotFoundError, match="is gone"):
        consumer.receive(ref)


def test_shared_memory_that_cannot_be_had_is_an_error_not_a_signal(store, monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate")
    store.expect(owner := next(NAMES))
    producer = ShmConnector(owner, SLOT_BYTES, 2, store.path)
    producer.send_trial()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SLOT_BYTES, limits[1]))
    try:
        with pytest.raises(MemoryError, match="cannot reserve 4096 bytes"):
            producer.send(1, {"latent": torch.ones(1024)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_cuda_blocks_are_opened_once_and_closed_when_forgotten():
    machine = {}
    producer = CudaIpcConnector("producer", SLOT_BYTES, HostDriver(machine))
    consumer = CudaIpcConnector("consumer", 0, driver := HostDriver(machine))
    for _ in range(3):
        consumer.receive(producer.send(1, {"latent": torch.ones(4)}))
    assert (len(machine), len(driver.opened)) == (1, 1)
    consumer.forget("producer")
    assert driver.opened == []


def test_a_card_that_the_consumer_cannot_see_fails_the_trial():
    machine = {}
    ref = CudaIpcConnector("producer", SLOT_BYTES, HostDriver(machine, "card-a")).send_trial()
    with pytest.raises(OSError, match="card-a is not visible"):
        CudaIpcConnector("consumer", 0, HostDriver(machine, "card-b")).check_trial(ref)
