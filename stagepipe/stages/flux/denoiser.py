"""Takes one step of FLUX.1's transformer."""

import torch

from stagepipe.payload.types import OmniPayload
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion.denoiser import Denoising, Streams
from stagepipe.stages.diffusion.encoder import embeddings_of
from stagepipe.stages.diffusion.images import IMAGE, PATCH, ImageDenoiser, from_tokens, to_tokens
from stagepipe.stages.flux.family import pooled_width, read_family
from stagepipe.stages.flux.lora_keys import TRANSFORMER_LAYOUT


class FluxDenoiser(ImageDenoiser):
    """Predicts with FLUX.1's transformer."""

    lora_layout = TRANSFORMER_LAYOUT

    def __init__(self, context: StageContext) -> None:
        super().__init__(context, read_family(context.model))

    def blank_input(self, job: Job) -> OmniPayload:
        pooled = torch.zeros(1, pooled_width(self.context.model), device=self.context.device)
        return OmniPayload(cache={"prompt": (super().blank_input(job).embed.prompt, pooled)})

    def start(self, job: Job, payload: OmniPayload) -> Denoising:
        if job.request.guidance_scale and not self.model.config.guidance_embeds:
            job.warnings.append("guidance_scale was ignored because this model has no guidance; see true_cfg_scale")
        return super().start(job, payload)

    def predict(self, job: Job, state: Denoising, index: int) -> Streams:
        request, latents, device, dtype = job.request, state.latents[IMAGE], self.context.device, self.model.dtype
        sides = [torch.arange(length, device=device) for length in (1, *(side // PATCH for side in latents.shape[2:]))]
        has_guidance = self.model.config.guidance_embeds
        shared = {
            "hidden_states": to_tokens(latents),
            "timestep": self.timestep(job, index).to(dtype) / 1000,
            "guidance": torch.full([1], float(request.guidance_scale or 0), device=device) if has_guidance else None,
            "img_ids": torch.cartesian_prod(*sides).to(dtype),
        }
        velocity, *negative = (
            self.model(
                **shared,
                encoder_hidden_states=text.to(dtype),
                pooled_projections=pooled.to(dtype),
                txt_ids=latents.new_zeros(text.shape[1], 3),
            ).sample
            for text, pooled in embeddings_of(state.given)
        )
        if negative:
            velocity = negative[0] + request.true_cfg_scale * (velocity - negative[0])
        return {IMAGE: from_tokens(velocity, latents)}
