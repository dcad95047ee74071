"""Runs one stage of a config by itself, through the workers' step loop and checkpoint format."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from stagepipe import schema
from stagepipe.admission.resolver import parse_fields
from stagepipe.config.plan import Plan
from stagepipe.errors import ConfigError
from stagepipe.media.uploads import image_bytes, inspect_image
from stagepipe.payload import packing
from stagepipe.payload.flat import Flat, map_tensors
from stagepipe.payload.trajectory import Trajectory
from stagepipe.protocol.request import GenerationRequest, ResolvedRequest
from stagepipe.stages.base import Job
from stagepipe.worker.inline import links_of
from stagepipe.worker.io import checkpoint_file
from stagepipe.worker.stage_runner import Chain, Link, Position, Stepped, describe


@dataclass
class Case:
    """A request, and what the earlier stages made of it: one input, or one for each chunk."""

    request: ResolvedRequest
    image_file: Path
    inputs: list[Flat] = field(default_factory=list)


class Run:
    """One job on one instance of the stage. It works on copies of the inputs, and keeps copies of the outputs."""

    def __init__(self, chain: Chain, job: Job, starts: list[Position]) -> None:
        self.job = job
        self.outputs: list[Flat] = []
        device = chain.links[0].stage.context.device
        self.inputs = [map_tensors(start.values, lambda tensor: tensor.to(device, copy=True)) for start in starts]
        copies = [Position(0, start.step, values) for start, values in zip(starts, self.inputs, strict=True)]
        self.steps = self._take_steps(chain, copies)

    def finish(self) -> dict[str, object]:
        """All that the job gave. Ids differ from job to job, so they are left out."""
        for _ in self.steps:
            pass
        outputs = [output | {"request_id": None} for output in self.outputs]
        return {"outputs": outputs, "warnings": list(dict.fromkeys(self.job.warnings))}

    def _take_steps(self, chain: Chain, starts: list[Position]) -> Iterator[Stepped]:
        for start in starts:
            for stepped in chain.run([self.job], start):
                if stepped.output is not None:
                    self.outputs.append(map_tensors(stepped.output, torch.clone))
                yield stepped


class Rig:
    def __init__(self, plan: Plan, stage: str, folder: Path) -> None:
        self._plan, self._folder = plan, folder
        self._numbers = itertools.count()
        pools = {pool.name: links_of(plan, pool) for pool in plan.pools}
        self.admission = plan.admission({name: describe(links) for name, links in pools.items()})
        links = [link for its_links in pools.values() for link in its_links]
        index = _find(stage, links)
        self.link, self._earlier = links[index], Chain(links[:index])
        self._place_in_pool = pools[self.link.pool.name].index(self.link)
        Chain(links[: index + 1]).download()
        self._earlier.load()

    def fresh(self) -> Chain:
        """A new instance, loaded, as a worker that has just started would have it."""
        pool = next(pool for pool in self._plan.pools if pool.name == self.link.pool.name)
        chain = Chain([links_of(self._plan, pool)[self._place_in_pool]])
        chain.load()
        return chain

    def case(self, fields: Mapping[str, object]) -> Case:
        request = parse_fields(GenerationRequest, {**fields, "image": image_bytes(fields.get("image"))})
        image = request.image
        image_size = inspect_image(image, self.admission.limits.max_image_pixels) if image else None
        resolved, _ = self.admission.resolve(request, image_size)
        case = Case(resolved.for_output(0), self._new_path())
        case.image_file.write_bytes(image or b"")
        if not (earlier := self._earlier).links:
            case.inputs.append({})
            return case
        for stepped in earlier.run(earlier.views_of(self._job(case)), Position(0, 0, {})):
            if stepped.output is not None and stepped.link == len(earlier.links) - 1:
                case.inputs.append(map_tensors(stepped.output, torch.clone))
        return case

    def start(self, chain: Chain, case: Case) -> Run:
        job = self._job(case)
        return Run(chain, job, [Position(0, 0, values | {"request_id": job.id}) for values in case.inputs])

    def save(self, chain: Chain, job: Job, stepped: Stepped) -> Path:
        manifest, pieces = packing.lay_out(chain.position_after([job], stepped).values)
        packing.copy_pieces(pieces, body := torch.empty(manifest.nbytes, dtype=torch.uint8))
        header = checkpoint_file.Header(
            fingerprint="", job=job.id, link=0, step=stepped.step, warnings=tuple(job.warnings), manifest=manifest
        )
        checkpoint_file.write(path := self._new_path(), self._new_path(), header, body, sync=False)
        return path

    def resume(self, chain: Chain, case: Case, checkpoint: Path) -> Run:
        header, body = checkpoint_file.read(checkpoint)
        job = self._job(case)
        job.id, job.warnings = header.job, list(header.warnings)
        return Run(chain, job, [Position(0, header.step, packing.views(header.manifest, body))])

    def _job(self, case: Case) -> Job:
        job = Job(f"job-{next(self._numbers)}", case.request, image_file=case.image_file)
        if case.request.wants_trajectory:
            job.trajectory = Trajectory(case.image_file.with_suffix(".trajectory"))
        return job

    def _new_path(self) -> Path:
        return self._folder / str(next(self._numbers))


def _find(stage: str, links: list[Link]) -> int:
    found = [index for index, link in enumerate(links) if stage in (link.name, link.pool.name)]
    if not found:
        names = dict.fromkeys(name for link in links for name in (link.pool.name, link.name))
        raise ConfigError(f"the config has no stage {schema.show(stage)}; {schema.suggest(stage, names)}")
    if len(found) > 1:
        meant = ", ".join(f"{links[index].name} in the pool {links[index].pool.name}" for index in found)
        raise ConfigError(f"{schema.show(stage)} could mean {meant}; name one by its pool or its `uses` entry")
    return found[0]
