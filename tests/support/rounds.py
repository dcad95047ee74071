"""Drives a denoiser by hand, as a worker that batches does."""

import torch

from stagepipe.payload.flat import flatten
from stagepipe.worker.stage_runner import ResumePoint
from tests.support.stock import START, frames_of


class Running:
    """A job that has been encoded and started."""

    def __init__(self, ours, **fields):
        self._ours, self._views = ours, ours.jobs(**fields)
        self.job, self.stage, self.index, self.output = self._views[1], ours.runner.stages[1].stage, 0, None
        encoded = next(ours.runner.run(self._views, START)).output
        with torch.inference_mode():
            self.state, _ = ours.runner._begin(1, self.job, ResumePoint(1, 0, encoded))

    @torch.inference_mode()
    def step(self):
        self.output = self.stage.step(self.job, self.state, self.index)
        self.index += 1

    def frames(self):
        return frames_of(self._ours.runner.run(self._views, ResumePoint(2, 0, flatten(self.output))))


@torch.inference_mode()
def batch(jobs):
    jobs[0].stage.batch([(job.job, job.state, job.index) for job in jobs])


def run_staggered(jobs):
    """One more job joins in each round."""
    for joined in range(1, 100):
        if not (active := [job for job in jobs[:joined] if job.output is None]):
            return
        batch(active)
        for job in active:
            job.step()


def count_rows(module):
    """A list that gains the batch size of each call."""
    sizes = []
    module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes
