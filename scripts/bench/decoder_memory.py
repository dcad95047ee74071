"""The decoder's peak memory above idle for a long clip against a short one, beside stock decoding.

Idle is the peak of the smallest job. Each round has new processes, because an allocator keeps what it has once had.
"""

from collections.abc import Callable
from functools import partial

from scripts.bench.comparing import OURS, Target, in_turns
from scripts.bench.peers.stock import Request, stock_like
from scripts.bench.session import SMALLEST_JOB, STOCK, Session, peak_mb
from tests.support.server import Server

SIZE, SHORT, LONG = "256x256", 17, 161
MOST_GROWTH = 1.3


def run(session: Session) -> None:
    report = session.report
    measures = {OURS: _ours, STOCK: _stock}
    rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in measures}
    for name in in_turns(list(measures), session.rounds_or(1 if session.on_gpu else 3)):
        rounds[name].append(measures[name](session))
    report.heading(f"Peak above idle at {SIZE}")
    # Stock must fail the check, or the size is too small to show anything.
    for name, target in (OURS, Target("at most", MOST_GROWTH)), (STOCK, Target("over", MOST_GROWTH)):
        short, long = zip(*rounds[name], strict=True)
        report.figures({f"{name}, {SHORT} frames": short, f"{name}, {LONG} frames": long}, "MiB")
        report.ratio(f"{name}, {LONG} / {SHORT} frames", long, short, target)


def _ours(session: Session) -> tuple[float, float]:
    with session.server("demo") as server:
        return _above_idle(partial(_decoder_peak_mb, server))


def _stock(session: Session) -> tuple[float, float]:
    with stock_like(session.plan("demo")) as stock:
        return _above_idle(partial(stock.call, "decoding_peak_mb"))


def _decoder_peak_mb(server: Server, request: Request) -> float:
    """With the MP4 encoder, which runs in the same process."""
    server.generate(**request, output_format="mp4")
    return peak_mb(server, "decoder")


def _above_idle(peak_of: Callable[[Request], float]) -> tuple[float, float]:
    idle = peak_of(SMALLEST_JOB)
    short, long = (peak_of({**SMALLEST_JOB, "size": SIZE, "num_frames": frames}) for frames in (SHORT, LONG))
    return short - idle, long - idle
