"""Takes one step of Z-Image's transformer."""

from typing import Any

import torch

from stagepipe.payload.types import OmniPayload
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion.denoiser import Denoising, Streams
from stagepipe.stages.diffusion.encoder import embeddings_of
from stagepipe.stages.diffusion.images import IMAGE, ImageDenoiser
from stagepipe.stages.diffusion.solver import Noise
from stagepipe.stages.z_image.family import read_family
from stagepipe.stages.z_image.lora_keys import LAYOUT


class ZImageDenoiser(ImageDenoiser):
    """Predicts with Z-Image's transformer."""

    lora_layout = LAYOUT

    def __init__(self, context: StageContext) -> None:
        super().__init__(context, read_family(context.model))

    def first_latents(self, job: Job, given: OmniPayload, noise: Noise) -> Streams:
        return {IMAGE: noise.draw(self.family.latent_shape(job.request), torch.float32)}

    def schedule(self, job: Job) -> dict[str, Any]:
        steps = job.request.num_inference_steps
        return super().schedule(job) | {"sigmas": torch.linspace(1.0, 1 / steps, steps).tolist()}  # Rounded as stock.

    def predict(self, job: Job, state: Denoising, index: int) -> Streams:
        """The model's time runs from noise to picture, against the scheduler's."""
        texts = [text[0].to(self.model.dtype) for text in embeddings_of(state.given)]
        picture = state.latents[IMAGE][0].unsqueeze(1).to(self.model.dtype)
        time = (1000 - self.timestep(job, index)) / 1000
        outputs = self.model([picture] * len(texts), time.repeat(len(texts)), texts, return_dict=False)[0]
        velocity, *negative = (output.float() for output in outputs)
        if negative:
            velocity = velocity + job.request.guidance_scale * (velocity - negative[0])
        return {IMAGE: -velocity.transpose(0, 1)}
