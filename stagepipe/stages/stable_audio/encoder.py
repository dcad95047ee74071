"""Turns a prompt to T5Gemma's embedding and its mask."""

import torch

from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion.encoder import Embedding, TextModelEncoder, tokenize
from stagepipe.stages.stable_audio.family import read_family

_TEXT_TOKENS = 256


class StableAudioEncoder(TextModelEncoder):
    """Encodes prompts with T5Gemma."""

    parts = 2

    def __init__(self, context: StageContext) -> None:
        super().__init__(context, torch.float32)
        self._family = read_family(context.model)

    def embedding_bytes(self) -> int:
        return _TEXT_TOKENS * (self._family.text_width * torch.float32.itemsize + torch.int64.itemsize)

    def encode(self, job: Job, field: str, text: str) -> Embedding:
        limit = min(self._tokenizer.model_max_length, _TEXT_TOKENS)
        # Even the padding counts: the transformer puts a learned row in its place, and attends to that.
        tokens = tokenize(job, field, self._tokenizer, text, limit, pad=True).to(self.context.device)
        return self._model(tokens.input_ids, attention_mask=tokens.attention_mask)[0], tokens.attention_mask
