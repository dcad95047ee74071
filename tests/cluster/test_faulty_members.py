"""Workers that hold the key, but send what no sound worker would."""

import contextlib
import errno
import itertools
import math
import random
import secrets

import msgspec
import pytest
import zmq

from stagepipe.protocol import file_transfer, from_worker, to_worker
from stagepipe.protocol.addresses import Address
from stagepipe.protocol.from_worker import PROTOCOL_VERSION, Join
from stagepipe.protocol.jobs import FileInfo
from stagepipe.protocol.manifest import Manifest, PayloadRef, TensorEntry
from stagepipe.transport.connection import Connection
from stagepipe.worker.stage_runner import build_stages, describe
from tests.support.outside import KEY, WITH_KEY
from tests.support.server import Server, free_port, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ODD = [
    -1,
    0,
    1,
    2,
    2**31,
    2**63 - 1,
    2**64 - 1,
    0.5,
    1e308,
    math.nan,
    math.inf,
    "",
    "../x",
    "tcp",
    "shm",
    None,
    True,
    [],
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    address = Address("127.0.0.1", free_port())
    settings = [f"cluster.listen={address}", "recovery.max_crashes=1000", "stages.decoder.devices=auto"]
    with (
        Server(tmp_path_factory.mktemp("faulty"), "synthetic", *settings, env=WITH_KEY) as server,
        zmq.Context() as server.context,
    ):
        server.address = address
        yield server


class Member(contextlib.closing):
    def __init__(self, server, stage="denoiser", **changes):
        self.id = f"{stage}-{secrets.token_hex(4)}"
        self.line = Connection(server.context, server.address, bytes.fromhex(KEY), 2**24, self.id)
        super().__init__(self.line)
        self.send(
            Join(**{"protocol": PROTOCOL_VERSION, "stage": stage, "host": "h", "pid": 1, "device": "cpu"} | changes)
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.send(from_worker.Fatal("done"))
        self.send(from_worker.Ping())
        while self.hear(to_worker.Dismissed, to_worker.Pong) == to_worker.Pong():
            self.send(from_worker.Ping())
        self.line.close()

    def send(self, message):
        self.line.send(message if isinstance(message, bytes) else msgspec.msgpack.encode(message))

    def hear(self, *kinds):
        by_name = {kind.__name__: kind for kind in kinds}
        while True:
            data = msgspec.msgpack.decode(self.line.receive(60))
            if kind := by_name.get(data.get("type", "FileReply")):
                return msgspec.convert(data, kind)

    def become_ready(self):
        pool = self.hear(to_worker.Setup).pool
        self.send(from_worker.Described(describe(build_stages(pool))))
        self.hear(to_worker.Load)
        self.send(from_worker.Phase("warming up"))
        self.send(from_worker.Loaded((), {}))
        self.send(from_worker.Ping())
        self.hear(to_worker.Pong)

    def ref(self, slot):
        manifest = Manifest({"latent": TensorEntry("uint8", (64,), 0, 64)}, 64)
        return PayloadRef(producer=self.id, connector="shm", slot=slot, handle=bytes(8), manifest=manifest)

    def ask(self, request):
        self.send(request)
        return self.hear(file_transfer.FileReply)


def mutated(value, chance):
    if isinstance(value, dict):
        return {key: item if key in ("type", "attempt") else mutated(item, chance) for key, item in value.items()}
    if chance.random() < 0.1:
        return chance.choice(ODD)
    return [mutated(item, chance) for item in value] if isinstance(value, list) else value


def reports_about(assign, member):
    attempt, ref = assign.attempt, member.ref(assign.slots[0] if assign.slots else 1)
    return [
        from_worker.Progress(
            attempt=attempt, step=1, steps=4, fraction=0.25, steps_run=1, seconds=0.1, is_inference_step=True
        ),
        from_worker.OutputChunk(attempt, msgspec.structs.replace(ref, last=False)),
        from_worker.Consumed(attempt, 1),
        from_worker.Preview(attempt, b"", 1, 1),
        from_worker.Fragment(attempt, 10),
        from_worker.Finished(attempt=attempt, output=ref, cached={"x": 1}),
        from_worker.Finished(attempt=attempt, output=FileInfo(width=2, height=2, num_frames=1, fps=1, nbytes=1)),
        from_worker.Failed(attempt, "input_lost", "x"),
        from_worker.Released(attempt),
        from_worker.Heartbeat((attempt,)),
        from_worker.Checkpointed(assign.job, "decoder"),
        from_worker.TrialResult(member.id, {}),
        from_worker.Phase("loading"),
        file_transfer.PutFile(f"work/{attempt}.output", 0, b"junk", True),
        file_transfer.PutFile(f"checkpoints/{assign.job}.decoder", 0, b"junk", True),
        file_transfer.GetFile(f"checkpoints/{assign.job}.denoiser", 0),
    ]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"protocol": PROTOCOL_VERSION + 1}, f"it speaks protocol {PROTOCOL_VERSION + 1}, and the front process"),
        ({"host": "h" * 256}, "its id, device or host name is not valid"),
        ({"stage": "denoizer"}, "there is no stage 'denoizer'; did you mean 'denoiser'?"),
    ],
)
def test_a_worker_that_does_not_fit_is_told_why(server, changes, reason):
    with Member(server, **changes) as member:
        ending = member.hear(to_worker.Dismissed)
    assert reason in ending.reason and ending.then == "fail" and reason in server.log


