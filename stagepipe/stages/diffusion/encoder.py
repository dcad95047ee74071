"""Turns a prompt and a negative prompt to what the denoiser is conditioned on, through the prompt cache."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from stagepipe.payload.packing import ALIGNMENT
from stagepipe.payload.types import OmniPayload
from stagepipe.protocol.caching import CacheEntry, CacheRules
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages.base import Job, Stage, StageContext
from stagepipe.stages.diffusion.checkpoint import load_tokenizer
from stagepipe.stages.loading.components import Component
from stagepipe.stages.options.attention_plans import varying_lengths


class PromptEncoder(Stage):
    """Encodes both prompts of a job.

    A family gives `encode` and `embedding_bytes`, and loads its models.
    """

    role = "encoder"

    def encode(self, job: Job, field: str, text: str) -> torch.Tensor:
        """It must depend on `text` alone. `field` is for warnings."""
        raise NotImplementedError

    def embedding_bytes(self) -> int:
        """The most that `encode` returns, in float32."""
        raise NotImplementedError

    def output_size(self) -> SizeRule:
        return SizeRule(fixed=sum(entry.max_bytes for entry in self._entries().values()))

    def cache_rules(self) -> CacheRules:
        return CacheRules(entries=self._entries(), is_whole_output=True, unless="has_image")

    def warm_up(self, job: Job) -> None:
        self.run(job, OmniPayload())

    def run(self, job: Job, payload: OmniPayload) -> OmniPayload:
        output = OmniPayload()
        for name, entry in self._entries().items():
            if entry.only_if is None or getattr(job.request, entry.only_if):
                (field,) = entry.depends_on
                # `reference` must use the kernel that stock Diffusers gets, whatever that costs.
                with varying_lengths() if self.context.numerics == "fast" else nullcontext():
                    embedding = job.cached(name, partial(self.encode, job, field, getattr(job.request, field)))
                setattr(output.embed, field, embedding)
        return output

    def _entries(self) -> dict[str, CacheEntry]:
        most = self.embedding_bytes() + ALIGNMENT
        negative = CacheEntry(depends_on=("negative_prompt",), max_bytes=most, only_if="is_guided")
        return {
            "embed.prompt": CacheEntry(depends_on=("prompt",), max_bytes=most),
            "embed.negative_prompt": negative,
        }


class TextModelEncoder(PromptEncoder):
    """Encodes prompts for a checkpoint with one `tokenizer` and one `text_encoder`."""

    def __init__(self, context: StageContext, recommended: torch.dtype, offload: bool = False) -> None:
        super().__init__(context)
        self._component = Component(context, "text_encoder", recommended, offload=offload)

    def components(self) -> tuple[str, ...]:
        return "tokenizer", "text_encoder"

    def weight_bytes(self) -> int:
        return self._component.weight_bytes()

    def load(self) -> None:
        if not self.context.is_counting:
            self._tokenizer = load_tokenizer(self.context)
        self._model = self._component.load(prepare=self.prepare)

    def prepare(self, model: Any) -> None:
        """Gets the model while it is on the host."""


def cut_warning(field: str, limit: int) -> str:
    return f"{field} was cut to the model's {limit} tokens"


def tokenize(job: Job, field: str, tokenizer: Any, text: str, limit: int, pad: bool) -> Any:
    """One row of at most `limit` tokens, with a warning if that cut the text short."""
    if len(tokenizer(text, verbose=False).input_ids) > limit:
        job.warnings.append(cut_warning(field, limit))
    padding = "max_length" if pad else False
    return tokenizer(
        [text], padding=padding, max_length=limit, truncation=True, return_attention_mask=True, return_tensors="pt"
    )
