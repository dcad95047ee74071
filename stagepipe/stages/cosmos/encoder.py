"""Turns a task to tokens, and the camera's picture to a latent.

The transformer reads text itself, so nothing is cached.
"""

import torch

from stagepipe.errors import RequestError
from stagepipe.payload.packing import ALIGNMENT
from stagepipe.payload.types import Ids, OmniPayload
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages.base import Job, Stage, StageContext
from stagepipe.stages.cosmos import internals
from stagepipe.stages.cosmos.family import Observation, read_family
from stagepipe.stages.diffusion.checkpoint import load_tokenizer
from stagepipe.stages.loading.components import Component

_MOST_TOKENS = 16384


class CosmosEncoder(Stage):
    """Makes the policy's observation."""

    role = "encoder"

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._family = read_family(context.model)
        self._component = Component(context, "vae", torch.float32)

    def output_size(self) -> SizeRule:
        text = 2 * _MOST_TOKENS * torch.int64.itemsize
        return SizeRule(fixed=text + 3 * ALIGNMENT, per_pixel=self._family.latent_bytes_per_pixel)

    def components(self) -> tuple[str, ...]:
        return "text_tokenizer", "vae"

    def weight_bytes(self) -> int:
        return self._component.weight_bytes(without="decoder")

    def load(self) -> None:
        tokenizer = load_tokenizer(self.context, "text_tokenizer")
        self._pipeline = internals.input_pipeline(tokenizer, self._component.load(without="decoder"))

    def warm_up(self, job: Job) -> None:
        self.run(job, OmniPayload())

    def run(self, job: Job, payload: OmniPayload) -> Observation:
        request = job.request
        latent, height, width = self._picture(job)
        ids, negative_ids = self._pipeline.tokenize_prompt(
            request.prompt,
            request.negative_prompt,
            num_frames=request.num_frames,
            height=height,
            width=width,
            fps=request.fps,
            use_system_prompt=request.arguments["use_system_prompt"],
            action_mode="policy",
            action_view_point=request.arguments["view_point"],
        )
        negative = _tensor("negative_prompt", negative_ids) if request.is_guided else None
        return Observation(ids=Ids(prompt=_tensor("prompt", ids)), negative_ids=negative, image_latent=latent)

    def _picture(self, job: Job) -> tuple[torch.Tensor, int, int]:
        request, image = job.request, job.reference_image()
        assert image is not None, "admission lets in only image-to-video"
        size, tier = (request.width, request.height), int(request.arguments["resolution_tier"])
        # The VAE is causal, so the copies that Diffusers puts after the first frame change only its rounding.
        frames = request.num_frames if self.context.numerics == "reference" else 1
        latent, height, width = internals.first_latent(self._pipeline, image.resize(size), tier, frames)
        rows, columns = (side * self._family.spatial_ratio for side in latent.shape[3:])
        if (columns, rows) != size:
            job.warnings.append(
                f"size {size[0]}x{size[1]} was shrunk to {columns}x{rows} to fit resolution_tier {tier}"
            )
        return latent, height, width


def _tensor(field: str, ids: list[int]) -> torch.Tensor:
    if len(ids) > _MOST_TOKENS:
        raise RequestError(f"{field}: makes {len(ids)} tokens; the limit is {_MOST_TOKENS}", param=field)
    return torch.tensor(ids)
