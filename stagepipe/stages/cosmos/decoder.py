"""Decodes latents to frames. The actions pass through, to be reported with the job."""

import torch
from msgspec.structs import replace

from stagepipe.payload.types import OmniPayload
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.cosmos.family import read_family
from stagepipe.stages.diffusion.decoder import PictureDecoder
from stagepipe.stages.diffusion.pixels import LatentScale


class CosmosDecoder(PictureDecoder):
    """Decodes the video that the policy expects."""

    recommended_dtype = torch.float32

    def __init__(self, context: StageContext) -> None:
        family = read_family(context.model)
        super().__init__(context, family.channels, family.spatial_ratio, family.temporal_ratio)

    def load(self) -> None:
        super().load()
        self._scale = LatentScale(self._vae, self._vae.dtype)

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        pixels: torch.Tensor = self._vae.decode(self._scale.restored(latents)).sample.float()
        return pixels

    def run(self, job: Job, payload: OmniPayload) -> OmniPayload:
        return replace(super().run(job, payload), action=payload.action)
