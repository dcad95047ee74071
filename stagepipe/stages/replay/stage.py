"""Holds what the three replay stages share: the checkpoint, the models, and the way to begin a turn."""

import dataclasses
import logging
from functools import partial
from typing import Any, ClassVar

import msgspec
import torch

from stagepipe import logs
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages.base import Job, Stage, StageContext
from stagepipe.stages.replay import codec
from stagepipe.stages.replay.checkpoint import PipelineCheckpoint
from stagepipe.stages.replay.dry_run import DryTurn, dry_run
from stagepipe.stages.replay.models import PoolModels
from stagepipe.stages.replay.pipelines import PipelineFactory
from stagepipe.stages.replay.tape import Tape
from stagepipe.stages.replay.turn import ModelCall, Owner, SuspendedCall, Turn, TurnOver

logger = logging.getLogger(__name__)

TAPE_SIZE = SizeRule(fixed=2**29, per_pixel=64, per_pixel_and_frame=16, per_second=2**20, is_generous=True)
"""No config file says how large a tape gets. This is generous, and a slot takes only the memory that is written."""
_LONG_PROMPT = "word " * 512


class JobPool:
    """Computes one job's calls in one pool. As it is here, it leaves every call of another pool to that pool."""

    def __init__(self, stage: "ReplayStage", job: Job) -> None:
        self.owner = stage.owner
        self.device = torch.device("cpu") if stage.context.is_counting else stage.context.device
        self.dtype = stage.models.dtype
        self._models = stage.models
        # The job's scratch holds the turn. If the turn held the job, a cancelled one would never be freed.
        self.job = dataclasses.replace(job, scratch={})

    def compute(self, call: ModelCall, place_in_step: int) -> Any:
        if call.owner != self.owner:
            raise TurnOver
        return self._models.call(call)

    def for_tape(self, call: ModelCall, result: Any) -> codec.Encoded:
        return codec.encode(result)


class ReplayStage(Stage):
    """Takes one pool's turn at a pipeline."""

    owner: ClassVar[Owner]

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self.checkpoint = PipelineCheckpoint(context)
        self.models = PoolModels(context, self.checkpoint, self.owner)

    def output_size(self) -> SizeRule:
        is_clip = self.checkpoint.main.modality == "video"
        return TAPE_SIZE if is_clip else msgspec.structs.replace(TAPE_SIZE, per_pixel_and_frame=0)

    def components(self) -> tuple[str, ...]:
        """Every pool needs the tokenizers and the like to build the pipeline."""
        return *self.models.own, *(name for name in self.checkpoint.classes if name not in self.checkpoint.models)

    def weight_bytes(self) -> int:
        return self.models.weight_bytes()

    def load(self) -> None:
        if self.context.is_counting:
            self.context.model.download([name for name in self.checkpoint.classes if "processor" in name])
        self.models.load(self.prepare)
        self.pipelines = PipelineFactory(self.context, self.checkpoint, self.models.models)

    def prepare(self, name: str, model: Any) -> None:
        """Gets each of the pool's own models while it is on the host."""

    def pool_for(self, job: Job) -> JobPool:
        return JobPool(self, job)

    def warm_up(self, job: Job) -> None:
        """The job that crosses all pools at the start is the real trial, so one that fails here only goes unwarmed."""
        try:
            self.run_dry(job)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            logger.info("the first job will warm this worker up, since a dry run failed: %r", error)

    def run_dry(self, job: Job) -> None:
        pool = self.pool_for(job)
        self.models.begin_job([])
        dry_run(job, DryTurn(pool, self.models, partial(pool.compute, place_in_step=0)), self.pipelines)

    def trace(self, job: Job) -> None:
        job = dataclasses.replace(job, request=job.request.with_values({"prompt": _LONG_PROMPT}))
        with logs.muted():
            dry_run(job, DryTurn(JobPool(self, job), self.models, None), self.pipelines)

    def begin_turn(self, pool: JobPool, tape: Tape) -> SuspendedCall:
        self.models.begin_job(tape.buffers)
        return SuspendedCall(Turn(pool, tape, pool.job.request.seed), partial(self.pipelines.call, pool.job))
