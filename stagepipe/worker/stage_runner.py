"""The step loop over one or more stages in one process. Workers and inline runs both use it."""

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
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.protocol.rules import PoolFacts
from stagepipe.protocol.to_worker import PoolSettings
from stagepipe.stages.base import Job, Stage, StageContext
from stagepipe.stages.model_files import ModelFiles
from stagepipe.stages.registry import find_stage
from stagepipe.worker.device import select
from stagepipe.worker.ranks.leader import ranks_for

_MUST_BE_FINITE = ("latent", "image_latent", "embed", "hidden_states", "media", "action")
_REVISED = "revised_prompt"
_REVISED_IN_STATE = ".revised_prompt"
"""No field of a state can have this name."""


@dataclass(frozen=True)
class Link:
    name: str
    stage: Stage
    pool: PoolSettings


@dataclass(frozen=True)
class Position:
    """A point from which a job can go on: a link's input (step 0), or its state after `step` steps."""

    link: int
    step: int
    values: Flat


@dataclass(frozen=True)
class Stepped:
    link: int
    step: int
    steps: int
    state: Any
    output: Flat | None
    """What the step produced. From the last link, this is the chain's output."""
    last: bool
    """The link has nothing more to do for this job."""


@dataclass(frozen=True)
class Upcoming:
    """A step that is about to be taken, by a stage that can batch."""

    link: int
    job: Job
    state: Any
    index: int


def build_links(pool: PoolSettings) -> list[Link]:
    """Construct a pool's stages, without weights. Raises FieldError for a bad `uses` or `options`."""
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
    model, device = ModelFiles(pool.model, pool.revision, pool.weights), torch.device(pool.device)
    folders = tuple(map(Path, pool.import_paths[:2]))
    context = StageContext(
        model, device, pool.dtype, pool.numerics, None, max_batch=pool.max_batch, search_folders=folders
    )
    context = replace(
        context, ranks=ranks_for(pool, classes), adapters=pool.adapters, merged_adapters=pool.merged_adapters
    )
    return [
        Link(name, cls(replace(context, options=own_options, published={})), pool)
        for name, cls, own_options in zip(pool.uses, classes, options, strict=True)
    ]


def describe(links: Sequence[Link]) -> PoolFacts:
    stages, pool = [link.stage for link in links], links[0].pool
    output_size = stages[-1].output_size()
    return PoolFacts(
        rules=next(filter(None, (stage.rules() for stage in stages)), None),
        output_size=output_size,
        slot_bytes=pool.max_output_bytes or output_size.largest(pool.limits),
        streams=any(stage.streams for stage in stages),
        can_pause=any(map(Chain(links).can_save, range(len(links)))),
        cache=_cache_rules(stages),
        only_if=stages[0].only_if if len({stage.only_if for stage in stages}) == 1 else None,
        offers={field: values for stage in stages for field, values in stage.offers().items()},
        time_share=sum(stage.time_share for stage in stages),
        weights=tuple(identity for stage in stages for identity in stage.identities()),
        commit=stages[0].context.model.commit,
    )


