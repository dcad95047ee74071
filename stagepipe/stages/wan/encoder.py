"""Turns a prompt and the given frames to what the denoiser is conditioned on."""

from typing import Any

import torch
from PIL import Image

from stagepipe.media.uploads import crop_to_aspect
from stagepipe.payload.types import OmniPayload
from stagepipe.protocol.memory import OFFLOAD_ENCODER, Measure
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.diffusion.encoder import TextModelEncoder, tokenize
from stagepipe.stages.wan import internals
from stagepipe.stages.wan.family import TEXT_TOKENS, read_family
from stagepipe.stages.wan.image_encoder import ImageEncoder
from stagepipe.stages.wan.options import WanEncoderOptions

_WORD_TABLE = ("shared", "encoder.embed_tokens")


class WanEncoder(TextModelEncoder):
    """Encodes prompts with UMT5.

    Hands on only the rows of real tokens. The padding rows are zero, and the denoiser puts them back.
    """

    Options = WanEncoderOptions

    def __init__(self, context: StageContext) -> None:
        super().__init__(context, torch.bfloat16, context.options.offload)
        self._family = read_family(context.model)
        self._images = ImageEncoder(context, self._family) if self._family.image_input else None

    def output_size(self) -> SizeRule:
        return self._family.payload_size(latents=0, conditions=True)

    def embedding_bytes(self) -> int:
        return TEXT_TOKENS * self._family.text_width * torch.float32.itemsize

    def components(self) -> tuple[str, ...]:
        return *super().components(), *(self._images.components() if self._images else ())

    def weight_bytes(self) -> int:
        text = self._component.weight_bytes(without=_WORD_TABLE if self.context.options.offload else ())
        return text + (self._images.weight_bytes() if self._images else 0)

    def prepare(self, model: Any) -> None:
        """An offloaded encoder looks words up on the host. Their table is larger than five of its blocks."""
        if self.context.options.offload:
            self._word_table = model.get_input_embeddings()
            model.shared = model.encoder.embed_tokens = None

    def load(self) -> None:
        super().load()
        if self._images:
            self._images.load()

    def memory_measures(self) -> tuple[Measure, ...]:
        return (OFFLOAD_ENCODER,)

    def trace(self, job: Job) -> None:
        ids = torch.ones(1, TEXT_TOKENS, dtype=torch.long, device=self.context.device)
        self._hidden_states(ids, ids)
        if self._images and (frames := _given_frames(job)):
            self._images.latent(frames, job.request)

    def run(self, job: Job, payload: OmniPayload) -> OmniPayload:
        output = super().run(job, payload)
        if self._images and (frames := _given_frames(job)):
            output.embed.image = self._images.embedding(frames)
            output.image_latent = self._images.latent(frames, job.request)
        return output

    def encode(self, job: Job, field: str, text: str) -> torch.Tensor:
        # The mask keeps padding out of every real row, so leaving it off changes only the rounding.
        pad = self.context.numerics == "reference"
        tokens = tokenize(job, field, self._tokenizer, internals.clean_prompt(text), TEXT_TOKENS, pad)
        return self._hidden_states(tokens.input_ids, tokens.attention_mask)[:, : int(tokens.attention_mask.sum())]

    def _hidden_states(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        device = self.context.device
        if self.context.options.offload:
            words = {"inputs_embeds": self._word_table(ids).to(device)}
        else:
            words = {"input_ids": ids.to(device)}
        hidden: torch.Tensor = self._model(**words, attention_mask=mask.to(device))[0]
        return hidden


def _given_frames(job: Job) -> list[Image.Image]:
    first, last = job.reference_image(), job.last_frame()
    if first is None:
        return []
    return [first] if last is None else [first, crop_to_aspect(last, job.request.width, job.request.height)]
