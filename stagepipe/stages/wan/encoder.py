"""A prompt and a reference image to what the denoiser is conditioned on."""

import torch

from stagepipe.errors import StartupError
from stagepipe.payload.types import Embed, OmniPayload
from stagepipe.protocol.caching import CacheEntry, CacheRules
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages.base import Job, Stage, StageContext
from stagepipe.stages.components import Component, component_class
from stagepipe.stages.wan import internals
from stagepipe.stages.wan.family import TEXT_TOKENS, read_family
from stagepipe.stages.wan.image_encoder import ImageEncoder
from stagepipe.stages.wan.options import EncoderOptions


class WanEncoder(Stage):
    """Hands on only the rows of real tokens. The padding rows are zero, and the denoiser puts them back."""

    Options = EncoderOptions

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._family = read_family(context.model)
        self._component = Component(context, "text_encoder", torch.bfloat16, offload=context.options.offload)
        self._images = ImageEncoder(context, self._family) if self._family.image_input else None

    def output_size(self) -> SizeRule:
        return self._family.payload_size(latents=0, conditions=True)

    def cache_rules(self) -> CacheRules:
        most = TEXT_TOKENS * self._family.text_width * torch.float32.itemsize
        entries = {
            "embed.prompt": CacheEntry(depends_on=("prompt",), max_bytes=most),
            "embed.negative_prompt": CacheEntry(depends_on=("negative_prompt",), max_bytes=most, only_if="is_guided"),
        }
        return CacheRules(entries=entries, is_whole_output=True, unless="has_image")

    def components(self) -> tuple[str, ...]:
        return "tokenizer", "text_encoder", *(self._images.components() if self._images else ())

    def weight_bytes(self) -> int:
        return self._component.weight_bytes() + (self._images.weight_bytes() if self._images else 0)

    def load(self) -> None:
        folder = self.context.model.folder / "tokenizer"
        if not any((folder / name).is_file() for name in ("tokenizer.json", "spiece.model")):
            raise StartupError(f"the tokenizer's vocabulary is missing from {folder}")
        self._tokenizer = component_class(self.context, "tokenizer").from_pretrained(folder, local_files_only=True)
        self._model = self._component.load()
        if self._images:
            self._images.load()

    def warm_up(self, job: Job) -> None:
        self.run(job, OmniPayload())

    def run(self, job: Job, payload: OmniPayload) -> OmniPayload:
        request = job.request
        prompt = self._embedding(job, "prompt")
        negative = self._embedding(job, "negative_prompt") if request.is_guided else None
        payload = OmniPayload(embed=Embed(prompt=prompt, negative_prompt=negative))
        if self._images and (image := job.reference_image()):
            payload.embed.image = self._images.embedding(image)
            payload.image_latent = self._images.latent(image, request)
        return payload

    def _embedding(self, job: Job, field: str) -> torch.Tensor:
        return job.cached(f"embed.{field}", lambda: self._encode(job, field, getattr(job.request, field)))

    def _encode(self, job: Job, field: str, text: str) -> torch.Tensor:
        text = internals.clean_prompt(text)
        tokens = self._tokenizer(
            [text],
            # The mask keeps padding out of every real row, so leaving it off changes only the rounding.
            padding="max_length" if self.context.numerics == "reference" else False,
            max_length=TEXT_TOKENS,
            truncation=True,
            return_attention_mask=True,
            return_tensors="pt",
        )
        length = int(tokens.attention_mask.sum())
        if length == TEXT_TOKENS and len(self._tokenizer(text, verbose=False).input_ids) > TEXT_TOKENS:
            job.warnings.append(f"{field} was cut to the model's {TEXT_TOKENS} tokens")
        device = self.context.device
        hidden: torch.Tensor = self._model(tokens.input_ids.to(device), tokens.attention_mask.to(device))[0]
        return hidden[:, :length]
