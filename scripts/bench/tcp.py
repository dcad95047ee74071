"""A hand-off through the tcp connector on loopback, beside a bare ZeroMQ socket with the same encryption."""

import contextlib
from functools import partial

from scripts.bench import carriers
from scripts.bench.comparing import OURS, Target, interleave
from scripts.bench.handoff import MOST_MEMCPYS, median_s
from scripts.bench.remote import remote
from scripts.bench.session import Session
from stagepipe.transport.connection import PIECE_BYTES


def run(session: Session) -> None:
    report, largest = session.report, max(MOST_MEMCPYS) * 10**6
    frames = {"ZeroMQ, one frame": largest, "ZeroMQ, in frames of our size": PIECE_BYTES}
    factories = {OURS: partial(carriers.Ours, "tcp", largest)}
    factories |= {name: partial(carriers.BareSocket, size) for name, size in frames.items()}
    with contextlib.ExitStack() as stack:
        producers = {name: stack.enter_context(remote(one, session.device)) for name, one in factories.items()}
        for megabytes in MOST_MEMCPYS:
            report.heading(f"Hand off {megabytes} MB over TCP")
            measures = {name: partial(median_s, producer, megabytes) for name, producer in producers.items()}
            seconds = interleave(measures, session.rounds_or(5))
            report.figures(seconds, "ms", 1000)
            for peer in frames:
                report.ratio(f"speed against {peer}", seconds[peer], seconds[OURS], Target("at least", 0.8))
