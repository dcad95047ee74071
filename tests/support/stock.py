"""The two sides of a comparison, each called with a request's fields: stock Diffusers, and our stages in-process."""

import functools

import diffusers
import numpy as np
import torch
from PIL import Image

from stagepipe.config.plan import load_plan
from stagepipe.payload.trajectory import Trajectory
from stagepipe.protocol.admission import minimal_request, parse_fields
from stagepipe.protocol.request import GenerationRequest
from stagepipe.stages.base import Job
from stagepipe.worker.chain import Chain, Position, build_links, describe

SMALL = {"prompt": "a red fox", "seed": 1, "size": "64x32", "num_frames": 5, "num_inference_steps": 4}
START = Position(0, 0, {})


class Stock:
    def __init__(self, folder, dtype=torch.float32, device="cpu", kind=diffusers.DiffusionPipeline):
        self.pipeline = kind.from_pretrained(folder, dtype=dtype).to(device)
        self.pipeline.set_progress_bar_config(disable=True)
        self._scheduler = self.pipeline.scheduler
        self._boundary_ratio = self.pipeline.config.boundary_ratio

    def frames(self, prompt, seed, size, flow_shift=None, sampler=None, boundary_ratio=None, image=None, **fields):
        torch.set_num_threads(1)
        generator = torch.Generator("cpu").manual_seed(seed)
        self.pipeline.scheduler = self._scheduler_for(sampler, flow_shift, generator)
        self.pipeline.register_to_config(
            boundary_ratio=self._boundary_ratio if boundary_ratio is None else boundary_ratio
        )
        if image:
            fields["image"] = _read_picture(image)
        width, height = map(int, size.split("x"))
        video = self.pipeline(prompt=prompt, width=width, height=height, generator=generator, **fields).frames[0]
        return np.round(255 * video).astype(np.uint8)

    def _scheduler_for(self, sampler, flow_shift, generator):
        own = self._scheduler
        key = "flow_shift" if "flow_shift" in own.config else "shift"
        shift = flow_shift or own.config[key]
        if sampler is None:
            return type(own).from_config(own.config, **{key: shift}) if flow_shift else own
        if sampler == "unipc":
            flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
            return diffusers.UniPCMultistepScheduler(**flow, flow_shift=shift)
        euler = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift, stochastic_sampling=sampler != "euler")
        euler.step = functools.partial(euler.step, generator=generator)  # The Wan pipelines pass it none.
        return euler


class Ours:
    """A preset's stages as one chain, with each step in reach."""

    def __init__(self, folder, preset="wan_t2v", numerics="reference", dtype="float32", device="cpu", **overrides):
        each = {"dtype": dtype, "devices": device, "threads": 1}
        overrides |= {f"stages.{pool.name}.{key}": each[key] for pool in load_plan(preset).pools for key in each}
        plan = load_plan(preset, str(folder), {"numerics": numerics, **overrides})
        pools = {pool.name: build_links(pool.settings) for pool in plan.pools}
        self.stages = {name: links[0].stage for name, links in pools.items()}
        self.admission = plan.admission({name: describe(links) for name, links in pools.items()})
        self.chain = Chain([links[0] for links in pools.values()])
        self.chain.load()

    def warm_up(self):
        return self.chain.warm_up(minimal_request(self.admission.rules))

    def jobs(self, image=None, trajectory=None, **fields):
        """One job, as each link sees it. `image` is a file and `trajectory` a folder."""
        size = image and _read_picture(image).size
        request, warnings = self.admission.resolve(parse_fields(GenerationRequest, fields), size)
        job = Job("job", request, warnings, image_file=image, trajectory=trajectory and Trajectory(trajectory))
        return self.chain.views_of(job)

    def frames(self, **fields):
        return frames_of(self.chain.run(self.jobs(**fields), START))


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
