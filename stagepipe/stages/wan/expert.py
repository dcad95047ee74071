"""One Wan transformer, and what a job works out once for it."""

from collections.abc import Sequence

import torch

from stagepipe.payload.types import Embed
from stagepipe.stages import lora
from stagepipe.stages.base import StageContext
from stagepipe.stages.components import Component
from stagepipe.stages.wan.family import EXPERT_FOLDERS, ExpertName
from stagepipe.stages.wan.text_attention import CachedTextAttention, ImageContext, TextContext


class Expert:
    """A model with a single transformer has only the high-noise one."""

    def __init__(self, context: StageContext, name: ExpertName) -> None:
        self.name = name
        self.component = Component(context, EXPERT_FOLDERS[name], torch.bfloat16)
        self._is_fast = context.numerics == "fast"

    def load(self) -> None:
        self.model = self.component.load()
        self.dtype: torch.dtype = self.model.dtype
        if self._is_fast:
            for block in self.model.blocks:
                block.attn2.set_processor(CachedTextAttention())


class Predictor:
    """An expert with one job's prompts and adapters."""

    def __init__(self, expert: Expert, embed: Embed, adapters: Sequence[lora.ScaledAdapter], fold: bool) -> None:
        self.expert = expert
        self._adapters = adapters
        image = None if embed.image is None else ImageContext(embed.image.to(expert.dtype))
        prompts = [text for text in (embed.prompt, embed.negative_prompt) if text is not None]
        self._branches = [TextContext(text.to(expert.dtype), image, fold) for text in prompts]

    def velocity(self, latents: torch.Tensor, timestep: torch.Tensor, guidance: float | None) -> torch.Tensor:
        latents = latents.to(self.expert.dtype)
        with lora.applied(self._adapters):
            prompted, *negative = [self._forward(branch, latents, timestep) for branch in self._branches]
        if not negative or guidance is None:
            return prompted
        return negative[0] + guidance * (prompted - negative[0])

    def _forward(self, branch: TextContext, latents: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
        with branch.inputs() as (text, image):
            velocity: torch.Tensor = self.expert.model(latents, timestep, text, image, return_dict=False)[0]
        return velocity
