"""Decodes a clip in the overlapping tiles that Diffusers would, and blends them as it does."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagepipe.stages.lean_vae.decoder import ClipDecoder, FoldedKernels, finished

_HOST = torch.device("cpu")


class Tiles(NamedTuple):
    """Gives the height and width of a tile, and the steps from one tile to the next, in latent pixels."""

    size: tuple[int, int]
    stride: tuple[int, int]


def decode_in_tiles(vae: Any, latents: Tensor, tiles: Tiles, span: int) -> Iterator[Tensor]:
    """The pixels of `span` latent frames at a time. They are the same whatever the span.

    Together the tiles remember more than a whole frame would, so between its turns a tile's cache is on the host.
    """
    count, height, width = latents.shape[2:]
    folded: FoldedKernels = {}
    decoders: dict[tuple[int, int], ClipDecoder] = {}

    def tile(top: int, left: int, first: int) -> Tensor:
        decoder = decoders.pop((top, left)) if first else ClipDecoder(vae, count, folded)
        decoder.cache.move_to(latents.device)
        own = latents[:, :, first : first + span, top : top + tiles.size[0], left : left + tiles.size[1]]
        pixels = torch.cat([decoder.decode(latent) for latent in own.unbind(2)], dim=2)
        if first + span < count:
            decoder.cache.move_to(_HOST)
            decoders[top, left] = decoder
        return pixels

    scale = 2 ** len(vae.config.temperal_downsample)
    step_down, step_across = (scale * stride for stride in tiles.stride)
    for first in range(0, count, span):
        rows: list[Tensor] = []
        above: list[Tensor] = []
        for top in range(0, height, tiles.stride[0]):
            row = [tile(top, left, first) for left in range(0, width, tiles.stride[1])]
            for place, pixels in enumerate(row):
                if above:
                    _blend(above[place], pixels, scale * tiles.size[0] - step_down, dim=3)
                if place:
                    _blend(row[place - 1], pixels, scale * tiles.size[1] - step_across, dim=4)
            rows.append(torch.cat([pixels[..., :step_down, :step_across] for pixels in row], dim=4))
            above = row
        yield finished(vae, torch.cat(rows, dim=3))


def _blend(before: Tensor, tile: Tensor, overlap: int, dim: int) -> None:
    """Fades the start of `tile` in from the end of the one `before` it."""
    overlap = min(before.shape[dim], tile.shape[dim], overlap)
    shares = (torch.arange(overlap, device=tile.device) / overlap).view(overlap, *[1] * (4 - dim))
    start = tile.narrow(dim, 0, overlap)
    start.copy_(torch.lerp(before.narrow(dim, before.shape[dim] - overlap, overlap).float(), start.float(), shares))
