"""Takes each frame through the whole of a Wan VAE's decoder before the next."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stagepipe.stages.lean_vae.layers import CausalCache, convolve, kernel_of, pointwise

FoldedKernels = dict[object, Tensor]


class ClipDecoder:
    """Decodes one clip, or one tile of it, a latent frame at a time."""

    def __init__(self, vae: Any, latent_frames: int, folded: FoldedKernels | None = None) -> None:
        """The tiles of a clip share what is `folded`."""
        self.cache = CausalCache(1 + (latent_frames - 1) * 2 ** sum(vae.config.temperal_downsample))
        self._vae = vae
        self._folded = {} if folded is None else folded
        self._is_first = True

    def decode(self, latent: Tensor) -> Tensor:
        """(batch, channels, height, width) to (batch, channels, frames, height, width), before `finished`."""
        decoder, cache = self._vae.decoder, self.cache
        frame = cache.causal(decoder.conv_in, pointwise(self._vae.post_quant_conv, latent.permute(0, 2, 3, 1)))
        frames: Iterable[Tensor] = [cache.middle(decoder.mid_block, frame)]
        for block in decoder.up_blocks:
            frames = self._through(block, frames)
        pixels = torch.stack([cache.causal(decoder.conv_out, frame, decoder.norm_out) for frame in frames], dim=1)
        self._is_first = False
        return pixels.permute(0, 4, 1, 2, 3)

    def _through(self, block: Any, frames: Iterable[Tensor]) -> Iterator[Tensor]:
        upsampler = block.upsampler if hasattr(block, "upsampler") else (block.upsamplers or [None])[0]
        shortcut = getattr(block, "avg_shortcut", None)
        for frame in frames:
            copies = None if shortcut is None else _duplicated(shortcut, frame)
            for resnet in block.resnets:
                frame = self.cache.residual(resnet, frame)
            if upsampler is None:
                yield frame
                continue
            for place, small in self._in_time(upsampler, frame):
                yield self._doubled(upsampler.resample[1], small, None if copies is None else copies[place])

    def _in_time(self, upsampler: Any, frame: Tensor) -> Iterator[tuple[int, Tensor]]:
        """The frames that this one becomes, each with its place among them. A clip's first stays single."""
        if self._is_first or upsampler.mode != "upsample3d":
            yield -1, frame
            return
        layer = upsampler.time_conv
        window = self.cache.remember(layer, frame)
        for place, (kernel, bias) in enumerate(zip(kernel_of(layer).chunk(2), layer.bias.chunk(2), strict=True)):
            yield place, convolve(window, kernel, bias)

    def _doubled(self, layer: Any, frame: Tensor, shortcut: Tensor | None) -> Tensor:
        """Each of the four pixels that a pixel becomes is a 2x2 convolution of the small frame.

        A transposed convolution would do the same, but cuDNN may sum that in an order that varies.
        """
        if layer not in self._folded:
            self._folded[layer] = _fold(layer.weight)
        (batch, height, width, _), channels = frame.shape, layer.out_channels
        corners = convolve(frame, self._folded[layer], None).contiguous()
        clip, row, column, _ = corners.stride()
        shape = batch, height, 2, width, 2, channels
        interleaved = corners.as_strided(shape, (clip, row, row + 2 * channels, column, column + channels, 1))
        doubled = torch.add(interleaved, layer.bias, out=frame.new_empty(shape))
        return (doubled if shortcut is None else doubled.add_(shortcut)).view(batch, 2 * height, 2 * width, channels)


def decode_by_frame(vae: Any, latents: Tensor) -> Iterator[Tensor]:
    """The pixels of each latent frame in turn."""
    decoder = ClipDecoder(vae, latents.shape[2])
    return (finished(vae, decoder.decode(latent)) for latent in latents.unbind(2))


def finished(vae: Any, pixels: Tensor) -> Tensor:
    """Spreads out the patches, in a VAE that has them, and clamps to -1..1."""
    if side := vae.config.get("patch_size"):
        by_patch = pixels.unflatten(1, (-1, side, side)).permute(0, 1, 4, 5, 3, 6, 2)
        pixels = by_patch.flatten(5, 6).flatten(3, 4)
    return pixels.clamp_(-1, 1)


def _fold(kernel: Tensor) -> Tensor:
    """Adds up the taps of a 3x3 kernel that fall on copies of one pixel. The four 2x2 kernels lie one after another."""
    taps = functional.pad(kernel.permute(0, 2, 3, 1).float(), (0, 0, 1, 1, 1, 1))
    taps = taps[:, 1:] + taps[:, :-1]
    taps = (taps[:, :, 1:] + taps[:, :, :-1]).to(kernel.dtype)
    by_corner: Tensor = taps.unflatten(2, (2, 2)).unflatten(1, (2, 2)).permute(2, 4, 0, 1, 3, 5)
    return by_corner.flatten(0, 2).permute(0, 3, 1, 2)


def _duplicated(shortcut: Any, frame: Tensor) -> Tensor:
    """Wan 2.2's shortcut for each frame that this one becomes, in the shape of `_doubled`'s sum."""
    repeated = frame[..., None].expand(*frame.shape, shortcut.repeats)
    return repeated.reshape(*frame.shape[:-1], -1, shortcut.factor_t, 2, 2).permute(4, 0, 1, 5, 2, 6, 3)
