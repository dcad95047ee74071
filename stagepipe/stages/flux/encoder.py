"""Turns a prompt to T5's rows and CLIP's pooled vector."""

from dataclasses import replace

import torch

from stagepipe.payload.types import OmniPayload
from stagepipe.stages import lora
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion.checkpoint import load_tokenizer
from stagepipe.stages.diffusion.encoder import Embedding, PromptEncoder, tokenize
from stagepipe.stages.flux.family import pooled_width, read_family
from stagepipe.stages.flux.lora_keys import CLIP_LAYOUT
from stagepipe.stages.loading.components import Component

CLIP = "text_encoder"
_LOADED_LORAS = 16


class FluxEncoder(PromptEncoder):
    """Encodes prompts with T5 and CLIP."""

    parts = 2

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._family = read_family(context.model)
        self._components = [Component(context, name, torch.bfloat16) for name in (CLIP, "text_encoder_2")]
        self._adapters = lora.Adapters(context, self._components[0], CLIP_LAYOUT, lora.AdapterCache(_LOADED_LORAS))

    def embedding_bytes(self) -> int:
        return self._family.text_bytes + pooled_width(self.context.model) * torch.float32.itemsize

    def components(self) -> tuple[str, ...]:
        return "tokenizer", CLIP, "tokenizer_2", "text_encoder_2"

    def download(self) -> None:
        super().download()
        self._adapters.download()

    def identities(self) -> tuple[str, ...]:
        return super().identities() + self._adapters.identities()

    def weight_bytes(self) -> int:
        return sum(component.weight_bytes() for component in self._components)

    def load(self) -> None:
        self._clip_tokenizer = load_tokenizer(self.context)
        self._t5_tokenizer = load_tokenizer(self.context, "tokenizer_2")
        clip, t5 = self._components
        self._clip, self._t5 = clip.load(prepare=self._adapters.prepare), t5.load()

    def run(self, job: Job, payload: OmniPayload) -> OmniPayload:
        if job.request.loras:
            job = replace(job, cache=None)  # An entry would outlast a change to an adapter's file.
        with lora.applied(self._clip, self._adapters.select(job, self._clip)):
            return super().run(job, payload)

    def encode(self, job: Job, field: str, text: str) -> Embedding:
        """Neither model is given a mask, so the padding counts and cannot be left off."""
        device = self.context.device
        tokens = tokenize(job, field, self._t5_tokenizer, text, self._family.text_tokens, pad=True)
        opening = self._clip_tokenizer([text], padding="max_length", truncation=True, return_tensors="pt")
        return self._t5(tokens.input_ids.to(device))[0], self._clip(opening.input_ids.to(device)).pooler_output
