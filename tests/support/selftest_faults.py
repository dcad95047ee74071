"""Wan stages with planted faults, which `stagepipe selftest` must find."""

from stagepipe.stages.wan.decoder import WanDecoder
from stagepipe.stages.wan.denoiser import WanDenoiser


class OneLevelOff(WanDecoder):
    def load(self):
        print("chatter", flush=True)
        super().load()

    def step(self, job, state, index):
        output = super().step(job, state, index)
        output.media.frames[0, 0, 0, 0] ^= 1
        return output


class Forgetful(WanDenoiser):
    """Its fast path scales the latents by a count that no checkpoint holds."""

    def step(self, job, state, index):
        if self.context.numerics == "fast":
            taken = job.scratch["taken"] = job.scratch.get("taken", 0) + 1
            state.latents = state.latents * (1.5 if taken == 1 else 1)
        return super().step(job, state, index)
