"""A prompt to Qwen2.5-VL's last hidden states."""

import torch

from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.components import Component
from stagepipe.stages.diffusion.checkpoint import load_tokenizer
from stagepipe.stages.diffusion.encoder import PromptEncoder, cut_warning
from stagepipe.stages.qwen_image.family import read_family

# The model was trained on these words, and on the rows that follow the first 34 tokens.
_TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
_OPENING_TOKENS = 34
_MOST_READ = _OPENING_TOKENS + 1024
_UNUSED = ("model.visual", "lm_head")


class QwenImageEncoder(PromptEncoder):
    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._family = read_family(context.model)
        self._component = Component(context, "text_encoder", torch.bfloat16)

    def embedding_bytes(self) -> int:
        return self._family.text_bytes

    def components(self) -> tuple[str, ...]:
        return "tokenizer", "text_encoder"

    def weight_bytes(self) -> int:
        return self._component.weight_bytes(without=_UNUSED)

    def load(self) -> None:
        self._tokenizer = load_tokenizer(self.context)
        self._model = self._component.load(without=_UNUSED).model

    def encode(self, job: Job, field: str, text: str) -> torch.Tensor:
        limit = self._family.text_tokens
        tokens = self._tokenizer([_TEMPLATE.format(text)], max_length=_MOST_READ, truncation=True, return_tensors="pt")
        ids, mask = tokens.input_ids.to(self.context.device), tokens.attention_mask.to(self.context.device)
        rows: torch.Tensor = self._model(input_ids=ids, attention_mask=mask, use_cache=False)[0][:, _OPENING_TOKENS:]
        if rows.shape[1] > limit:
            job.warnings.append(cut_warning(field, limit))
        return rows[:, :limit]
