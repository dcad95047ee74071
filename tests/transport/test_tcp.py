import contextlib
import os
import random
import socket
import threading

import msgspec
import pytest
import torch
import zmq

from stagepipe import PayloadError
from stagepipe.protocol.addresses import Address
from stagepipe.protocol.to_worker import Network
from stagepipe.transport import curve
from stagepipe.transport.connection import PIECE_BYTES, Connection
from stagepipe.transport.connectors.base import ConnectorContext
from stagepipe.transport.connectors.connector_set import ConnectorSet
from tests.transport.conftest import KEY, tcp_connector

SIZE = 11 * PIECE_BYTES + 5
LATENT = torch.randint(256, [SIZE], generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


@pytest.fixture
def producer():
    with tcp_connector("producer", SIZE) as connector:
        yield connector


@pytest.fixture
def consumer():
    with tcp_connector("consumer", SIZE) as connector:
        yield connector


@pytest.fixture
def context():
    with zmq.Context() as context:
        yield context


def test_a_payload_of_many_pieces_arrives_and_is_not_readable_on_the_wire(producer, consumer):
    ref, heard = producer.send(1, {"latent": LATENT}), bytearray()

    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                heard.extend(data)
                target.sendall(data)

    def relay():
        with tap.accept()[0] as near, socket.create_connection(("127.0.0.1", ref.address[1])) as far:
            threading.Thread(target=copy, args=(far, near), daemon=True).start()
            copy(near, far)

    with socket.create_server(("127.0.0.1", 0)) as tap:
        threading.Thread(target=relay, daemon=True).start()
        assert torch.equal(consumer.receive(msgspec.structs.replace(ref, address=tap.getsockname()))["latent"], LATENT)
    assert len(heard) > SIZE and bytes(LATENT[:32].numpy()) not in heard


def test_a_consumer_with_another_key_gets_nothing(producer):
    with tcp_connector("stranger", SIZE, os.urandom(32)) as stranger, pytest.raises(ConnectionError):
        stranger.receive(producer.send(1, {"latent": LATENT}))


def test_knowing_the_public_key_is_not_enough(producer, context):
    port = producer.send(1, {"latent": LATENT}).address[1]
    with context.socket(zmq.DEALER) as client, client.get_monitor_socket() as monitor:
        client.linger, client.curve_serverkey = 0, curve._public(KEY)
        client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
        client.connect(f"tcp://127.0.0.1:{port}")
        client.send(msgspec.msgpack.encode(["producer", 1, 0, 16]))
        outcomes = (zmq.EVENT_HANDSHAKE_FAILED_AUTH, zmq.EVENT_HANDSHAKE_SUCCEEDED)
        while (event := zmq.utils.monitor.recv_monitor_message(monitor)["event"]) not in outcomes:
            pass
        assert event == zmq.EVENT_HANDSHAKE_FAILED_AUTH and not client.poll(0)


def test_a_dead_producer_is_an_error_at_once_and_its_successor_is_not_taken_for_it(consumer):
    with tcp_connector("producer", SIZE) as producer:
        consumer.receive(ref := producer.send(1, {"latent": LATENT}))
    with pytest.raises(ConnectionError):
        consumer.receive(ref)
    with tcp_connector("successor", SIZE) as successor, pytest.raises(PayloadError, match="outside"):
        consumer.receive(msgspec.structs.replace(ref, address=successor.send(1, {"latent": LATENT}).address))


def test_junk_requests_get_nothing_from_outside_the_slot(producer, consumer, context):
    ref, chance = producer.send(1, {"latent": LATENT}), random.Random(0)
    numbers = [-1, 0, 1, 2, SIZE - 1, SIZE, PIECE_BYTES + 1, 2**63 - 1, 2**64 - 1, "x", None]
    with contextlib.closing(Connection(context, Address("127.0.0.1", ref.address[1]), KEY, 2 * PIECE_BYTES)) as line:
        for _ in range(300):
            wanted = ["producer", chance.choice([1, 1, *numbers]), *chance.choices(numbers, k=2)]
            line.send(chance.choice([msgspec.msgpack.encode(wanted), chance.randbytes(chance.randrange(40))]))
            if piece := line.receive(60):
                assert piece == bytes(LATENT[wanted[2] :][: wanted[3]].numpy())
    assert torch.equal(consumer.receive(ref)["latent"], LATENT)


def test_an_output_in_shared_memory_reaches_a_newcomer_on_another_host(store):
    store.expect("producer")
    network = Network(key=KEY, bind=("127.0.0.1", 0), front_host="127.0.0.1", timeout_s=60)
    here, there = (
        ConnectorSet(ConnectorContext(owner, torch.device("cpu"), SIZE, 1, descriptors, network, SIZE))
        for owner, descriptors in (("producer", store.path), ("consumer", f"{store.path}-absent"))
    )
    with contextlib.closing(here), contextlib.closing(there):
        ref = here.send(1, {"latent": LATENT}, 0, True, to_adjacent_pool=True)
        assert ref.connector == "shm" and torch.equal(there.receive(ref)["latent"], LATENT)


def test_a_buffer_is_not_used_again_while_any_view_of_it_lives(producer, consumer):
    def fetch(value):
        return consumer.receive(producer.send(1, {"latent": torch.full([4096], value)}))["latent"]

    kept = fetch(1)[100:101]
    addresses = {fetch(value).data_ptr() for value in range(2, 6)}
    assert kept.item() == 1 and len(addresses) == 1