class Chain:
    def __init__(self, links: Sequence[Link]) -> None:
        self.links = links

    def download(self) -> None:
        for link in self.links:
            link.stage.download()

    def load(self) -> None:
        torch.backends.cudnn.benchmark = False  # It picks kernels by timing, so results would vary from run to run.
        for link in self.links:
            _enter(link)
            link.stage.context.ranks.start()
            link.stage.load()

    def warm_up(self, request: ResolvedRequest) -> dict[str, Any]:
        """Returns what the stages publish."""
        published: dict[str, Any] = {}
        for link in self.links:
            _enter(link)
            with torch.inference_mode():
                link.stage.warm_up(Job("warm-up", request, warm_up=True))
                published |= link.stage.publish()
        self.learn(published)
        return published

    def learn(self, published: dict[str, Any]) -> None:
        for link in self.links:
            link.stage.context.published.update(published)

    def preview(self, jobs: Sequence[Job], stepped: Stepped) -> torch.Tensor | None:
        if stepped.last:
            return None  # Its scratch is gone, and the real thing is on its way.
        with torch.inference_mode():
            return self.links[stepped.link].stage.preview(jobs[stepped.link], stepped.state)

    def position_after(self, jobs: Sequence[Job], stepped: Stepped) -> Position:
        """From which a stage that has more steps to take can go on."""
        revised = jobs[stepped.link].revised_prompt
        values = flatten(stepped.state) | ({} if revised is None else {_REVISED_IN_STATE: revised})
        return Position(stepped.link, stepped.step, values)

    def counts_as_inference_step(self, stepped: Stepped) -> bool:
        stage = self.links[stepped.link].stage
        return stage.State is not None and stepped.state is not None and not stage.ends_early

    def views_of(self, job: Job) -> list[Job]:
        """The job for each link: one list of warnings, but scratch of its own."""
        return [replace(job, scratch={}) for _ in self.links]

    def run(self, jobs: Sequence[Job], start: Position) -> Iterator[Stepped]:
        """Take one input through the links from `start` on, pausing after every step."""
        return (stepped for stepped in self.run_in_batch(jobs, start) if isinstance(stepped, Stepped))

    def batch(self, upcoming: Sequence[Upcoming]) -> None:
        for at in dict.fromkeys(step.link for step in upcoming):
            _enter(self.links[at])
            with torch.inference_mode():
                self.links[at].stage.batch([(step.job, step.state, step.index) for step in upcoming if step.link == at])

    def run_in_batch(self, jobs: Sequence[Job], start: Position) -> Iterator[Stepped | Upcoming]:
        """As `run`, but also pausing before every step that can be shared with other jobs."""
        at, job = start.link, jobs[start.link]
        link = self.links[at]
        stage = link.stage
        is_done = job.request.modality == "text" and _REVISED in start.values
        if is_done or (stage.only_if and not getattr(job.request, stage.only_if)):
            yield from self._pass_by(jobs, start)
            return
        _enter(link)
        with torch.inference_mode():
            state, is_last_input = self._begin(at, job, start)
        steps = stage.count_steps(job)
        is_batched = link.pool.max_batch > 1 and _can_batch(type(stage)) and not self.follows_a_stream(at + 1)
        for index in range(start.step, steps):
            if is_batched:
                yield Upcoming(at, job, state, index)
            _enter(link)
            with torch.inference_mode():
                payload = stage.step(job, state, index)
                if stage.ends_early and payload is not None:
                    steps = index + 1
                last = is_last_input and index == steps - 1
                output = self._check_output(link, job, payload, index == steps - 1, last)
            if last:
                job.scratch.clear()
            yield Stepped(at, index + 1, steps, state, output, last)
            if output is not None and at + 1 < len(self.links):
                yield from self.run_in_batch(jobs, Position(at + 1, 0, output))
            if index == steps - 1:
                return

    def _pass_by(self, jobs: Sequence[Job], start: Position) -> Iterator[Stepped | Upcoming]:
        if start.link + 1 < len(self.links):
            yield from self.run_in_batch(jobs, replace(start, link=start.link + 1))
        else:
            yield Stepped(start.link, 1, 1, None, start.values, start.values["meta.last_chunk"])

    def follows_a_stream(self, link: int) -> bool:
        return any(earlier.stage.streams for earlier in self.links[:link])

    def can_save(self, link: int) -> bool:
        return self.links[link].stage.State is not None and not self.follows_a_stream(link + 1)

    def fraction_done(self, stepped: Stepped) -> float | None:
        """None for a link that is fed chunks, since it cannot know how many will come."""
        if self.follows_a_stream(stepped.link):
            return None
        shares = [link.stage.time_share for link in self.links]
        return (sum(shares[: stepped.link]) + shares[stepped.link] * stepped.step / stepped.steps) / sum(shares)

    def _begin(self, at: int, job: Job, start: Position) -> tuple[Any, bool]:
        link = self.links[at]
        stage = link.stage
        # Dense, as a connector would deliver it: kernels round differently on other layouts.
        values = map_tensors(start.values, lambda tensor: tensor.to(stage.context.device).contiguous())
        if (revised := values.pop(_REVISED_IN_STATE, values.get(_REVISED))) is not None:
            job.revised_prompt, job.request = revised, msgspec.structs.replace(job.request, prompt=revised)
        if start.step:
            assert stage.State is not None
            return unflatten(values, stage.State), True
        try:
            payload = unflatten(values, stage.Input)
        except PayloadError as error:
            edge = f"{self.links[at - 1].name} -> {link.name}" if at else f"{link.pool.previous} -> {link.pool.name}"
            raise PayloadError(f"on the edge {edge}: {error}") from None
        return stage.start(job, payload), payload.meta.last_chunk

    def _check_output(self, link: Link, job: Job, payload: object, is_last_step: bool, last: bool) -> Flat | None:
        if payload is None and not last:
            return None
        if not isinstance(payload, OmniPayload):
            raise PayloadError(f"{link.name} must return an OmniPayload, got {type(payload).__name__}")
        if not (is_last_step or link.stage.streams):
            raise PayloadError(f"{link.name} returned a payload before its last step, but does not set `streams`")
        if payload.revised_prompt is not None:
            if not job.request.enhance_prompt:  # The prompt cache would give later stages the original's entries.
                raise PayloadError(f"{link.name} revised the prompt of a job that does not set enhance_prompt")
            job.revised_prompt = payload.revised_prompt
        stamp = PayloadMeta(chunk_index=job.chunks_made, last_chunk=last)
        job.chunks_made += 1
        try:
            flat = flatten(
                msgspec.structs.replace(payload, request_id=job.id, meta=stamp, revised_prompt=job.revised_prompt)
            )
        except PayloadError as error:
            edge = f"{link.name} -> {self._after(link)}"
            raise PayloadError(f"on the edge {edge}: {error}") from None
        for key, value in flat.items():
            if key.partition(".")[0] in _MUST_BE_FINITE and not _is_finite(value):
                raise FloatingPointError(f"{link.name} produced NaN or infinity in '{key}'")
        return flat

    def _after(self, link: Link) -> str:
        following = self.links.index(link) + 1
        return self.links[following].name if following < len(self.links) else link.pool.next or "the output file"


def _can_batch(stage: type[Stage]) -> bool:
    return stage.batch is not Stage.batch


def _cache_rules(stages: Sequence[Stage]) -> CacheRules | None:
    rules = [its_rules for stage in stages if (its_rules := stage.cache_rules())]
    if len(stages) == 1 or not rules:
        return next(iter(rules), None)
    return CacheRules(entries={name: entry for its_rules in rules for name, entry in its_rules.entries.items()})


def _enter(link: Link) -> None:
    """Links differ in these only when several pools run inline."""
    if torch.get_num_threads() != link.pool.threads:
        torch.set_num_threads(link.pool.threads)
    select(link.stage.context.device)


def _is_finite(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.dtype.itemsize == 1:
        return True
    return bool(value.isfinite().all())
