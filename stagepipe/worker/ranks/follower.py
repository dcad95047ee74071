"""Runs a rank above 0. It loads the stages that use ranks, and then does as rank 0 says."""

import gc
import os
import traceback
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import torch
import torch.distributed as dist
from msgspec import msgpack

from stagepipe.payload import packing
from stagepipe.payload.flat import Flat
from stagepipe.protocol.manifest import Manifest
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
from stagepipe.worker.stage_runner import StageRunner, build_stages


class Follower:
    """Carries out rank 0's messages in order."""

    def __init__(self, receive: Callable[[], bytes], send: Callable[[bytes], None], store: int) -> None:
        self._receive, self._send = receive, send
        pool = msgpack.decode(receive(), type=LoadRank).pool
        self._runner = StageRunner([bound for bound in build_stages(pool) if bound.stage.uses_ranks])
        self._ranks = self._runner.stages[0].stage.context.ranks
        self._buffer: torch.Tensor | None = None
        self._values: Flat = {}
        self._result: torch.Tensor | None = None
        group.join(self._ranks, store)

    def run_forever(self) -> NoReturn:
        try:
            self._attempt(self._runner.load)
            gc.collect()
            gc.freeze()
            gc.enable()
            with torch.inference_mode():
                while True:
                    self._obey(msgpack.decode(self._receive(), type=Order))
        except BaseException:  # noqa: BLE001 - an orderly exit would wait for the other ranks
            traceback.print_exc()
            os._exit(1)

    def _obey(self, order: Order) -> None:
        match order:
            case Reserve():
                self._attempt(partial(self._reserve, order.manifest))
            case Call():
                assert self._buffer is not None
                dist.broadcast(self._buffer, 0)
                self._attempt(partial(self._call, order))
            case EndCall():
                if order.send_result and self._result is not None:
                    dist.send(self._result, 0)
                self._buffer, self._values, self._result = None, {}, None
            case DropShared():
                self._ranks.shared.pop(order.key, None)
            case ReleaseRankMemory():
                torch.cuda.empty_cache()

    def _reserve(self, manifest: Manifest) -> None:
        self._buffer = group.empty_buffer(manifest.nbytes, self._ranks.device)
        self._values = packing.views(manifest, self._buffer)

    def _call(self, call: Call) -> Manifest | None:
        result = self._ranks.functions[call.function](self._values)
        if call.keep_as is not None:
            self._ranks.shared[call.keep_as] = result
        elif result is not None:
            manifest, self._result = group.pack({"result": result}, self._ranks.device)
            return manifest
        return None

    def _attempt(self, work: Callable[[], Manifest | None]) -> None:
        try:
            report = RankReport(result=work(), exchanges=group.count_exchanges(self._ranks))
        except Exception as error:
            if failures.breaks_the_device(error):
                raise
            report = RankReport(
                failure=failures.explain(error).removeprefix("out of memory: "),
                is_out_of_memory=failures.kind_of(error) == "out_of_memory",
                trace=traceback.format_exc().encode(errors="replace").decode(),
                exchanges=group.count_exchanges(self._ranks),
            )
        if report.is_out_of_memory:
            failures.free_memory()
        self._send(msgpack.encode(report))
