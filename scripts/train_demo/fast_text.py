"""Conditioning on 12 text tokens that equals conditioning on the stock pipeline's 512.

The pipeline pads each prompt's embedding with zeros, and the transformer attends to all of them. As they are alike,
one of them stands for the rest, with its weight in the softmax multiplied by their number.
"""

import math

import torch
from diffusers import WanPipeline
from torch import Tensor, nn
from torch.nn import functional

STOCK_TOKENS, TOKENS = 512, 12


def embed(pipeline: WanPipeline, prompts: list[str]) -> Tensor:
    tokens = pipeline.tokenizer(prompts, padding="max_length", max_length=TOKENS, return_tensors="pt")
    if tokens.attention_mask[:, -1].any():
        raise ValueError(f"a prompt must leave the last of its {TOKENS} tokens for the padding: {prompts}")
    states = pipeline.text_encoder(tokens.input_ids, tokens.attention_mask).last_hidden_state
    return states * tokens.attention_mask[..., None]


class FoldedAttention:
    """An attention processor for both kinds of attention in a Wan block."""

    def __call__(
        self, attn: nn.Module, x: Tensor, text: Tensor | None, _mask: None, rotary: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        source = x if text is None else text
        projections = attn.norm_q(attn.to_q(x)), attn.norm_k(attn.to_k(source)), attn.to_v(source)
        query, key, value = (projection.unflatten(2, (attn.heads, -1)) for projection in projections)
        if rotary is not None:
            turn = torch.complex(rotary[0][..., ::2].float(), rotary[1][..., ::2].float())
            query, key = _rotate(query, turn), _rotate(key, turn)
        scores = query.transpose(1, 2) @ key.permute(0, 2, 3, 1) * query.shape[-1] ** -0.5
        if text is not None:
            scores = scores + functional.pad(torch.tensor([math.log(STOCK_TOKENS - TOKENS + 1)]), (TOKENS - 1, 0))
        return attn.to_out[0]((scores.softmax(-1) @ value.transpose(1, 2)).transpose(1, 2).flatten(2))


def _rotate(x: Tensor, turn: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turn).flatten(-2)
