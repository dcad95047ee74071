"""An HTTP request through three stages that do next to nothing, beside mosec and Ray Serve."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial

from scripts.bench.comparing import OURS, Target, interleave
from scripts.bench.load import Endpoint, Outcome, drive
from scripts.bench.peers import work
from scripts.bench.processes import run_module
from scripts.bench.session import STAGES, Session
from tests.support.server import Server, free_port, wait_for

REQUEST = {
    "prompt": "a red circle moving left",
    "seed": 1,
    "size": "32x32",
    "num_frames": 5,
    "num_inference_steps": 1,
    "output_format": "npy",
}
BARE = "aiohttp and ZeroMQ alone"
CLIENTS, STORED_JOBS = 32, 200
WARM_UP_S, SETTLE_S, LATENCY_S, THROUGHPUT_S = 1.0, 0.2, 0.6, 1.2


@dataclass(frozen=True)
class Peer:
    name: str
    package: str
    module: str
    throughput: Target | None = None
    latency: Target | None = None
    env: dict[str, str] = field(default_factory=dict)


PEERS = (
    Peer("mosec", "mosec", "mosec_pipeline", Target("at least", 0.4), Target("at most", 3)),
    Peer(BARE, "aiohttp", "bare_pipeline"),
    Peer("Ray Serve", "ray", "ray_serve_pipeline", Target("at least", 10)),
    Peer(
        "Ray Serve, tuned",
        "ray",
        "ray_serve_pipeline",
        Target("at least", 10),
        env={"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1"},
    ),
)


@dataclass(frozen=True)
class Contender:
    endpoint: Endpoint
    turn: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext

    def load(self, clients: int, seconds: float) -> Outcome:
        with self.turn():
            drive(self.endpoint, 1, seconds=SETTLE_S)  # Timers that fell due during a pause fire now.
            return drive(self.endpoint, clients, seconds=seconds)

    def latency_s(self) -> float:
        return statistics.median(self.load(1, LATENCY_S).latencies_s)

    def throughput(self) -> float:
        return self.load(CLIENTS, THROUGHPUT_S).per_second


def run(session: Session) -> None:
    report, rounds = session.report, session.rounds_or(5)
    peers = [peer for peer in PEERS if session.can_run(peer.name, peer.package)]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(replace(session, device="cpu").server("synthetic"))  # As the peers are.
        contenders = {OURS: Contender(Endpoint(server.port, work.PATH, REQUEST))}
        contenders |= {peer.name: stack.enter_context(_serving(peer)) for peer in peers}
        sizes = {name: len(one.load(CLIENTS, WARM_UP_S).last_body) for name, one in contenders.items()}
        assert len(set(sizes.values())) == 1, f"the replies differ in size: {sizes}"

        report.heading("Latency with one client")
        latencies = interleave({name: one.latency_s for name, one in contenders.items()}, rounds)
        report.figures(latencies, "ms", 1000)
        for peer in peers:
            report.ratio(f"{OURS} / {peer.name}", latencies[OURS], latencies[peer.name], peer.latency)
        if "mosec" in latencies:
            report.ratio(f"{BARE} / mosec", latencies[BARE], latencies["mosec"])

        report.heading(f"Throughput with {CLIENTS} clients")
        measures = {name: one.throughput for name, one in contenders.items()}
        rates = interleave(measures | {f"{OURS}, stored jobs": partial(_stored_throughput, server)}, rounds)
        report.figures(rates, "a second")
        for peer in peers:
            report.ratio(f"{OURS} / {peer.name}", rates[OURS], rates[peer.name], peer.throughput)

        report.heading(f"CPU time for a request with {CLIENTS} clients")
        spent = [_cpu_s(server, contenders[OURS]) for _ in range(rounds)]
        report.figures({name: [one[name] for one in spent] for name in spent[0]}, "ms", 1000)


@contextlib.contextmanager
def _serving(peer: Peer) -> Iterator[Contender]:
    endpoint = Endpoint(free_port(), work.PATH, REQUEST)
    with run_module(f"scripts.bench.peers.{peer.module}", endpoint.port, env=peer.env) as tree:

        def answers() -> bool:
            tree.assert_running()
            time.sleep(0.2)
            with contextlib.suppress(ConnectionError, EOFError):
                return bool(drive(endpoint, 1, requests=1))
            return False

        wait_for(answers, 180, peer.name)
        tree.pause()
        yield Contender(endpoint, tree.resumed)


def _cpu_s(server: Server, ours: Contender) -> dict[str, float]:
    processes = {"front process": server.process} | {stage: server.worker(stage) for stage in STAGES}
    before = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
    requests = len(drive(ours.endpoint, CLIENTS, seconds=THROUGHPUT_S).latencies_s)
    return {name: (sum(process.cpu_times()[:2]) - before[name]) / requests for name, process in processes.items()}


def _stored_throughput(server: Server) -> float:
    """`POST /v1/videos`, from the first submission until the last result is on disk."""
    began = time.perf_counter()
    drive(Endpoint(server.port, "/v1/videos", REQUEST), CLIENTS, requests=STORED_JOBS)
    wait_for(lambda: not any(server.status()["jobs"].values()))
    return STORED_JOBS / (time.perf_counter() - began)
