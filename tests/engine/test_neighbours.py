"""Workers that share a card give each other memory. These are real workers, on pretend cards."""

from types import SimpleNamespace

import pytest

from stagepipe.engine.replicas.memory_broker import MemoryBroker
from stagepipe.protocol.to_worker import NeighboursReleased, ReleaseMemory
from tests.support.pretend_gpu import pretend_environment
from tests.support.server import Server, wait_for
from tests.support.steering import POOLS, Steering


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = [f"stages.{pool}.uses=tests.support.crowded_card:{pool.title()}" for pool in POOLS]
    settings += [f"stages.{pool}.devices=cuda:1" for pool in POOLS]
    settings += ["scheduling.order=fifo", "recovery.checkpoint_interval_s=0"]
    with Server(tmp_path_factory.mktemp("card"), "synthetic", *settings, env=pretend_environment()) as server:
        yield server


def wait_until_nothing_is_cached(server):
    wait_for(lambda: not list(server.folder.glob("cached.*")), 15, "the idle workers to release their memory")


def test_idle_workers_keep_no_cached_memory(server):
    server.generate()
    wait_until_nothing_is_cached(server)


def test_a_busy_neighbour_releases_its_memory_before_the_job_is_tried_again(server):
    expected, steering = server.generate(), Steering(server.folder)
    wait_until_nothing_is_cached(server)
    steering.hold("decoder", seed=3)
    steering.wait_until_at("decoder", server.submit(seed=3))
    steering.hold("denoiser", seed=2)
    starved, large = server.submit(seed=1), server.submit(seed=2)
    steering.wait_until_at("denoiser", large)
    (server.folder / "fault.decoder.3.0").unlink()
    assert server.content(starved) == expected
    assert server.job(starved)["metrics"]["attempts"] == 2
    steering.clear()
    server.content(large)


def replica(name, *cards, state="ready", is_remote=False):
    return SimpleNamespace(id=name, compute_device=cards[0], cards=cards, state=state, is_remote=is_remote)


def test_only_possible_neighbours_are_asked_and_none_is_awaited_past_its_exit():
    full = replica("full", "cuda:1")
    others = [
        replica("ranks", "cuda:0", "cuda:1"),
        replica("outside", "cuda:0", state="draining", is_remote=True),
        replica("elsewhere", "cuda:2"),
        replica("host", "cpu", is_remote=True),
        replica("deaf", "cuda:1", state="loading"),
    ]
    sent = []
    neighbours = MemoryBroker({one.id: one for one in (full, *others)}, lambda *pair: sent.append(pair))
    neighbours.on_out_of_memory(full)
    neighbours.on_released("ranks", "full")
    assert dict(sent) == dict.fromkeys(["ranks", "outside"], ReleaseMemory("full"))
    neighbours.on_exit("outside")
    assert sent[2:] == [("full", NeighboursReleased())]
