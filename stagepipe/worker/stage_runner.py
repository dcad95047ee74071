"""Runs the step loop over one or more stages in one process. Workers and inline runs both use it."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from stagepipe import schema
from stagepipe.errors import PayloadError
from stagepipe.payload.flat import Flat, flatten, map_tensors, unflatten
from stagepipe.payload.types import OmniPayload, PayloadMeta
from stagepipe.protocol.caching import CacheRules
from stagepipe.protocol.connectors import CONNECTORS
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.protocol.rules import PoolFacts, SizeRule, StageFacts
from stagepipe.protocol.to_worker import PoolSettings
from stagepipe.stages.base import Job, Stage, StageContext
from stagepipe.stages.model_files import ModelFiles
from stagepipe.stages.ranks import Ranks
from stagepipe.stages.registry import find_stage
from stagepipe.worker.device import select

_MUST_BE_FINITE = ("latent", "image_latent", "embed", "hidden_states", "media", "action")
_REVISED = "revised_prompt"
_REVISED_IN_STATE = ".revised_prompt"
"""No field of a state can have this name."""


@dataclass(frozen=True)
class BoundStage:
    """Holds a stage with its name in the config and its pool's settings."""

    name: str
    stage: Stage
    pool: PoolSettings


@dataclass(frozen=True)
class ResumePoint:
    """Marks a point from which a job can go on: a stage's input (step 0), or its state after `step` steps."""

    stage_index: int
    step: int
    values: Flat


@dataclass(frozen=True)
class StepResult:
    """Describes a step that has just been taken."""

    stage_index: int
    step: int
    steps: int
    state: Any
    output: Flat | None
    """What the step produced. From the last stage, this is the runner's output."""
    last: bool
    """The stage has nothing more to do for this job."""


@dataclass(frozen=True)
class PendingStep:
    """Describes a step that is about to be taken, by a stage that can batch."""

    stage_index: int
    job: Job
    state: Any
    index: int


def build_stages(pool: PoolSettings, ranks: Ranks | None = None) -> list[BoundStage]:
    """Construct a pool's stages, without weights. Raises FieldError for a setting that they cannot have."""
    sys.path.extend(path for path in pool.import_paths if path not in sys.path)
    classes = [find_stage(name) for name in pool.uses]
    known = [field for cls in classes for field in cls.Options.__struct_encode_fields__]
    for key in pool.options.keys() - known:
        raise schema.FieldError(("options", key), f"unknown key; {schema.suggest(key, dict.fromkeys(known))}")
    options = []
    for name, cls in zip(pool.uses, classes, strict=True):
        own = {key: value for key, value in pool.options.items() if key in cls.Options.__struct_encode_fields__}
        options.append(schema.parse(cls.Options, pool.fitted_options.get(name, {}) | own, ("options",)))
    if pool.max_batch > 1 and not any(map(_can_batch, classes)):
        raise schema.FieldError(("max_batch",), f"{' + '.join(pool.uses)} cannot batch jobs; leave it out")
    if pool.ranks > 1 and not any(cls.uses_ranks for cls in classes):
        raise schema.FieldError(("parallel",), f"{' + '.join(pool.uses)} cannot use several ranks; leave it out")
    if pool.ranks > 1 and pool.max_batch > 1:
        raise schema.FieldError(("max_batch",), "cannot be used with `parallel`, whose ranks share one job's passes")
    ranks = ranks or Ranks(pool.parallel, pool.rank, pool.device)
    model, device = ModelFiles(pool.model, pool.revision, pool.weights, pool.pipeline), torch.device(pool.device)
    folders = tuple(map(Path, pool.import_paths[:2]))
    context = StageContext(
        model, device, pool.dtype, pool.numerics, None, max_batch=pool.max_batch, search_folders=folders
    )
    context = replace(context, ranks=ranks, adapters=pool.adapters, merged_adapters=pool.merged_adapters)
    return [
        BoundStage(name, cls(replace(context, options=own_options, published={}, uses=name)), pool)
        for name, cls, own_options in zip(pool.uses, classes, options, strict=True)
    ]


def _slot_bytes(pool: PoolSettings, output_size: SizeRule) -> int:
    """A size that was set with plain latents in mind must not fail a tape. On the host, unused room costs nothing."""
    largest = output_size.largest(pool.limits)
    if output_size.is_generous and not any(CONNECTORS[name].on_gpu for name in pool.output_connectors):
        return max(largest, pool.max_output_bytes or 0)
    return pool.max_output_bytes or largest


