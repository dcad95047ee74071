"""The two sides of a comparison, each called with a request's fields: stock Diffusers, and our stages in-process."""

import numpy as np
from PIL import Image

from stagepipe.admission.resolver import parse_fields
from stagepipe.config.plan import load_plan
from stagepipe.media.input_files import inspect_inputs
from stagepipe.payload.trajectory import Trajectory
from stagepipe.protocol.inputs import INPUT_NAMES
from stagepipe.protocol.request import GenerationRequest
from stagepipe.selftest.stock import StockPipeline
from stagepipe.stages.base import Job
from stagepipe.worker.stage_runner import ResumePoint, StageRunner, build_stages, describe

SMALL = {"prompt": "a red fox", "seed": 1, "size": "64x32", "num_frames": 5, "num_inference_steps": 4}
START = ResumePoint(0, 0, {})


class Stock(StockPipeline):
    def frames(self, prompt, seed, size, image=None, last_frame=None, **fields):
        """`image` and `last_frame` are files."""
        pictures = {name: _read_picture(path) for name, path in (("image", image), ("last_image", last_frame)) if path}
        return super().frames(prompt, seed, size, **fields, **pictures)


class Ours:
    """A preset's stages as one chain, with each step in reach."""

    def __init__(self, folder, preset="wan_t2v", numerics="reference", dtype="float32", device="cpu", **overrides):
        each = {"dtype": dtype, "devices": device, "threads": 1}
        overrides |= {f"stages.{pool.name}.{key}": each[key] for pool in load_plan(preset).pools for key in each}
        plan = load_plan(preset, str(folder), {"numerics": numerics, **overrides})
        pools = {pool.name: build_stages(pool.settings) for pool in plan.pools}
        self.stages = {name: bound_stages[0].stage for name, bound_stages in pools.items()}
        self.admission = plan.admission({name: describe(bound_stages) for name, bound_stages in pools.items()})
        self.runner = StageRunner([bound_stages[0] for bound_stages in pools.values()])
        self.runner.load()

    def warm_up(self):
        return self.runner.warm_up(self.admission.minimal_job)

    def jobs(self, trajectory=None, **fields):
        """One job, as each stage sees it. Each input is a file, and `trajectory` a folder."""
        inputs = {name: path for name in INPUT_NAMES if (path := fields.pop(name, None))}
        facts = inspect_inputs({name: path.read_bytes() for name, path in inputs.items()}, self.admission.limits)
        request, warnings = self.admission.resolve(parse_fields(GenerationRequest, fields), facts)
        job = Job("job", request, warnings, inputs=inputs, trajectory=trajectory and Trajectory(trajectory))
        return self.runner.jobs_per_stage(job)

    def frames(self, **fields):
        return frames_of(self.runner.run(self.jobs(**fields), START))


def frames_of(steps):
    outputs = [stepped.output or {} for stepped in steps]
    return np.concatenate([output["media.frames"].cpu().numpy() for output in outputs if "media.frames" in output])


def save_picture(path, seed=0):
    """In the proportions of `SMALL`, but larger, so that it is resized and not cropped."""
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (5, 10, 3), np.uint8)).resize((100, 50)).save(path)
    return path


def _read_picture(path):
    with Image.open(path) as picture:
        return picture.copy()


def levels_apart(first, second):
    assert first.shape == second.shape
    return int(np.abs(first.astype(int) - second.astype(int)).max())
