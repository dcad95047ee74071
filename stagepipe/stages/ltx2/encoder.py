"""Passes prompts through Gemma, and all of its layers through the connectors, whose output is far smaller."""

import torch
from torch.nn.functional import pad

from stagepipe.payload.packing import ALIGNMENT
from stagepipe.payload.types import OmniPayload
from stagepipe.protocol.caching import CacheEntry, CacheRules
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages.base import Job, Stage, StageContext
from stagepipe.stages.diffusion.checkpoint import load_tokenizer
from stagepipe.stages.diffusion.encoder import tokenize
from stagepipe.stages.loading.components import Component
from stagepipe.stages.ltx2.family import TEXT_TOKENS, Ltx2Component, read_family
from stagepipe.stages.ltx2.guidance import needs_pass

_ENTRY = "cache.prompt"


class Ltx2Encoder(Stage):
    """Hands on the video's text, the sound's text and a mask, each with a row for the negative prompt first, if used.

    The connectors take both prompts as one batch, which decides their rounding. So the two are cached as one.
    """

    role = "encoder"

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._family = read_family(context.model)
        self._gemma_component = Component(context, "text_encoder", torch.bfloat16)
        self._connectors_component = Ltx2Component(context, "connectors", torch.bfloat16)

    def output_size(self) -> SizeRule:
        token = sum(self._family.text_widths) * torch.float32.itemsize + torch.int64.itemsize
        return SizeRule(fixed=2 * TEXT_TOKENS * token + 3 * ALIGNMENT)

    def cache_rules(self) -> CacheRules:
        fields = "prompt", "negative_prompt", "guidance_scale", "arguments"
        entry = CacheEntry(depends_on=fields, max_bytes=self.output_size().fixed)
        return CacheRules(entries={_ENTRY: entry}, is_whole_output=True)

    def components(self) -> tuple[str, ...]:
        return "tokenizer", "text_encoder", "connectors"

    def weight_bytes(self) -> int:
        return self._gemma_component.weight_bytes() + self._connectors_component.weight_bytes()

    def load(self) -> None:
        self._tokenizer = tokenizer = load_tokenizer(self.context)
        tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
        self._gemma = self._gemma_component.load().base_model  # Its logits would be half a gigabyte a prompt.
        self._connectors = self._connectors_component.load()

    def warm_up(self, job: Job) -> None:
        self.run(job, OmniPayload())

    def run(self, job: Job, payload: OmniPayload) -> OmniPayload:
        return OmniPayload(cache={"prompt": job.cached(_ENTRY, lambda: self._encode(job))})

    def _encode(self, job: Job) -> tuple[torch.Tensor, ...]:
        fields = ["prompt"]
        if needs_pass(job.request, "negative"):
            fields.insert(0, "negative_prompt")
        elif job.request.negative_prompt:
            job.warnings.append("negative_prompt was ignored because no guidance scale is above 1")
        layers, masks = zip(*(self._layers(job, field) for field in fields), strict=True)
        return tuple(self._connectors(torch.cat(layers).to(self._connectors.dtype), torch.cat(masks)))

    def _layers(self, job: Job, field: str) -> tuple[torch.Tensor, torch.Tensor]:
        # Positions are relative and padding is masked, so leaving it out of Gemma's pass changes only the rounding.
        text, is_padded = getattr(job.request, field).strip(), self.context.numerics == "reference"
        tokens = tokenize(job, field, self._tokenizer, text, TEXT_TOKENS, is_padded).to(self.context.device)
        ids, mask = tokens.input_ids, tokens.attention_mask
        output = self._gemma(input_ids=ids, attention_mask=mask, output_hidden_states=True, use_cache=False)
        layers, padding = torch.stack(output.hidden_states, dim=-1).flatten(2), TEXT_TOKENS - ids.shape[1]
        return pad(layers, (0, 0, padding, 0)), pad(mask, (padding, 0))
