"""The oracle: stock Diffusers, called with a request's fields."""

import diffusers
import numpy as np
import torch


class Stock:
    def __init__(self, folder, dtype=torch.float32, device="cpu"):
        self.pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype).to(device)
        self.pipeline.set_progress_bar_config(disable=True)
        self._scheduler = self.pipeline.scheduler

    def frames(self, prompt, seed, size, flow_shift=None, **fields):
        torch.set_num_threads(1)
        scheduler = self._scheduler
        if flow_shift is not None:
            key = "flow_shift" if "flow_shift" in scheduler.config else "shift"
            scheduler = type(scheduler).from_config(scheduler.config, **{key: flow_shift})
        self.pipeline.scheduler = scheduler
        width, height = map(int, size.split("x"))
        generator = torch.Generator("cpu").manual_seed(seed)
        video = self.pipeline(prompt=prompt, width=width, height=height, generator=generator, **fields).frames[0]
        return np.round(255 * video).astype(np.uint8)


def levels_apart(first, second):
    assert first.shape == second.shape
    return int(np.abs(first.astype(int) - second.astype(int)).max())
