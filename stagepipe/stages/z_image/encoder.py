"""Turns a prompt to what Qwen3's last layer but one makes of it."""

import torch

from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion.encoder import TextModelEncoder, tokenize
from stagepipe.stages.z_image.family import read_family


class ZImageEncoder(TextModelEncoder):
    """Encodes prompts with Qwen3."""

    def __init__(self, context: StageContext) -> None:
        super().__init__(context, torch.bfloat16)
        self._family = read_family(context.model)

    def embedding_bytes(self) -> int:
        return self._family.text_bytes

    def encode(self, job: Job, field: str, text: str) -> torch.Tensor:
        chat = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True, enable_thinking=True
        )
        # The mask keeps padding out of every real row, so leaving it off changes only the rounding.
        pad = self.context.numerics == "reference"
        tokens = tokenize(job, field, self._tokenizer, chat, self._family.text_tokens, pad)
        ids, mask = tokens.input_ids.to(self.context.device), tokens.attention_mask.to(self.context.device).bool()
        layers = self._model.base_model(ids, mask, output_hidden_states=True, use_cache=False).hidden_states
        rows: torch.Tensor = layers[-2][:, mask[0]]
        return rows
