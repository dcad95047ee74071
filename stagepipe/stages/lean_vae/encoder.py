"""Takes each frame through the whole of a Wan VAE's encoder before the next, and skips work on a frame that repeats."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stagepipe.stages.lean_vae.layers import CausalCache, attended, convolve, kernel_of, pointwise

_REACH = 2
"""How many earlier frames a causal convolution sees."""


def encode(vae: Any, frames: Sequence[Tensor]) -> Tensor:
    """Frames of (batch, 3, height, width) to the latents' means and log-variances.

    Where one tensor is given many times in a row, a layer computes only until all that it remembers is that tensor.
    """
    encoder, cache = vae.encoder, CausalCache(len(frames))
    stream = _each(partial(_patched, vae.config.get("patch_size") or 1), 0, frames)
    stream = _each(partial(cache.causal, encoder.conv_in), _REACH, stream)
    for layer in encoder.down_blocks:
        stream = _through(cache, layer, stream)
    stream = _each(partial(cache.middle, encoder.mid_block), 4 * _REACH, stream)
    stream = _each(partial(cache.causal, encoder.conv_out, norm=encoder.norm_out), _REACH, stream)
    return pointwise(vae.quant_conv, torch.stack(list(stream), dim=1)).permute(0, 4, 1, 2, 3).contiguous()


def frames_of(clip: Tensor) -> list[Tensor]:
    """The frames of (batch, 3, frames, height, width). One that equals the one before is the very same tensor."""
    frames = list(clip.unbind(2))
    for index in range(1, 0 if clip.is_meta else len(frames)):
        if torch.equal(frames[index], frames[index - 1]):
            frames[index] = frames[index - 1]
    return frames


def _each(compute: Callable[[Tensor], Tensor], reach: int, frames: Iterable[Tensor]) -> Iterator[Tensor]:
    """`compute` depends on its frame and on `reach` earlier ones."""
    for frame, repeats in _with_repeats(frames):
        if repeats <= reach:
            result = compute(frame)
        yield result


def _with_repeats(frames: Iterable[Tensor]) -> Iterator[tuple[Tensor, int]]:
    last, repeats = None, 0
    for frame in frames:
        last, repeats = frame, repeats + 1 if frame is last else 0
        yield frame, repeats


def _through(cache: CausalCache, layer: Any, frames: Iterator[Tensor]) -> Iterator[Tensor]:
    if hasattr(layer, "avg_shortcut"):
        return _through_block(cache, layer, frames)
    if hasattr(layer, "conv1"):
        return _each(partial(cache.residual, layer), 2 * _REACH, frames)
    if hasattr(layer, "to_qkv"):
        return _each(partial(attended, layer), 0, frames)
    frames = _each(partial(_halved, layer.resample[1]), 0, frames)
    return _halved_in_time(cache, layer.time_conv, frames) if layer.mode == "downsample3d" else frames


def _through_block(cache: CausalCache, block: Any, frames: Iterator[Tensor]) -> Iterator[Tensor]:
    """Wan 2.2 adds the mean of a block's last inputs to each of its outputs."""
    given: list[Tensor] = []

    def noted(frame: Tensor) -> Tensor:
        given.append(frame)
        return frame

    frames = map(noted, frames)
    for layer in filter(None, (*block.resnets, block.downsampler)):
        frames = _through(cache, layer, frames)
    for frame in frames:
        yield frame + _averaged(block.avg_shortcut, given)
        given.clear()


def _averaged(shortcut: Any, frames: list[Tensor]) -> Tensor:
    side, blanks = shortcut.factor_s, [torch.zeros_like(frames[0])] * (shortcut.factor_t - len(frames))
    by_patch = torch.stack([*blanks, *frames], dim=-1).unflatten(2, (-1, side)).unflatten(1, (-1, side))
    groups = torch.unflatten(by_patch.permute(0, 1, 3, 5, 6, 2, 4).flatten(3), 3, (shortcut.out_channels, -1))
    return groups.mean(dim=-1)


def _patched(side: int, frame: Tensor) -> Tensor:
    by_patch: Tensor = frame.unflatten(3, (-1, side)).unflatten(2, (-1, side))
    return by_patch.permute(0, 2, 4, 1, 5, 3).flatten(3)


def _halved(layer: Any, frame: Tensor) -> Tensor:
    """Stock pads below and on the right only, which a convolution cannot do by itself."""
    return convolve(functional.pad(frame, (0, 0, 0, 1, 0, 1)), layer.weight, layer.bias, padding=0, stride=2)


def _halved_in_time(cache: CausalCache, layer: Any, frames: Iterator[Tensor]) -> Iterator[Tensor]:
    """The first frame passes as it is. After that, every second frame ends a window of three."""
    for index, (frame, repeats) in enumerate(_with_repeats(frames)):
        window = cache.remember(layer, frame)
        if index == 0:
            yield frame
        elif index % 2 == 0:
            if repeats < _REACH + 2:
                result = convolve(window, kernel_of(layer), layer.bias)
            yield result
