"""Makes previews without a VAE, by a linear map from a latent pixel's channels to its colour."""

from collections.abc import Callable

import torch

COLOUR_MAP = "latent_colour_map"
"""Its key in `StageContext.published`."""

ColourMap = list[list[float]]
"""A row of red, green and blue for each channel, and a last row that is added."""

_SPARE_SWATCHES = 16
_CPU_SWATCH_PIXELS, _GPU_SWATCH_PIXELS = 16, 32


def swatch_side(device: torch.device, spatial_ratio: int) -> int:
    """Larger swatches are less skewed by their edges, but a real VAE on a CPU would take minutes over them."""
    pixels = _CPU_SWATCH_PIXELS if device.type == "cpu" else _GPU_SWATCH_PIXELS
    return max(-(-pixels // spatial_ratio), 2)  # Reflected padding needs two.


def fit_colour_map(channels: int, side: int, decode: Callable[[torch.Tensor], torch.Tensor]) -> ColourMap:
    """Least squares on flat swatches. `decode` takes (n, channels, side, side) latents to (n, 3, h, w) in -1..1."""
    count = channels + _SPARE_SWATCHES
    noise = torch.randn(count, channels, generator=torch.Generator().manual_seed(0))
    # Centred, uncorrelated channels of unit variance: few swatches suffice, and the fit is a plain average.
    values = torch.linalg.qr(noise - noise.mean(dim=0)).Q * count**0.5
    pixels = decode(values[:, :, None, None].expand(-1, -1, side, side))
    colours = (pixels.float().mean(dim=(2, 3)).cpu() + 1) * 127.5
    return [*(values.T @ colours / count).tolist(), colours.mean(dim=0).tolist()]


def paint(latent: torch.Tensor, colour_map: ColourMap) -> torch.Tensor:
    """(channels, height, width) to uint8 (height, width, 3), on the CPU."""
    rows = torch.tensor(colour_map)
    colours = latent.float().cpu().permute(1, 2, 0) @ rows[:-1] + rows[-1]
    return colours.nan_to_num().round().clamp(0, 255).to(torch.uint8)
