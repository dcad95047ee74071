"""Defines two stages that try a connector: one sends seeded noise, and the other checks every value of it."""

import torch

from stagepipe.errors import PayloadError
from stagepipe.payload.types import Embed, Media, OmniPayload
from stagepipe.protocol.request import Settings
from stagepipe.protocol.rules import ModelRules, SizeRule
from stagepipe.stages.base import Job, Stage

_VALUES = 2**20 + 1
"""An odd number, so that the second tensor needs padding before it."""


class Sender(Stage):
    """Makes seeded noise."""

    def rules(self) -> ModelRules:
        return ModelRules(defaults=Settings(size="32x32", num_frames=1, fps=1, num_inference_steps=1))

    def output_size(self) -> SizeRule:
        return SizeRule(fixed=8 * _VALUES)

    def run(self, job: Job, payload: OmniPayload) -> OmniPayload:
        noise = _noise(job, self.context.device)
        return OmniPayload(latent=noise, embed=Embed(prompt=noise.bfloat16()))


class Receiver(Stage):
    """Makes the same noise, and fails unless its input equals it."""

    def run(self, job: Job, payload: OmniPayload) -> OmniPayload:
        noise, request = _noise(job, self.context.device), job.request
        for received, sent in (payload.latent, noise), (payload.embed.prompt, noise.bfloat16()):
            if received is None or received.dtype != sent.dtype or not torch.equal(received, sent):
                raise PayloadError("the tensor that arrived is not the one that was sent")
        shape = request.num_frames, request.height, request.width, 3
        return OmniPayload(media=Media(frames=torch.zeros(shape, dtype=torch.uint8)))


def _noise(job: Job, device: torch.device) -> torch.Tensor:
    return torch.rand(_VALUES, generator=torch.Generator().manual_seed(job.request.seed)).to(device)
