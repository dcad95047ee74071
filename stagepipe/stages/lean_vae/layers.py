"""Computes the layers of a Wan VAE one frame at a time, on frames of (batch, height, width, channels)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stagepipe.stages.lean_vae import winograd

_EPSILON = 1e-24
"""The square of the least length that stock divides by."""
_VECTOR_RUN = 32
"""A CPU kernel takes this many adjacent values at once and the rest singly. In a window, only channels are adjacent."""


def lay_out(half: torch.nn.Module) -> None:
    """Stores each kernel in the order in which `convolve` reads it. Its shape and values stay, so stock still runs."""
    for layer in half.modules():
        if isinstance(layer, torch.nn.Conv3d):
            layer.weight.data = layer.weight.data.permute(0, 3, 4, 2, 1).contiguous().permute(0, 4, 3, 1, 2)
        elif isinstance(layer, torch.nn.Conv2d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)


def kernel_of(layer: Any) -> Tensor:
    """A kernel over several frames, as a 2D one over their channels side by side."""
    kernel: Tensor = layer.weight
    return kernel.transpose(1, 2).flatten(1, 2) if kernel.ndim == 5 else kernel


def convolve(frame: Tensor, kernel: Tensor, bias: Tensor | None, padding: int = 1, stride: int = 1) -> Tensor:
    if kernel.shape[-1] == 1:
        return functional.linear(frame, kernel.flatten(1), bias)
    planes = frame.permute(0, 3, 1, 2)
    if kernel.is_mkldnn:
        planes = torch.ops.mkldnn._convolution_pointwise(
            planes, kernel, bias, (padding, padding), (stride, stride), (1, 1), 1, "none", [], ""
        )
    elif _suits_onednn(frame):
        # For a small input torch would choose its own convolution, which is much slower.
        planes = torch.mkldnn_convolution(planes, kernel, bias, (padding, padding), (stride, stride), (1, 1), 1)
    else:
        planes = functional.conv2d(planes, kernel, bias, stride, padding)
    return planes.permute(0, 2, 3, 1)


def _suits_onednn(frame: Tensor) -> bool:
    return frame.is_cpu and frame.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def _for_many_calls(kernel: Tensor, frames: Tensor) -> Tensor:
    """At every call oneDNN reorders the kernel, which for one that outweighs its input doubles the time."""
    if not _suits_onednn(frames) or kernel.numel() < frames.numel():
        return kernel
    shape = frames.permute(0, 3, 1, 2).shape
    reordered: Tensor = torch.ops.mkldnn._reorder_convolution_weight(kernel, (1, 1), (1, 1), (1, 1), 1, shape)
    return reordered


def pointwise(layer: Any, frame: Tensor) -> Tensor:
    return convolve(frame, kernel_of(layer), layer.bias)


def normalised(norm: Any, frame: Tensor) -> Tensor:
    gain = norm.gamma.view(-1)
    if frame.is_cpu and frame.dtype == torch.float32:  # There rms_norm is not one kernel, but six.
        length = torch.linalg.vector_norm(frame, dim=-1, keepdim=True).clamp_min_(_EPSILON**0.5)
        scaled: Tensor = (frame * (norm.scale / length)).mul_(gain)
        return scaled
    return functional.rms_norm(frame, gain.shape, gain, _EPSILON)


def attended(block: Any, frame: Tensor) -> Tensor:
    query, key, value = pointwise(block.to_qkv, normalised(block.norm, frame)).flatten(1, 2)[:, None].chunk(3, dim=-1)
    mixed = functional.scaled_dot_product_attention(query, key, value)
    return pointwise(block.proj, mixed.reshape(frame.shape)).add_(frame)


class Window:
    """Holds the last three frames that a causal convolution was given, side by side in each pixel's channels.

    The window slides along its storage by one frame's channels at each step. That turns each pixel's newer frames into
    its older ones, and the next pixel's oldest into room for its newest. So no frame is ever moved.
    """

    def __init__(self, like: Tensor, frames: int) -> None:
        self.storage = like.new_zeros(3 * like.numel() + frames * like.shape[-1])
        self._shape = like.shape
        self._start = 0

    def advance(self) -> Tensor:
        """The room for the next frame."""
        self._start += self._shape[-1]
        return self.frames[..., -self._shape[-1] :]

    @property
    def frames(self) -> Tensor:
        return self.storage[self._start : self._start + 3 * self._shape.numel()].view(*self._shape[:-1], -1)


class CausalCache:
    """Holds what one clip's causal convolutions remember. No method changes the frame that it is given."""

    def __init__(self, frames: int) -> None:
        """No layer may be given more than that many `frames`."""
        self._frames = frames
        self._windows: dict[object, Window] = {}
        self._kernels: dict[object, Tensor] = {}

    def remember(self, layer: Any, frame: Tensor) -> Tensor:
        """The layer's window, which now ends with this frame."""
        if layer not in self._windows:
            self._windows[layer] = Window(frame, self._frames)
        window = self._windows[layer]
        window.advance().copy_(frame)
        return window.frames

    def causal(self, layer: Any, frame: Tensor, norm: Any = None) -> Tensor:
        """The convolution's next frame. With `norm`, it is taken of the normalised and activated input."""
        if norm is not None:
            frame = normalised(norm, frame)
        if layer not in self._windows:  # Only zeros come before a first frame, so a third of the kernel is enough.
            frame = frame.contiguous() if norm is None else functional.silu(frame, inplace=True)
            if self._frames > 1:
                self.remember(layer, frame)
            return convolve(frame, kernel_of(layer)[:, -frame.shape[-1] :], layer.bias)
        window = self._windows[layer]
        if norm is None:
            window.advance().copy_(frame)
        elif frame.is_cpu and frame.shape[-1] % _VECTOR_RUN:
            window.advance().copy_(functional.silu(frame, inplace=True))
        else:
            torch.ops.aten.silu.out(frame, out=window.advance())
        del frame
        frames, kernel = window.frames, kernel_of(layer)
        is_wide = _suits_onednn(frames) and winograd.pays_for(kernel, frames)
        if layer not in self._kernels:
            self._kernels[layer] = winograd.transformed(kernel) if is_wide else _for_many_calls(kernel, frames)
        return (winograd.convolve if is_wide else convolve)(frames, self._kernels[layer], layer.bias)

    def residual(self, block: Any, frame: Tensor) -> Tensor:
        change = self.causal(block.conv2, self.causal(block.conv1, frame, block.norm1), block.norm2)
        is_kept = isinstance(block.conv_shortcut, torch.nn.Identity)
        return change.add_(frame if is_kept else pointwise(block.conv_shortcut, frame))

    def middle(self, block: Any, frame: Tensor) -> Tensor:
        first, second = block.resnets
        return self.residual(second, attended(block.attentions[0], self.residual(first, frame)))

    def move_to(self, device: torch.device) -> None:
        for window in self._windows.values():
            window.storage = window.storage.to(device)
