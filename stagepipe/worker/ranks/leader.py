"""Runs rank 0, which starts the followers, takes them through each call, and ends the replica if one is lost."""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NoReturn

import torch
import torch.distributed as dist
from msgspec import msgpack
from msgspec.structs import replace

from stagepipe.config.devices import span
from stagepipe.errors import StartupError
from stagepipe.payload import packing
from stagepipe.payload.flat import Flat
from stagepipe.protocol.to_worker import PoolSettings
from stagepipe.schema import FieldError
from stagepipe.stages.ranks import Ranks
from stagepipe.worker import failures
from stagepipe.worker.ranks import group
from stagepipe.worker.ranks.messages import (
    Call,
    DropShared,
    EndCall,
    LoadRank,
    Order,
    RankReport,
    ReleaseRankMemory,
    Reserve,
)

logger = logging.getLogger(__name__)

_CATCH_UP_S = 10.0
"""If the other ranks have not reported this long after one failed in a split pass, they are taken for deadlocked."""


class _FollowerProcess:
    """Holds one follower's process and socket."""

    def __init__(self, rank: int, store: int) -> None:
        self.rank = rank
        self.reports: SimpleQueue[RankReport] = SimpleQueue()
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = theirs.fileno(), store
            command = [sys.executable, "-P", "-m", "stagepipe.worker.ranks", *map(str, descriptors)]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors)
        self.connection = Connection(ours.detach())


