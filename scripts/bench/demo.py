"""The demo model over HTTP, beside stock `WanPipeline` called in its own process."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from functools import partial

from scripts.bench.comparing import OURS, Target, interleave
from scripts.bench.load import Endpoint, drive
from scripts.bench.peers.stock import stock_like
from scripts.bench.remote import Remote
from scripts.bench.session import NO_CACHE, STOCK, SYNC, Session
from stagepipe.config.presets import DEMO_MODEL
from tests.support.server import Server
from tests.support.stock import levels_apart

CORES, CLIENTS, REQUESTS, MAX_BATCH = 2, 8, 16, 4
REQUEST = {
    **json.loads((DEMO_MODEL / "stagepipe.json").read_text()),
    "prompt": "a red circle moving left",
    "seed": 1,
    "output_format": "npy",
}
BATCHED = f"{OURS}, max_batch {MAX_BATCH}"
BATCHING = f"stages.denoiser.max_batch={MAX_BATCH}"


def run(session: Session) -> None:
    report = session.report
    settings = [f"stages.denoiser.replicas={CORES}", NO_CACHE]
    with contextlib.ExitStack() as stack:
        if not session.on_gpu:
            stack.enter_context(_on_cores(CORES))
        stocks = [stack.enter_context(stock_like(session.plan("demo"))) for _ in range(CORES)]
        servers = {OURS: stack.enter_context(session.server("demo", *settings))}
        servers[BATCHED] = stack.enter_context(session.server("demo", *settings, BATCHING))
        ours = servers[OURS].frames(**REQUEST)
        distance = max(levels_apart(ours, stock.call("frames", REQUEST)) for stock in stocks)
        for server in servers.values():
            _throughput(server, CLIENTS)

        report.heading("One request")
        report.note(f"The frames differ from stock's by at most {distance} of 255 levels.")
        measures = {OURS: partial(_latency_s, servers[OURS]), STOCK: partial(stocks[0].call, "seconds", REQUEST)}
        seconds = interleave(measures, session.rounds_or(7))
        report.figures(seconds, "s")
        report.ratio("speed against stock", seconds[STOCK], seconds[OURS], Target("at least", 1.5))

        report.heading(f"Throughput with {CLIENTS} clients and {CORES} denoisers, against {CORES} stock pipelines")
        measures = {name: partial(_throughput, server, REQUESTS) for name, server in servers.items()}
        rates = interleave(measures | {STOCK: partial(_stock_throughput, stocks)}, session.rounds_or(3))
        report.figures(rates, "a second")
        report.ratio(f"{OURS} / stock", rates[OURS], rates[STOCK], Target("at least", 1.5))
        report.ratio(f"{BATCHED} / stock", rates[BATCHED], rates[STOCK])
        report.ratio(f"{BATCHED} / {OURS}", rates[BATCHED], rates[OURS], Target("over", 1))


def _latency_s(server: Server) -> float:
    return drive(Endpoint(server.port, SYNC, REQUEST), 1, requests=1).latencies_s[0]


def _throughput(server: Server, requests: int) -> float:
    """Filling and emptying the pipeline count against us."""
    return drive(Endpoint(server.port, SYNC, REQUEST), CLIENTS, requests=requests).per_second


def _stock_throughput(stocks: Sequence[Remote]) -> float:
    """The sum of their own rates, so that none is charged for waiting on another. They have nothing to fill."""
    each = CLIENTS // len(stocks)
    for stock in stocks:
        stock.begin("seconds", REQUEST, each)
    return sum(each / stock.result() for stock in stocks)


@contextlib.contextmanager
def _on_cores(count: int) -> Iterator[None]:
    """For the processes started meanwhile. Otherwise our other stages would get cores that stock cannot use."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