def describe(bound_stages: Sequence[BoundStage]) -> PoolFacts:
    stages, pool = [bound.stage for bound in bound_stages], bound_stages[0].pool
    output_size = stages[-1].output_size()
    return PoolFacts(
        rules=next(filter(None, (stage.rules() for stage in stages)), None),
        output_size=output_size,
        slot_bytes=_slot_bytes(pool, output_size),
        streams=any(stage.streams for stage in stages),
        can_checkpoint=any(map(StageRunner(bound_stages).can_save, range(len(stages)))),
        cache=_cache_rules(stages),
        only_if=stages[0].only_if if len({stage.only_if for stage in stages}) == 1 else None,
        offers={field: values for stage in stages for field, values in stage.offers().items()},
        time_share=sum(stage.time_share for stage in stages),
        weights=tuple(identity for stage in stages for identity in stage.identities()),
        commit=stages[0].context.model.commit,
        arguments={name: rule for stage in stages for name, rule in stage.arguments.items()},
        stages=tuple(StageFacts(stage.role, stage.allows_previews, stage.only_if) for stage in stages),
    )


class StageRunner:
    """Loads a row of stages, and takes jobs through them a step at a time."""

    def __init__(self, stages: Sequence[BoundStage]) -> None:
        self.stages = stages

    @property
    def state_fields(self) -> str:
        states = (bound.stage.State for bound in self.stages)
        return ";".join(",".join(sorted(state.__struct_fields__)) if state else "" for state in states)

    def download(self) -> None:
        for bound in self.stages:
            bound.stage.download()

    def load(self) -> None:
        torch.backends.cudnn.benchmark = False  # It picks kernels by timing, so results would vary from run to run.
        for bound in self.stages:
            _apply_threads_and_device(bound)
            bound.stage.context.ranks.start()
            bound.stage.load()

    def warm_up(self, request: ResolvedRequest) -> dict[str, Any]:
        """Returns what the stages publish."""
        published: dict[str, Any] = {}
        for bound in self.stages:
            _apply_threads_and_device(bound)
            with torch.inference_mode():
                bound.stage.warm_up(Job("warm-up", request, warm_up=True))
                published |= bound.stage.publish()
        self.set_published(published)
        return published

    def set_published(self, published: dict[str, Any]) -> None:
        for bound in self.stages:
            bound.stage.context.published.update(published)

    def preview(self, jobs: Sequence[Job], result: StepResult) -> torch.Tensor | None:
        if result.last:
            return None  # Its scratch is gone, and the real thing is on its way.
        with torch.inference_mode():
            return self.stages[result.stage_index].stage.preview(jobs[result.stage_index], result.state)

    def resume_point_after(self, jobs: Sequence[Job], result: StepResult) -> ResumePoint:
        """From which a stage that has more steps to take can go on."""
        revised = jobs[result.stage_index].revised_prompt
        values = flatten(result.state) | ({} if revised is None else {_REVISED_IN_STATE: revised})
        return ResumePoint(result.stage_index, result.step, values)

    def counts_as_inference_step(self, result: StepResult) -> bool:
        stage = self.stages[result.stage_index].stage
        return (
            stage.State is not None and result.state is not None and (stage.role == "denoiser" or not stage.ends_early)
        )

    def jobs_per_stage(self, job: Job) -> list[Job]:
        """The job for each stage: one list of warnings, but scratch of its own."""
        return [replace(job, scratch={}) for _ in self.stages]

    def run(self, jobs: Sequence[Job], start: ResumePoint) -> Iterator[StepResult]:
        """Take one input through the stages from `start` on, pausing after every step."""
        return (result for result in self.iter_steps(jobs, start) if isinstance(result, StepResult))

    def batch(self, pending: Sequence[PendingStep]) -> None:
        for at in dict.fromkeys(step.stage_index for step in pending):
            _apply_threads_and_device(self.stages[at])
            with torch.inference_mode():
                self.stages[at].stage.batch(
                    [(step.job, step.state, step.index) for step in pending if step.stage_index == at]
                )

    def iter_steps(self, jobs: Sequence[Job], start: ResumePoint) -> Iterator[StepResult | PendingStep]:
        """As `run`, but also pausing before every step that can be shared with other jobs."""
        at, job = start.stage_index, jobs[start.stage_index]
        bound = self.stages[at]
        stage = bound.stage
        is_done = job.request.modality == "text" and _REVISED in start.values
        if is_done or (stage.only_if and not job.request.value_of(stage.only_if)):
            yield from self._skip_stage(jobs, start)
            return
        _apply_threads_and_device(bound)
        with torch.inference_mode():
            state, is_last_input = self._begin(at, job, start)
        steps = stage.count_steps(job)
        is_batched = bound.pool.max_batch > 1 and _can_batch(type(stage)) and not self.follows_a_stream(at + 1)
        for index in itertools.count(start.step) if stage.ends_early else range(start.step, steps):
            if is_batched:
                yield PendingStep(at, job, state, index)
            _apply_threads_and_device(bound)
            with torch.inference_mode():
                payload = stage.step(job, state, index)
                if stage.ends_early:  # Its bound may have changed with what the step has shown.
                    steps = stage.count_steps(job) if payload is None else index + 1
                last = is_last_input and index == steps - 1
                output = self._check_output(bound, job, payload, index == steps - 1, last)
            if last:
                job.scratch.clear()
            yield StepResult(at, index + 1, steps, state, output, last)
            if output is not None and at + 1 < len(self.stages):
                yield from self.iter_steps(jobs, ResumePoint(at + 1, 0, output))
            if index == steps - 1:
                return

    def _skip_stage(self, jobs: Sequence[Job], start: ResumePoint) -> Iterator[StepResult | PendingStep]:
        if start.stage_index + 1 < len(self.stages):
            yield from self.iter_steps(jobs, replace(start, stage_index=start.stage_index + 1))
        else:
            yield StepResult(start.stage_index, 1, 1, None, start.values, start.values["meta.last_chunk"])

    def follows_a_stream(self, at: int) -> bool:
        return any(earlier.stage.streams for earlier in self.stages[:at])

    def can_save(self, at: int) -> bool:
        return self.stages[at].stage.State is not None and not self.follows_a_stream(at + 1)

    def fraction_done(self, result: StepResult) -> float | None:
        """None for a stage that is fed chunks, since it cannot know how many will come."""
        if self.follows_a_stream(result.stage_index):
            return None
        shares = [bound.stage.time_share for bound in self.stages]
        return (sum(shares[: result.stage_index]) + shares[result.stage_index] * result.step / result.steps) / sum(
            shares
        )

    def _begin(self, at: int, job: Job, start: ResumePoint) -> tuple[Any, bool]:
        bound = self.stages[at]
        stage = bound.stage
        # Dense, as a connector would deliver it: kernels round differently on other layouts.
        values = map_tensors(start.values, lambda tensor: tensor.to(stage.context.device).contiguous())
        if (revised := values.pop(_REVISED_IN_STATE, values.get(_REVISED))) is not None:
            job.revised_prompt, job.request = revised, msgspec.structs.replace(job.request, prompt=revised)
        values = stage.migrate_checkpoint(job, values, start.step)
        if start.step:
            assert stage.State is not None
            return unflatten(values, stage.State), True
        try:
            payload = unflatten(values, stage.Input)
        except PayloadError as error:
            edge = (
                f"{self.stages[at - 1].name} -> {bound.name}" if at else f"{bound.pool.previous} -> {bound.pool.name}"
            )
            raise PayloadError(f"on the edge {edge}: {error}") from None
        return stage.start(job, payload), payload.meta.last_chunk

    def _check_output(
        self, bound: BoundStage, job: Job, payload: object, is_last_step: bool, last: bool
    ) -> Flat | None:
        if payload is None and not last:
            return None
        if not isinstance(payload, OmniPayload):
            raise PayloadError(f"{bound.name} must return an OmniPayload, got {type(payload).__name__}")
        if not (is_last_step or bound.stage.streams):
            raise PayloadError(f"{bound.name} returned a payload before its last step, but does not set `streams`")
        if payload.revised_prompt is not None:
            if not job.request.enhance_prompt:  # The prompt cache would give later stages the original's entries.
                raise PayloadError(f"{bound.name} revised the prompt of a job that does not set enhance_prompt")
            job.revised_prompt = payload.revised_prompt
        stamp = PayloadMeta(chunk_index=job.chunks_made, last_chunk=last)
        job.chunks_made += 1
        try:
            flat = flatten(
                msgspec.structs.replace(payload, request_id=job.id, meta=stamp, revised_prompt=job.revised_prompt)
            )
        except PayloadError as error:
            edge = f"{bound.name} -> {self._after(bound)}"
            raise PayloadError(f"on the edge {edge}: {error}") from None
        for key, value in flat.items():
            if key.partition(".")[0] in _MUST_BE_FINITE and not _is_finite(value):
                raise FloatingPointError(f"{bound.name} produced NaN or infinity in '{key}'")
        return flat

    def _after(self, bound: BoundStage) -> str:
        following = self.stages.index(bound) + 1
        return self.stages[following].name if following < len(self.stages) else bound.pool.next or "the output file"


def _can_batch(stage: type[Stage]) -> bool:
    return stage.batch is not Stage.batch


def _cache_rules(stages: Sequence[Stage]) -> CacheRules | None:
    rules = [its_rules for stage in stages if (its_rules := stage.cache_rules())]
    if len(stages) == 1 or not rules:
        return next(iter(rules), None)
    return CacheRules(entries={name: entry for its_rules in rules for name, entry in its_rules.entries.items()})


def _apply_threads_and_device(bound: BoundStage) -> None:
    """Sets the stage's thread count and CUDA device, which differ only when several pools run inline."""
    if torch.get_num_threads() != bound.pool.threads:
        torch.set_num_threads(bound.pool.threads)
    select(bound.stage.context.device)


def _is_finite(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.dtype.itemsize == 1:
        return True
    return bool(value.isfinite().all())
