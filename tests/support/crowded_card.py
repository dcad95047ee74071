"""Synthetic stages that share the memory of one pretend card, and cache it as torch's allocator does.

A file `cached.POOL` in the test's folder stands for a worker's cached blocks. While the denoiser has one, the decoder
runs out of memory.
"""

import time

import torch

from tests.support import stages


def _caching(base, pool):
    class Caching(base):
        def load(self):
            torch.cuda.empty_cache = _empty_cache
            super().load()

        def step(self, job, state, index):
            if pool == "decoder" and not job.warm_up and (stages._folder() / "cached.denoiser").exists():
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            (stages._folder() / f"cached.{pool}").touch()
            return super().step(job, state, index)

    def _empty_cache():
        time.sleep(0.3)  # A real card first finishes its kernels, in which time a job could use up its tries.
        (stages._folder() / f"cached.{pool}").unlink(missing_ok=True)

    return Caching


Encoder = _caching(stages.SyntheticEncoder, "encoder")
Denoiser = _caching(stages.SyntheticDenoiser, "denoiser")
Decoder = _caching(stages.SyntheticDecoder, "decoder")
