from types import SimpleNamespace

from stagepipe.engine.replicas.connector_probe import ConnectorProbe
from stagepipe.protocol.from_worker import TrialResult
from stagepipe.protocol.manifest import Manifest, PayloadRef
from stagepipe.protocol.to_worker import UseConnector


def replica(worker, is_unmanaged=False):
    pool = worker[0]
    settings = SimpleNamespace(next="b" if pool == "a" else None, previous="a" if pool == "b" else None)
    return SimpleNamespace(
        id=worker, pool=SimpleNamespace(name=pool, settings=settings), tags={}, is_unmanaged=is_unmanaged
    )


def offers(*names):
    return tuple(
        PayloadRef(producer="a0", connector=name, slot=0, handle=b"", manifest=Manifest({}, 0)) for name in names
    )


def test_auto_takes_the_best_connector_that_every_consumer_can_read(caplog):
    sent = []
    trials = ConnectorProbe(lambda worker, message: sent.append((worker, message)), reject=None)
    trials.add(replica("a0"), offers("cuda_ipc", "shm"))
    trials.add(replica("b0"), ())
    assert trials.pending and trials.chosen == {"a0": "shm"}
    trials.record("b0", TrialResult("a0", {}))
    assert not trials.pending and sent[-1] == ("a0", UseConnector("cuda_ipc"))

    trials.add(replica("b1"), ())
    trials.record("b1", TrialResult("a0", {"cuda_ipc": "no peer access"}))
    assert sent[-1] == ("a0", UseConnector("shm"))
    assert "no peer access" in caplog.text


def test_the_newer_worker_is_rejected_when_nothing_works():
    rejected = []
    trials = ConnectorProbe(lambda *sent: None, lambda worker, why: rejected.append((worker.id, why)))
    trials.add(replica("a0"), offers("cuda_ipc"))
    trials.add(replica("b0"), ())
    trials.record("b0", TrialResult("a0", {"cuda_ipc": "denied"}))
    assert rejected == [("b0", "no connector works from a0 to b0 (cuda_ipc: denied)")]


def test_a_guest_is_rejected_before_a_worker_of_our_own():
    rejected = []
    trials = ConnectorProbe(lambda *sent: None, lambda worker, why: rejected.append(worker.id))
    trials.add(replica("a0", is_unmanaged=True), offers("tcp"))
    trials.add(replica("b0"), ())
    trials.record("b0", TrialResult("a0", {"tcp": "nothing answers there"}))
    assert rejected == ["a0"]
