"""A prompt to T5's rows and CLIP's pooled vector."""

from dataclasses import replace

import torch

from stagepipe.payload.types import OmniPayload
from stagepipe.stages import lora
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.components import Component
from stagepipe.stages.diffusion.checkpoint import load_tokenizer
from stagepipe.stages.diffusion.encoder import Embedding, PromptEncoder, tokenize
from stagepipe.stages.flux.family import pooled_width, read_family
from stagepipe.stages.flux.lora_keys import CLIP, clip_keys

_LOADED_LORAS = 16


class FluxEncoder(PromptEncoder):
    parts = 2

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._family = read_family(context.model)
        self._components = [Component(context, name, torch.bfloat16) for name in (CLIP, "text_encoder_2")]
        self._loras = lora.LoraCache(_LOADED_LORAS, clip_keys, context.device, CLIP)

    def embedding_bytes(self) -> int:
        return self._family.text_bytes + pooled_width(self.context.model) * torch.float32.itemsize

    def components(self) -> tuple[str, ...]:
        return "tokenizer", CLIP, "tokenizer_2", "text_encoder_2"

    def weight_bytes(self) -> int:
        return sum(component.weight_bytes() for component in self._components)

    def load(self) -> None:
        self._clip_tokenizer = load_tokenizer(self.context)
        self._t5_tokenizer = load_tokenizer(self.context, "tokenizer_2")
        self._clip, self._t5 = (component.load() for component in self._components)

    def run(self, job: Job, payload: OmniPayload) -> OmniPayload:
        if job.request.loras:
            job = replace(job, cache=None)  # An entry would outlast a change to an adapter's file.
        with lora.applied(self._loras.select(job.request.loras, self._clip, job.warnings)):
            return super().run(job, payload)

    def encode(self, job: Job, field: str, text: str) -> Embedding:
        """Neither model is given a mask, so the padding counts and cannot be left off."""
        device = self.context.device
        tokens = tokenize(job, field, self._t5_tokenizer, text, self._family.text_tokens, pad=True)
        opening = self._clip_tokenizer([text], padding="max_length", truncation=True, return_tensors="pt")
        return self._t5(tokens.input_ids.to(device))[0], self._clip(opening.input_ids.to(device)).pooler_output
