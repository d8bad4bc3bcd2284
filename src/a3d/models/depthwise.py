"""A depthwise convolution whose derivatives, of every order, are fast on a CPU.

PyTorch's own are up to 50 times slower than the forward pass for wide or dilated kernels, and its second derivative
loops over the channels. But sum(gradient * conv(features, kernel)) is linear in each of its three tensors, so every
derivative is one of three functions that give one tensor from the other two. Each is a forward convolution.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_input, conv2d_weight
from torch.overrides import has_torch_function_unary


class _Geometry(NamedTuple):
    shape: torch.Size
    size: int
    stride: int
    padding: int
    dilation: int


def _output(at: _Geometry, features: Tensor, kernel: Tensor) -> Tensor:
    return F.conv2d(features, kernel, None, at.stride, at.padding, at.dilation, len(kernel))


def _features(at: _Geometry, output: Tensor, kernel: Tensor) -> Tensor:
    if not output.is_cpu:
        return conv2d_input(at.shape, kernel, output, at.stride, at.padding, at.dilation, len(kernel))
    if at.stride > 1:
        spread = torch.empty(at.shape, dtype=output.dtype, memory_format=torch.channels_last).zero_()
        spread[..., :: at.stride, :: at.stride] = output
        output = spread
    return F.conv2d(output, kernel.flip(2, 3), None, 1, at.padding, at.dilation, len(kernel))


def _kernel(at: _Geometry, output: Tensor, features: Tensor) -> Tensor:
    count, channels = at.shape[:2]
    if at.padding == 1 or not output.is_cpu:  # A plain 3x3 kernel is the one case that a CPU does fast.
        shape = channels, 1, at.size, at.size
        return conv2d_weight(features, shape, output, at.stride, at.padding, at.dilation, channels)
    planes, kernels = features.contiguous().flatten(0, 1)[None], output.contiguous().flatten(0, 1)[:, None]
    sums = F.conv2d(planes, kernels, None, at.dilation, at.padding, at.stride, count * channels)
    return sums[..., : at.size, : at.size].reshape(count, channels, 1, at.size, at.size).sum(0)


class _Third(torch.autograd.Function):
    """Of (output, features, kernel), the one at the position `missing`, from the other two."""

    @staticmethod
    def forward(context: Any, geometry: _Geometry, missing: int, first: Tensor, second: Tensor) -> Tensor:
        context.geometry, context.missing = geometry, missing
        context.save_for_backward(first, second)
        return (_output, _features, _kernel)[missing](geometry, first, second)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        trio, given = list(context.saved_tensors), [at for at in range(3) if at != context.missing]
        trio.insert(context.missing, gradient)
        slopes = (
            _Third.apply(context.geometry, at, *trio[:at], *trio[at + 1 :]) if needed else None
            for at, needed in zip(given, context.needs_input_grad[2:], strict=True)
        )
        return None, None, *slopes


class Depthwise(nn.Conv2d):
    def __init__(self, channels: int, size: int, stride: int, dilation: int) -> None:
        super().__init__(channels, channels, size, stride, dilation * (size // 2), dilation, channels, bias=False)
        self._steps = size, stride, dilation * (size // 2), dilation

    def forward(self, features: Tensor) -> Tensor:
        # Whatever watches or exports a pass sees a stock convolution.
        watched = has_torch_function_unary(features) or torch.jit.is_tracing() or torch.compiler.is_compiling()
        return super().forward(features) if watched else self.convolve(features, self.weight)

    def convolve(self, features: Tensor, kernel: Tensor) -> Tensor:
        """With this layer's geometry, and any number of channels."""
        if torch.is_autocast_enabled(kind := features.device.type):
            features, kernel = (tensor.to(torch.get_autocast_dtype(kind)) for tensor in (features, kernel))
        return _Third.apply(_Geometry(features.shape, *self._steps), 0, features, kernel)