class Leader(Ranks):
    """Gives a stage on rank 0 the means to call the other ranks."""

    def __init__(self, pool: PoolSettings) -> None:
        super().__init__(pool.parallel, 0, pool.device)
        self._pool = pool
        self._followers: list[_FollowerProcess] = []
        self._orders: SimpleQueue[Order] = SimpleQueue()  # A finalizer may add to it at any point, in any thread.
        self._is_loaded = False
        self._keys: set[int] = set()
        self._split_pass: threading.Event | None = None
        """While ranks may wait for each other. It is set when all have reported."""

    def start(self) -> None:
        if self._followers:
            return
        devices = span(self._pool.device, self._pool.ranks)
        if self.device.type == "cuda" and self.device.index + len(devices) > torch.cuda.device_count():
            found = f"torch sees {torch.cuda.device_count()} GPUs"
            raise FieldError(("parallel",), f"needs {', '.join(devices)}, but {found}")
        self._store = tempfile.TemporaryFile()  # noqa: SIM115
        self._followers = [_FollowerProcess(rank, self._store.fileno()) for rank in range(1, len(devices))]
        for follower in self._followers:
            threading.Thread(target=self._listen, args=[follower], name=f"rank-{follower.rank}", daemon=True).start()
            load = LoadRank(replace(self._pool, rank=follower.rank, device=devices[follower.rank]))
            follower.connection.send_bytes(msgpack.encode(load))
        threading.Thread(target=self._send_orders, name="orders", daemon=True).start()
        group.join(self, self._store.fileno())

    def share(self, original: object, function: str, describe: Callable[[], Flat]) -> int:
        if (key := id(original)) not in self._keys:
            try:
                self._call(Call(function, keep_as=key), describe(), lambda: None)
            except Exception:
                self._orders.put(DropShared(key))
                raise
            self._keys.add(key)
            weakref.finalize(original, self._forget, key)
        return key

    def run(self, function: str, values: Flat, own_part: Callable[[], torch.Tensor]) -> list[torch.Tensor]:
        return self._call(Call(function), values, own_part)

    def release_memory(self) -> None:
        """Any thread may call it. Each follower does so after the order in hand."""
        self._orders.put(ReleaseRankMemory())

    def _forget(self, key: int) -> None:
        self._keys.remove(key)
        self._orders.put(DropShared(key))

    def _call(self, call: Call, values: Flat, own_part: Callable[[], torch.Tensor | None]) -> list[torch.Tensor]:
        self._await_loading()
        manifest, buffer = group.pack(values, self.device)
        try:
            self._orders.put(Reserve(manifest))
            _raise_any(self._reports())
            own, reports = self._compute(call, buffer, own_part)
            results = [(rank, report.result) for rank, report in reports.items() if report.result]
            buffers = {rank: group.empty_buffer(result.nbytes, self.device) for rank, result in results}
        except Exception:
            self._orders.put(EndCall(send_result=False))
            raise
        self._orders.put(EndCall(send_result=True))
        with self._exit_on_error("collecting results"):
            for rank, target in buffers.items():
                dist.recv(target, rank)
        theirs = [packing.views(result, buffers[rank])["result"] for rank, result in results]
        return theirs if own is None else [own, *theirs]

    def _compute(
        self, call: Call, buffer: torch.Tensor, own_part: Callable[[], torch.Tensor | None]
    ) -> tuple[torch.Tensor | None, dict[int, RankReport]]:
        self._split_pass = threading.Event() if self.parallel.ulysses > 1 else None
        self._orders.put(call)
        with self._exit_on_error("sending values"):
            dist.broadcast(buffer, 0)
        try:
            own = own_part()
        except Exception as error:
            self._start_failure_watchdog(0, failures.explain(error))
            self._reports_in_step()
            raise
        reports = self._reports_in_step()
        _raise_any(reports)
        return own, reports

    def _await_loading(self) -> None:
        if not self._is_loaded:
            for rank, report in self._reports().items():
                if report.failure:
                    raise StartupError(f"rank {rank} could not load: {report.failure}")
            self._is_loaded = True

    def _reports(self) -> dict[int, RankReport]:
        return {follower.rank: follower.reports.get() for follower in self._followers}

    def _reports_in_step(self) -> dict[int, RankReport]:
        reports = self._reports()
        if self._split_pass:
            self._split_pass.set()
            counts = [group.count_exchanges(self), *(report.exchanges for report in reports.values())]
            if any(count != counts[rank - rank % self.parallel.ulysses] for rank, count in enumerate(counts)):
                causes = "; ".join(report.failure for report in reports.values() if report.failure)
                self._end(f"the ranks stopped at different points of a pass: {causes or 'rank 0 failed'}")
        return reports

    def _start_failure_watchdog(self, rank: int, cause: str) -> None:
        def watch(reported: threading.Event) -> None:
            if not reported.wait(_CATCH_UP_S):
                self._end(f"rank {rank} failed, and the others are left waiting for it: {cause}")

        if self._split_pass:
            threading.Thread(target=watch, args=[self._split_pass], daemon=True).start()

    def _listen(self, follower: _FollowerProcess) -> NoReturn:
        with suppress(EOFError, OSError):
            while True:
                report = msgpack.decode(follower.connection.recv_bytes(), type=RankReport)
                if report.failure:
                    self._start_failure_watchdog(follower.rank, report.failure)
                follower.reports.put(report)
        self._end(f"rank {follower.rank} ended with status {follower.process.wait()}")

    def _send_orders(self) -> NoReturn:
        while True:
            order = msgpack.encode(self._orders.get())
            for follower in self._followers:
                with suppress(OSError):  # Its listener ends the replica.
                    follower.connection.send_bytes(order)

    @contextmanager
    def _exit_on_error(self, activity: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._end(f"{activity} failed: {failures.explain(error)}")

    def _end(self, reason: str) -> NoReturn:
        """To the front process it is one worker's crash. The compute thread may be stuck, so nothing is raised."""
        logger.error("%s; all %d ranks stop", reason, self.parallel.ranks)
        for follower in self._followers:
            follower.process.kill()
        os._exit(1)


def _raise_any(reports: dict[int, RankReport]) -> None:
    for rank, report in reports.items():
        if report.failure:
            logger.debug("rank %d: %s", rank, report.trace)
            raise (MemoryError if report.is_out_of_memory else RuntimeError)(f"on rank {rank}: {report.failure}")
