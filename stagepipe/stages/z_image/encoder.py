"""A prompt to what Qwen3's last layer but one makes of it."""

import torch

from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.components import Component
from stagepipe.stages.diffusion.checkpoint import load_tokenizer
from stagepipe.stages.diffusion.encoder import PromptEncoder, tokenize
from stagepipe.stages.z_image.family import read_family


class ZImageEncoder(PromptEncoder):
    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._family = read_family(context.model)
        self._component = Component(context, "text_encoder", torch.bfloat16)

    def embedding_bytes(self) -> int:
        return self._family.text_bytes

    def components(self) -> tuple[str, ...]:
        return "tokenizer", "text_encoder"

    def weight_bytes(self) -> int:
        return self._component.weight_bytes()

    def load(self) -> None:
        self._tokenizer = load_tokenizer(self.context)
        self._model = self._component.load().base_model

    def encode(self, job: Job, field: str, text: str) -> torch.Tensor:
        chat = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True, enable_thinking=True
        )
        # The mask keeps padding out of every real row, so leaving it off changes only the rounding.
        pad = self.context.numerics == "reference"
        tokens = tokenize(job, field, self._tokenizer, chat, self._family.text_tokens, pad)
        ids, mask = tokens.input_ids.to(self.context.device), tokens.attention_mask.to(self.context.device).bool()
        layers = self._model(ids, mask, output_hidden_states=True, use_cache=False).hidden_states
        rows: torch.Tensor = layers[-2][:, mask[0]]
        return rows
