"""A tensor's hand-off between two processes, beside one memcpy of it, Ray's object store and torch.multiprocessing.

It runs from the producer holding a new tensor on the device, until it hears that the consumer has one there and has
read a byte of every page.
"""

import contextlib
from functools import partial

from scripts.bench import carriers
from scripts.bench.comparing import OURS, Target, interleave
from scripts.bench.remote import Remote, remote
from scripts.bench.session import Session

MEMCPY, RAY, TORCH = "memcpy", "Ray object store", "torch.multiprocessing"
MOST_MEMCPYS = {8: 4.0, 97: 1.3}
"""Megabytes, and the most that a hand-off may cost on a CPU."""


def run(session: Session) -> None:
    report, slot_bytes = session.report, max(MOST_MEMCPYS) * 10**6
    connectors = ["cuda_ipc", "shm"] if session.on_gpu else ["shm"]
    ours = {f"{OURS} {name}": partial(carriers.Ours, name, slot_bytes) for name in connectors}
    peers = {RAY: carriers.RayObjectStore} if session.can_run(RAY, "ray") else {}
    peers |= {TORCH: carriers.TorchPipe} if session.with_peers else {}
    with contextlib.ExitStack() as stack:
        factories = {MEMCPY: carriers.Memcpy} | ours | peers
        producers = {name: stack.enter_context(remote(one, session.device)) for name, one in factories.items()}
        for name, producer in list(producers.items()):
            try:
                median_s(producer, max(MOST_MEMCPYS))  # Maps the pages of its shared memory.
            except AssertionError as error:
                if not session.on_gpu:
                    raise
                report.skip(name, str(error).splitlines()[-1])  # Some containers forbid CUDA IPC.
                del producers[name]

        best = next(name for name in ours if name in producers)
        for megabytes, most in MOST_MEMCPYS.items():
            report.heading(f"Hand off {megabytes} MB")
            measures = {name: partial(median_s, producer, megabytes) for name, producer in producers.items()}
            seconds = interleave(measures, session.rounds_or(5))
            report.figures(seconds, "ms", 1000)
            near_memcpy = None if session.on_gpu else Target("at most", most)
            report.ratio(f"{best} / {MEMCPY}", seconds[best], seconds[MEMCPY], near_memcpy)
            for peer in filter(seconds.get, peers):
                report.ratio(f"speed against {peer}", seconds[peer], seconds[best], Target("over", 1))


def median_s(producer: Remote, megabytes: int) -> float:
    with producer.tree.resumed():
        return producer.call("median_s", megabytes * 10**6)