def test_a_gpu_may_not_join_a_pool_of_cpus(server):
    with Member(server, "decoder", device="cuda:0") as member:
        assert "it would run on cuda:0 and decoder-0 runs on cpu" in member.hear(to_worker.Dismissed).reason


def test_a_member_that_fails_its_trial_is_told_to_come_back_later(server):
    with Member(server) as member:
        member.become_ready()
        member.send(from_worker.TrialResult("encoder-0", {"shm": "no", "tcp": "nothing answers there"}))
        ending = member.hear(to_worker.Dismissed)
    assert (ending.then, ending.after_s) == ("rejoin", 20) and "tcp: nothing answers there" in ending.reason
    assert [worker["id"] for worker in server.workers("encoder")] == ["encoder-0"]


def test_a_member_reaches_no_file_but_those_of_its_work(server):
    names = [
        "checkpoints/../jobs.sqlite3",
        "/etc/hostname",
        "results/x.mp4",
        "work/1.output",
        "cache/..",
        "work/../lock",
    ]
    with Member(server) as member:
        member.hear(to_worker.Setup)
        for name in names:
            assert member.ask(file_transfer.GetFile(name, 0)).errno == errno.EPERM
            assert member.ask(file_transfer.PutFile(name, 0, b"x", True)).errno == errno.EPERM
        assert member.ask(file_transfer.PutFile("inputs/video_1.image", 0, b"x", True)).errno == errno.EPERM
        assert (
            member.ask(file_transfer.PutFile("checkpoints/video_1.denoiser", 2**40, b"x", True)).errno == errno.EINVAL
        )
        assert member.ask(file_transfer.PutFile("checkpoints/video_1.denoiser", 0, b"x", False)).errno == 0
    server.assert_at_rest()


def test_the_late_result_of_a_worker_that_was_given_up_is_dropped(server):
    expected = server.generate()
    with Member(server, "decoder") as member:
        member.become_ready()
        job, assign = server.submit(), member.hear(to_worker.Assign)
        assert member.hear(to_worker.Dismissed).then == "rejoin"
        dropped = server.status()["dropped_control_messages"]
        assert member.ask(file_transfer.PutFile(f"work/{assign.attempt}.output", 0, b"late", True)).errno == errno.EPERM
        member.send(reports_about(assign, member)[6])
        wait_for(lambda: server.status()["dropped_control_messages"] > dropped)
    assert server.content(job) == expected
    server.assert_at_rest()


def test_fuzzed_frames_and_manifests_crash_nothing(server):
    expected, chance = server.generate(), random.Random(0)
    processes = [server.process, *server.descendants()]
    memory = [process.memory_info().rss for process in processes]
    for stage in itertools.islice(itertools.cycle(["encoder", "denoiser", "decoder"]), 90):
        with Member(server, stage) as member:
            member.become_ready()
            job = server.submit()
            for report in chance.choices(reports_about(member.hear(to_worker.Assign), member), k=6):
                body = msgspec.msgpack.encode(mutated(msgspec.msgpack.decode(msgspec.msgpack.encode(report)), chance))
                member.send(chance.choice([body] * 8 + [body[:-2], chance.randbytes(20), b"\xdd\xff\xff\xff\xff"]))
        server.finish(job)
    assert server.generate() == expected and "CRITICAL" not in server.log
    assert all(process.memory_info().rss < before + 2**26 for process, before in zip(processes, memory, strict=True))
    server.assert_at_rest()
