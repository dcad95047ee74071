"""Takes one step of Qwen-Image's transformer."""

from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion.denoiser import Denoising, Streams
from stagepipe.stages.diffusion.encoder import embeddings_of
from stagepipe.stages.diffusion.images import IMAGE, PATCH, ImageDenoiser, from_tokens, to_tokens
from stagepipe.stages.lora import Layout
from stagepipe.stages.qwen_image.family import read_family


class QwenImageDenoiser(ImageDenoiser):
    """Predicts with Qwen-Image's transformer."""

    lora_layout = Layout()  # The original model has Diffusers' names.

    def __init__(self, context: StageContext) -> None:
        super().__init__(context, read_family(context.model))

    def predict(self, job: Job, state: Denoising, index: int) -> Streams:
        latents, dtype = state.latents[IMAGE], self.model.dtype
        shared = {
            "hidden_states": to_tokens(latents),
            "timestep": self.timestep(job, index).to(dtype) / 1000,
            "img_shapes": [[(1, *(side // PATCH for side in latents.shape[2:]))]],
        }
        velocity, *negative = (
            self.model(**shared, encoder_hidden_states=text.to(dtype)).sample for text in embeddings_of(state.given)
        )
        if negative:
            guided = negative[0] + job.request.true_cfg_scale * (velocity - negative[0])
            # Guidance turns each patch's velocity, but does not lengthen it.
            velocity = guided * (velocity.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True))
        return {IMAGE: from_tokens(velocity, latents)}
