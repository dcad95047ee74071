"""Turns a prompt and a negative prompt to what the denoiser is conditioned on, through the prompt cache."""

from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar

import torch

from stagepipe.errors import PayloadError
from stagepipe.payload.packing import ALIGNMENT
from stagepipe.payload.types import OmniPayload
from stagepipe.protocol.caching import CacheEntry, CacheRules
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages.base import Job, Stage, StageContext
from stagepipe.stages.diffusion.checkpoint import load_tokenizer
from stagepipe.stages.loading.components import Component, Parts
from stagepipe.stages.options.attention_plans import varying_lengths

Embedding = torch.Tensor | tuple[torch.Tensor, ...]

_FIELDS = ("prompt", "negative_prompt")


class PromptEncoder(Stage):
    """Encodes both prompts of a job.

    A family gives `encode` and `embedding_bytes`, and loads its models. The denoiser reads `embeddings_of`.
    """

    role = "encoder"
    parts: ClassVar[int] = 1
    """The tensors that `encode` returns. One goes in the payload's `embed`, and a tuple of more in its `cache`."""

    def encode(self, job: Job, field: str, text: str) -> Embedding:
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
                if self.parts == 1:
                    setattr(output.embed, field, embedding)
                else:
                    output.cache[field] = embedding
        return output

    def _entries(self) -> dict[str, CacheEntry]:
        group, most = "embed" if self.parts == 1 else "cache", self.embedding_bytes() + self.parts * ALIGNMENT
        negative = CacheEntry(depends_on=("negative_prompt",), max_bytes=most, only_if="is_guided")
        return {
            f"{group}.prompt": CacheEntry(depends_on=("prompt",), max_bytes=most),
            f"{group}.negative_prompt": negative,
        }


class TextModelEncoder(PromptEncoder):
    """Encodes prompts for a checkpoint with one `tokenizer` and one `text_encoder`."""

    unused: ClassVar[Parts] = ()
    """Submodules that are dropped on loading."""

    def __init__(self, context: StageContext, recommended: torch.dtype, offload: bool = False) -> None:
        super().__init__(context)
        self._component = Component(context, "text_encoder", recommended, offload=offload)

    def components(self) -> tuple[str, ...]:
        return "tokenizer", "text_encoder"

    def weight_bytes(self) -> int:
        return self._component.weight_bytes(without=self.unused)

    def load(self) -> None:
        if not self.context.is_counting:
            self._tokenizer = load_tokenizer(self.context)
        self._model = self._component.load(without=self.unused, prepare=self.prepare)

    def prepare(self, model: Any) -> None:
        """Gets the model while it is on the host."""


def embeddings_of(payload: OmniPayload) -> list[Any]:
    """What a PromptEncoder made of the prompt and, if the job is guided, of the negative prompt."""
    found = [payload.cache.get(field, getattr(payload.embed, field)) for field in _FIELDS]
    if found[0] is None:
        raise PayloadError("embed.prompt is missing; the family's encoder must come first")
    return [embedding for embedding in found if embedding is not None]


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
