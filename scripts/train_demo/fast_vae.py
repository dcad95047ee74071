"""The stock VAE's mathematics on its own weights, arranged for training on a CPU.

Diffusers goes through a clip one latent frame at a time. Here the whole clip goes at once, and every tensor is
(clip, time, row, column, channel). The middle block's attention is left out: `model.py` makes it an identity.
"""

import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResample
from torch import Tensor, nn
from torch.nn import functional


def encode(vae: AutoencoderKLWan, clips: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the log-variance of the latents."""
    encoder = vae.encoder
    patches = clips.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 1, 2, 4, 6, 5, 3).flatten(4)
    x = _causal(encoder.conv_in, patches)
    for block in [*encoder.down_blocks, *encoder.mid_block.resnets]:
        x = _downsample(block, x) if isinstance(block, WanResample) else _residual(block, x)
    x = _causal(encoder.conv_out, _activate(encoder.norm_out, x))
    mean, log_variance = _causal(vae.quant_conv, x).chunk(2, dim=-1)
    return mean, log_variance


def decode(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """Not clamped to [-1, 1], so that a pixel beyond the range still has a gradient."""
    decoder = vae.decoder
    x = _causal(decoder.conv_in, _causal(vae.post_quant_conv, latents))
    for block in decoder.mid_block.resnets:
        x = _residual(block, x)
    for level in decoder.up_blocks:
        for block in level.resnets:
            x = _residual(block, x)
        for block in level.upsamplers or ():
            x = _upsample(block, x)
    patches = _causal(decoder.conv_out, _activate(decoder.norm_out, x))
    return patches.unflatten(4, (3, 2, 2)).permute(0, 1, 2, 6, 3, 5, 4).flatten(4, 5).flatten(2, 3)


def _residual(block: nn.Module, x: Tensor) -> Tensor:
    shortcut = x if isinstance(block.conv_shortcut, nn.Identity) else _causal(block.conv_shortcut, x)
    x = _causal(block.conv1, _activate(block.norm1, x))
    return shortcut + _causal(block.conv2, _activate(block.norm2, x))


def _downsample(block: WanResample, x: Tensor) -> Tensor:
    """Halves space and time. The first frame stays a frame of its own."""
    conv = block.resample[1]
    x = _per_frame(functional.pad(x, (0, 0, 0, 1, 0, 1)), conv.weight, conv.bias, stride=2)
    return torch.cat([x[:, :1], _over_time(block.time_conv, [x[:, :-2:2], x[:, 1:-1:2], x[:, 2::2]])], dim=1)


def _upsample(block: WanResample, x: Tensor) -> Tensor:
    """Doubles space and time. The first frame stays a frame of its own."""
    pairs = _causal(block.time_conv, x[:, 1:]).unflatten(4, (2, -1))
    x = torch.cat([x[:, :1], pairs.movedim(4, 2).flatten(1, 2)], dim=1)
    x = x[:, :, :, None, :, None].expand(-1, -1, -1, 2, -1, 2, -1).flatten(4, 5).flatten(2, 3)
    conv = block.resample[1]
    return _per_frame(x, conv.weight, conv.bias)


def _activate(norm: nn.Module, x: Tensor) -> Tensor:
    return functional.silu(functional.rms_norm(x, x.shape[-1:], norm.gamma.flatten(), eps=1e-24))


def _causal(conv: nn.Conv3d, x: Tensor) -> Tensor:
    frames, reach = x.shape[1], conv.kernel_size[0]
    padded = functional.pad(x, (0, 0, 0, 0, 0, 0, reach - 1, 0))
    return _over_time(conv, [padded[:, start : start + frames] for start in range(reach)])


def _over_time(conv: nn.Conv3d, taps: list[Tensor]) -> Tensor:
    """A 3D convolution as a 2D one with the frames side by side as channels, which a CPU runs several times faster."""
    return _per_frame(torch.cat(taps, dim=-1), conv.weight.transpose(1, 2).flatten(1, 2), conv.bias)


def _per_frame(x: Tensor, weight: Tensor, bias: Tensor, stride: int = 1) -> Tensor:
    padding = weight.shape[-1] // 2 if stride == 1 else 0
    pictures = functional.conv2d(x.flatten(0, 1).permute(0, 3, 1, 2), weight, bias, stride, padding)
    return pictures.permute(0, 2, 3, 1).unflatten(0, x.shape[:2])
