"""Computes a Wan transformer's pass with few trips through memory, on Diffusers' own modules.

The model and its blocks keep their classes and arguments, so offloading, step caches and Ulysses still find them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stagepipe.stages.wan import internals
from stagepipe.stages.wan.self_attention import RotaryAttention
from stagepipe.stages.wan.text_attention import Attended, CachedTextAttention

_first_attention: ContextVar[list[Tensor] | None] = ContextVar("first_attention", default=None)


class Timesteps(NamedTuple):
    """Holds the embedded timesteps of a pass: one for each prompt, or one for its first frame and one for the rest."""

    values: Tensor
    """In float32, of (prompts, timesteps, kinds, width)."""
    leading: int
    """How many of the tokens at hand take the first of two timesteps."""


class LeanFeedForward(torch.nn.Module):
    """Takes the place of a block's feed-forward network, with its layers under the same names.

    Its halves are called apart, so that its input is freed before its output is made.
    """

    def __init__(self, net: Any, may_fuse: bool) -> None:
        super().__init__()
        self.net = net
        self._is_fused = may_fuse and internals.is_plain(net[0].proj)

    def widen(self, tokens: Tensor) -> Tensor:
        layer = self.net[0].proj
        if self._is_fused and not internals.has_adapters(layer):
            return internals.linear_and_gelu(layer, tokens)
        wide: Tensor = torch.ops.aten.gelu_(layer(tokens), approximate="tanh")
        return wide

    def narrow(self, wide: Tensor) -> Tensor:
        result: Tensor = self.net[2](wide)
        return result


class FirstAttention:
    """Computes the first block's self-attention apart from the rest of the block, so that a pass can leave it out.

    Every pass takes this way, or one that computes it and one that reuses it could round differently when compiled.
    """

    def __init__(self, block: Any) -> None:
        self._block = block

    def forward(self, tokens: Tensor, to: Attended, timesteps: Timesteps, turn: Tensor) -> Tensor:
        """It takes a block's arguments, so that it can be compiled like one."""
        shift, scale, *_ = (self._block.scale_shift_table + timesteps.values).unbind(2)
        return _self_attention(self._block, tokens, shift, scale, timesteps.leading, turn)

    def attach(self) -> None:
        self._block.forward = partial(self._run_block, self._block.forward)

    def _run_block(self, rest: Callable[..., Tensor], *arguments: Any) -> Tensor:
        shared = _first_attention.get()
        change = shared[0] if shared else self.forward(*arguments)
        if shared is not None:
            shared[:] = [change]
        return rest(*arguments, change)


def install(model: Any, device: torch.device, keeps_weights: bool, is_resident: bool) -> None:
    """The model is on the host. `keeps_weights` is false if its linear layers are yet to be changed to fp8.

    A GPU gets fused matrix products wherever a layer is a plain one.
    """
    may_fuse = keeps_weights and device.type != "cpu"
    model.forward = partial(_pass, model)
    for block in model.blocks:
        block.attn1.set_processor(RotaryAttention(block.attn1, may_fuse, device if is_resident else None))
        block.attn2.set_processor(CachedTextAttention())
        block.ffn = LeanFeedForward(block.ffn.net, may_fuse)
        block.forward = partial(_block, block)


@contextmanager
def sharing_first_attention(passes: int) -> Iterator[None]:
    """For a step's passes. They differ only in their text, which enters after the first block's self-attention.

    Its result is kept until the step ends, so that the first step, on which memory is counted, holds as much as any.
    """
    token = _first_attention.set([] if passes > 1 else None)
    try:
        yield
    finally:
        _first_attention.reset(token)


