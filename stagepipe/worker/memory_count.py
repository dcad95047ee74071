"""Counts the GPU memory that each stage needs, from the model's config files alone.

The front process imports no torch, so it runs this module as a program: `python -m ... QUESTION_FILE ANSWER_FILE`.
"""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stagepipe.admission.resolver import Admission
from stagepipe.protocol.memory import Footprint, Measure, PoolCount, StageCount
from stagepipe.protocol.request import ResolvedRequest, Settings
from stagepipe.protocol.rules import SizeRule
from stagepipe.protocol.to_worker import PoolSettings
from stagepipe.schema import FieldError
from stagepipe.stages.base import Job, Stage
from stagepipe.worker.memory_trace import tracing
from stagepipe.worker.stage_runner import build_stages, describe

logger = logging.getLogger(__name__)


def count_pools(pools: Sequence[PoolSettings], defaults: Settings) -> dict[str, PoolCount]:
    """Counts them as they would run on a GPU. The count is exact for the default shape, and a line through it."""
    pools = [replace(pool, device="meta", rank=None) for pool in pools]
    facts = {pool.name: describe(build_stages(pool)) for pool in pools}
    job = Admission(facts, defaults, pools[0].limits, lambda wanted: ()).heaviest_default_job
    return {
        pool.name: PoolCount(facts[pool.name], tuple(_count_stage(pool, index, job) for index in range(len(pool.uses))))
        for pool in pools
    }


def traced_peak(stage: Stage, request: ResolvedRequest) -> int:
    """The most bytes that a loaded stage holds beside its weights."""
    with tracing() as live_bytes:
        stage.trace(Job("trace", request, warm_up=True))
    return live_bytes.peak


def _count_stage(pool: PoolSettings, index: int, job: ResolvedRequest) -> StageCount:
    uses, stage = pool.uses[index], build_stages(pool)[index].stage
    plain = Footprint(stage.weight_bytes(), _working_memory(stage, job))
    measures: list[tuple[Measure, Footprint]] = []
    for measure in stage.memory_measures():
        if not pool.options.keys().isdisjoint(measure.options):
            continue  # The user's own setting wins.
        try:
            changed = build_stages(replace(pool, fitted_options={uses: measure.options}))[index].stage
        except FieldError:
            continue  # It does not go with the user's other options.
        # A measure saves either weights or working memory, and only the second takes another trace.
        if (weight_bytes := changed.weight_bytes()) < plain.weight_bytes:
            measures.append((measure, Footprint(weight_bytes, plain.working)))
        elif measure.order is None and (working := _working_memory(changed, job)):
            measures.append((measure, Footprint(weight_bytes, working)))
    return StageCount(uses=uses, is_on_every_rank=stage.uses_ranks, footprint=plain, measures=tuple(measures))


def _working_memory(stage: Stage, job: ResolvedRequest) -> SizeRule | None:
    """With fused attention it grows in step with pixels and frames, so three shapes settle it."""
    if type(stage).trace is Stage.trace:
        return None
    try:
        stage.load()
        peak = traced_peak(stage, job)
        if not (pixels := job.width * job.height):
            return SizeRule(fixed=peak)
        per_pixel = (traced_peak(stage, replace(job, height=2 * job.height)) - peak) / pixels
        per_frame = 0.0
        if more := job.num_frames - 1:
            per_frame = (traced_peak(stage, replace(job, num_frames=job.num_frames + more)) - peak) / (pixels * more)
    except Exception:
        logger.debug("%s cannot be traced", type(stage).__name__, exc_info=True)
        return None
    return SizeRule(
        fixed=round(peak - per_pixel * pixels),
        per_pixel=per_pixel - per_frame * job.num_frames,
        per_pixel_and_frame=per_frame,
    )


def main(question: Path, answer: Path) -> None:
    pools, defaults = msgspec.msgpack.decode(question.read_bytes(), type=tuple[list[PoolSettings], Settings])
    answer.write_bytes(msgspec.msgpack.encode(count_pools(pools, defaults)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
