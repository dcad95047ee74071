"""Counts each stage of a preset's default job. Stock is `numerics: reference`, which runs Diffusers' own code."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from scripts.ledger.cards import Card
from scripts.ledger.counting import Work, count
from stagepipe.config.devices import planned_cards
from stagepipe.config.plan import load_plan
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.stages.base import Job, Stage
from stagepipe.stages.replay.denoiser import ReplayDenoiser
from stagepipe.stages.replay.stage import ReplayStage
from stagepipe.stages.wan.denoiser import WanDenoiser
from stagepipe.worker.stage_runner import build_stages, describe
from tests.support.real_shapes import MODELS, write_configs

_TRACED_CHUNKS = 3


@dataclass(frozen=True)
class Entry:
    """One stage's work on one job."""

    work: Work
    units: int
    """The job's passes in a denoiser, its frames in a decoder, and otherwise 1."""
    is_compiled: bool

    def seconds(self, card: Card) -> float:
        return card.seconds(self.work, self.is_compiled)


def count_job(
    preset: str,
    model: str,
    numerics: str,
    settings: dict[str, object] | None = None,
    roles: tuple[str, ...] = ("encoder", "denoiser", "decoder"),
) -> tuple[ResolvedRequest, dict[str, Entry]]:
    """The default job, and the entry of each role."""
    with tempfile.TemporaryDirectory() as folder:
        write_configs(Path(folder), MODELS[model])
        plan = load_plan(preset, folder, {"numerics": numerics, **(settings or {})}, cards=planned_cards(1, None))
        pools = {pool.name: build_stages(replace(pool.settings, device="meta")) for pool in plan.pools}
        admission = plan.admission({name: describe(stages) for name, stages in pools.items()})
        request = replace(admission.heaviest_default_job, num_inference_steps=admission.default_job.num_inference_steps)
        stages = {bound.stage.role: bound.stage for pool in pools.values() for bound in pool}
        return request, {role: _entry(stages[role], request) for role in roles}


def _entry(stage: Stage, request: ResolvedRequest) -> Entry:
    def traced(request: ResolvedRequest) -> Work:
        return count(partial(stage.trace, Job("ledger", request, warm_up=True)))

    stage.load()
    if isinstance(stage, ReplayStage) and stage.role != "encoder":
        traced(request)  # The first trace also runs the earlier stages' models, to learn the shapes of their results.
    if isinstance(stage, ReplayDenoiser):  # To count memory it would trace only a few of the blocks.
        stage.models._twins = {name: stage.models.components[name].without_values().eval() for name in stage.denoising}
    work, branches = traced(request), 1 + request.is_guided
    if stage.role == "denoiser":  # Wan's own loop traces a step, and any other a pass.
        passes = request.num_inference_steps * branches
        times = request.num_inference_steps if isinstance(stage, WanDenoiser) else passes
        return Entry(Work().plus(work, times), passes, stage.context.numerics == "fast")
    if stage.role == "encoder":
        return Entry(work, 1, False)
    if stage.streams:  # Its trace ends after three chunks, and each later one is like the third.
        chunks = stage.count_steps(Job("ledger", request))
        shorter = replace(request, num_frames=1 + (request.num_frames - 1) // (chunks - 1))
        work = work.plus(work.plus(traced(shorter), -1), chunks - _TRACED_CHUNKS)
    return Entry(work, request.num_frames, False)
