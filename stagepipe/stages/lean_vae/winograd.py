"""Takes a wide 3x3 convolution with a quarter of the multiplications, by Winograd's F(4x4, 3x3).

On a CPU such a layer is bound by arithmetic, and oneDNN multiplies every tap. A GPU is left to cuDNN.
"""

import functools
import math

import torch
from torch import Tensor

_TILE, _PATCH = 4, 6
"""A tile of the output needs a patch of the input that is a pixel larger on each side."""
_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0)
_TILES_AT_ONCE = 192
_FEWEST_TILES, _FEWEST_CHANNELS = 64, 128
"""With fewer, the transforms cost more than they save."""
_MOST_WEIGHTS = 2**23
"""A transformed kernel is four times as large."""


def _values_at_the_points(terms: int) -> Tensor:
    """From a polynomial's coefficients. The last point is infinity."""
    rows = [[point**power for power in range(terms)] for point in _POINTS] + [[0.0] * (terms - 1) + [1.0]]
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


@functools.cache
def _transforms() -> list[Tensor]:
    """Of a kernel, of a patch, and back to a tile. Each acts on both axes at once."""
    of_kernel, of_patch, of_tile = map(_values_at_the_points, (3, _PATCH, _TILE))
    along_one_axis = of_kernel, of_patch.inverse().T, of_tile.T
    return [torch.kron(one.contiguous(), one.contiguous()).float() for one in along_one_axis]


def pays_for(kernel: Tensor, frame: Tensor) -> bool:
    is_large = kernel.shape[0] >= _FEWEST_CHANNELS and frame.shape[1] * frame.shape[2] >= _FEWEST_TILES * _TILE**2
    return is_large and kernel.shape[2:] == (3, 3) and kernel.numel() <= _MOST_WEIGHTS


def transformed(kernel: Tensor) -> Tensor:
    """(outputs, inputs, 3, 3) to (36, outputs, inputs)."""
    taps = kernel.permute(2, 3, 0, 1).reshape(9, -1)
    return (_transforms()[0] @ taps).view(-1, *kernel.shape[:2])


def convolve(frame: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """`frame` is (batch, height, width, channels), and gets a border of zeros. `kernel` is `transformed`."""
    (batch, height, width, channels), outputs = frame.shape, kernel.shape[1]
    rows, columns = math.ceil(height / _TILE), math.ceil(width / _TILE)
    result = frame.new_empty(batch, rows, _TILE, columns, _TILE, outputs)
    (_, of_patch, to_tile), top = _transforms(), 0
    for band in result.split(max(_TILES_AT_ONCE // columns, 1), dim=1):
        bordered = frame.new_zeros(batch, _TILE * band.shape[1] + 2, _TILE * columns + 2, channels)
        seen, first = frame[:, max(top - 1, 0) : top + bordered.shape[1] - 1], int(top == 0)
        bordered[:, first : first + seen.shape[1], 1 : width + 1] = seen
        patches = bordered.unfold(1, _PATCH, _TILE).unfold(2, _PATCH, _TILE).permute(4, 5, 0, 1, 2, 3)
        products = (of_patch @ patches.reshape(_PATCH**2, -1)).view(_PATCH**2, -1, channels) @ kernel.mT
        tiles = (to_tile @ products.flatten(1)).view(_TILE, _TILE, batch, -1, columns, outputs)
        torch.add(tiles.permute(2, 3, 0, 4, 1, 5), bias, out=band)
        top += _TILE * band.shape[1]
    return result.view(batch, _TILE * rows, _TILE * columns, outputs)[:, :height, :width].contiguous()
