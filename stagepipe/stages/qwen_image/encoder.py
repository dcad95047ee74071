"""Turns a prompt to Qwen2.5-VL's last hidden states."""

import torch

from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion.encoder import TextModelEncoder, cut_warning
from stagepipe.stages.qwen_image.family import read_family

# The model was trained on these words, and on the rows that follow the first 34 tokens.
_TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
_OPENING_TOKENS = 34
_MOST_READ = _OPENING_TOKENS + 1024


class QwenImageEncoder(TextModelEncoder):
    """Encodes prompts with Qwen2.5-VL."""

    unused = "model.visual", "lm_head"

    def __init__(self, context: StageContext) -> None:
        super().__init__(context, torch.bfloat16)
        self._family = read_family(context.model)

    def embedding_bytes(self) -> int:
        return self._family.text_bytes

    def encode(self, job: Job, field: str, text: str) -> torch.Tensor:
        limit = self._family.text_tokens
        tokens = self._tokenizer([_TEMPLATE.format(text)], max_length=_MOST_READ, truncation=True, return_tensors="pt")
        ids, mask = tokens.input_ids.to(self.context.device), tokens.attention_mask.to(self.context.device)
        hidden = self._model.model(input_ids=ids, attention_mask=mask, use_cache=False)[0]
        rows: torch.Tensor = hidden[:, _OPENING_TOKENS:]
        if rows.shape[1] > limit:
            job.warnings.append(cut_warning(field, limit))
        return rows[:, :limit]
