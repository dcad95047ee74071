"""A sound stage to follow the synthetic denoiser, and variants of it with one fault each."""

import torch
from msgspec import Struct

from stagepipe import OmniPayload, Stage
from stagepipe.stages.extra import synthetic


class Walk(Struct):
    latent: torch.Tensor
    generator: torch.Tensor


class Sound(Stage):
    State = Walk

    def count_steps(self, job):
        return 4

    def start(self, job, payload):
        return Walk(payload.latent.float(), torch.Generator().manual_seed(job.request.seed).get_state())

    def step(self, job, state, index):
        state.latent += self.stride(job, state, index)
        return OmniPayload(latent=state.latent) if index == 3 else None

    def stride(self, job, state, index):
        generator = torch.Generator().set_state(state.generator.clone())
        noise = torch.randn(state.latent.shape, generator=generator)
        state.generator = generator.get_state()
        return noise


class Unseeded(Sound):
    def stride(self, job, state, index):
        return torch.randn_like(state.latent)


class SeededById(Sound):
    def stride(self, job, state, index):
        return sum(job.id.encode())


class ChangesItsInput(Sound):
    def start(self, job, payload):
        payload.latent[:3] += 1
        return super().start(job, payload)


class KeepsLateHistoryInScratch(Sound):
    def stride(self, job, state, index):
        if index == 2:
            job.scratch["momentum"] = 0.5
        return job.scratch.get("momentum", 0)


class NeedsItsStart(Sound):
    def start(self, job, payload):
        job.scratch["stride"] = 1
        return super().start(job, payload)

    def stride(self, job, state, index):
        return job.scratch["stride"]


class SavesAnObject(Sound):
    def start(self, job, payload):
        return Walk(payload.latent.float(), torch.Generator())

    def stride(self, job, state, index):
        return 1


class RemembersTheFirstJob(Sound):
    def stride(self, job, state, index):
        return vars(self).setdefault("seed", job.request.seed)


class RemembersTheWarmUp(RemembersTheFirstJob):
    def warm_up(self, job):
        self.seed = job.request.seed


class KeepsTheJobInHand(Sound):
    """Right for one job at a time, even after a resume."""

    seed = None

    def stride(self, job, state, index):
        seed = self.seed or job.request.seed
        self.seed = None if index == 3 else seed
        return seed


class WarnsOnce(Sound):
    has_warned = False

    def start(self, job, payload):
        if not self.has_warned:
            job.warnings.append("rounded")
        self.has_warned = True
        return super().start(job, payload)


class RemembersInItsClass(Stage):
    latent = None

    def run(self, job, payload):
        if RemembersInItsClass.latent is None:
            RemembersInItsClass.latent = payload.latent.clone()
        return OmniPayload(latent=RemembersInItsClass.latent)


class CountsChunksOnItself(Stage):
    def run(self, job, payload):
        self.chunks = self.chunks + 1 if payload.meta.chunk_index else 0
        payload.media.frames = payload.media.frames + self.chunks
        return payload


class InvertsLaterChunksInPlace(Stage):
    def run(self, job, payload):
        if payload.meta.chunk_index:
            payload.media.frames.bitwise_not_()
        return payload


class ChannelsFirstInMemory(synthetic.SyntheticDecoder):
    def run(self, job, payload):
        output = super().run(job, payload)
        output.media.frames = output.media.frames.movedim(-1, 1).contiguous().movedim(1, -1)
        return output


class InvertsInPlace(Stage):
    def run(self, job, payload):
        payload.media.frames.bitwise_not_()
        return OmniPayload(media=payload.media)


class DropsTwoChannels(Stage):
    def run(self, job, payload):
        payload.media.frames = payload.media.frames[..., :1]
        return OmniPayload(media=payload.media)