def _pass(model: Any, latents: Tensor, timestep: Tensor, text: Tensor, image: Tensor | None, skipped: int) -> Tensor:
    """`timestep` is (prompts, 1 or 2). `skipped` counts the tokens before this rank's part of a split pass."""
    patch = model.config.patch_size
    grid = [size // side for size, side in zip(latents.shape[2:], patch, strict=True)]
    turn = torch.stack([table[..., ::2].float() for table in model.rope(latents)], dim=-1)  # Each value is there twice.
    tokens = model.patch_embedding(latents).flatten(2).transpose(1, 2).contiguous()
    count = timestep.shape[1]
    embedded, projected, text, image = model.condition_embedder(timestep.flatten(), text, image, count)
    rows = text if image is None else torch.cat([image, text], dim=1)
    leading = max(grid[1] * grid[2] - skipped, 0) if count > 1 else 0
    timesteps = Timesteps(projected.unflatten(2, (6, -1)).float(), leading)
    for block in model.blocks:
        tokens = block(tokens, rows, timesteps, turn)
    shift, scale = (model.scale_shift_table + embedded[:, :, None].float()).unbind(2)
    patches: Tensor = model.proj_out(_modulated(model.norm_out, tokens, shift, scale, leading))
    by_patch = patches.reshape(len(latents), *grid, *patch, -1).permute(0, 7, 1, 4, 2, 5, 3, 6)
    return by_patch.reshape(len(latents), -1, *latents.shape[2:])


def _self_attention(block: Any, tokens: Tensor, shift: Tensor, scale: Tensor, leading: int, turn: Tensor) -> Tensor:
    change: Tensor = block.attn1(_modulated(block.norm1, tokens, shift, scale, leading), rotary_emb=turn)
    return change


def _block(
    block: Any, tokens: Tensor, to: Attended, timesteps: Timesteps, turn: Tensor, change: Tensor | None = None
) -> Tensor:
    """`change` is the self-attention's, if it is known. No argument changes in place, as a step cache keeps them."""
    shift, scale, gate, late_shift, late_scale, late_gate = (block.scale_shift_table + timesteps.values).unbind(2)
    leading = timesteps.leading
    if change is None:
        change = _self_attention(block, tokens, shift, scale, leading, turn)
    tokens = _gated(tokens, change, gate, leading)
    del change
    tokens += block.attn2(_normalised(block.norm2, tokens), to)
    change = block.ffn.narrow(block.ffn.widen(_modulated(block.norm3, tokens, late_shift, late_scale, leading)))
    return _gated(tokens, change, late_gate, leading)


def _normalised(norm: Any, tokens: Tensor) -> Tensor:
    if isinstance(norm, torch.nn.Identity):
        return tokens
    dtype = torch.float32 if torch.compiler.is_compiling() else tokens.dtype
    weight, bias = norm.weight.to(dtype), norm.bias.to(dtype)
    return functional.layer_norm(tokens.to(dtype), weight.shape, weight, bias, norm.eps).type_as(tokens)


def _modulated(norm: Any, tokens: Tensor, shift: Tensor, scale: Tensor, leading: int) -> Tensor:
    """The modulation is the norm's own weight and bias, which its kernel applies in float32 before it rounds."""
    width = tokens.shape[-1:]
    if torch.compiler.is_compiling():  # The compiler makes one kernel of this, for any number of prompts.
        shift, scale = (_for_each_token(values, tokens, leading) for values in (shift, scale))
        return (functional.layer_norm(tokens.float(), width, eps=norm.eps) * (1 + scale) + shift).type_as(tokens)
    results = []
    for rows, weights, biases in zip(tokens, (1 + scale).type_as(tokens), shift.type_as(tokens), strict=True):
        results.append(result := functional.layer_norm(rows, width, weights[-1], biases[-1], norm.eps))
        if leading:
            result[:leading] = functional.layer_norm(rows[:leading], width, weights[0], biases[0], norm.eps)
    return results[0][None] if len(results) == 1 else torch.stack(results)


def _gated(tokens: Tensor, change: Tensor, gate: Tensor, leading: int) -> Tensor:
    if torch.compiler.is_compiling():
        return (tokens + change * _for_each_token(gate, tokens, leading)).type_as(tokens)
    # The gate stays in float32. Rounding it would cost more accuracy than all else here, and save nothing.
    result = torch.addcmul(tokens, change, gate[:, -1:], out=torch.empty_like(tokens))
    if leading:
        result[:, :leading] = torch.addcmul(tokens[:, :leading], change[:, :leading], gate[:, :1])
    return result


def _for_each_token(values: Tensor, tokens: Tensor, leading: int) -> Tensor:
    if not leading:
        return values[:, -1:]
    is_leading = torch.arange(tokens.shape[1], device=tokens.device)[:, None] < leading
    return torch.where(is_leading, values[:, :1], values[:, 1:])
