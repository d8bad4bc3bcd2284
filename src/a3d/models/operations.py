"""The operations of a DARTS cell (Liu, Simonyan and Yang 2019)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from a3d.models.depthwise import Depthwise


def tidy(features: Tensor) -> Tensor:
    """Their gradient will be channels-last. Slices and concatenations leave it in layouts that slow all before them."""
    if torch.is_grad_enabled() and features.requires_grad:
        features.register_hook(
            lambda slope: None if slope is None else slope.contiguous(memory_format=torch.channels_last)
        )
    return features


def projection(inputs: int, outputs: int, *, affine: bool) -> nn.Sequential:
    return nn.Sequential(nn.ReLU(), nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs, affine=affine))


class Halving(nn.Module):
    """Halves the resolution with two strided 1x1 convolutions, one pixel apart. Odd sizes round up."""

    def __init__(self, inputs: int, outputs: int, *, affine: bool) -> None:
        super().__init__()
        self.even, self.odd = (nn.Conv2d(inputs, outputs // 2, 1, bias=False) for _ in range(2))
        self.norm = nn.BatchNorm2d(outputs, affine=affine)

    def forward(self, features: Tensor) -> Tensor:
        features = tidy(F.relu(features))
        shifted = F.pad(features[..., 1::2, 1::2], [0, features.shape[3] % 2, 0, features.shape[2] % 2])
        return self.norm(torch.cat([self.even(features[..., ::2, ::2]), self.odd(shifted)], 1))


def _depthwise(kernel: int, dilation: int, channels: int, stride: int, affine: bool) -> nn.Sequential:
    return nn.Sequential(
        nn.ReLU(),
        Depthwise(channels, kernel, stride, dilation),
        nn.Conv2d(channels, channels, 1, bias=False),
        nn.BatchNorm2d(channels, affine=affine),
    )


def _separable(kernel: int, channels: int, stride: int, affine: bool) -> nn.Module:
    return _depthwise(kernel, 1, channels, stride, affine) + _depthwise(kernel, 1, channels, 1, affine)


def _skip(channels: int, stride: int, affine: bool) -> nn.Module:
    return nn.Identity() if stride == 1 else Halving(channels, channels, affine=affine)


OPERATIONS: dict[str, Callable[[int, int, bool], nn.Module]] = {
    "max_pool_3x3": lambda channels, stride, affine: nn.MaxPool2d(3, stride, 1),
    "avg_pool_3x3": lambda channels, stride, affine: nn.AvgPool2d(3, stride, 1, count_include_pad=False),
    "skip_connect": _skip,
    "sep_conv_3x3": partial(_separable, 3),
    "sep_conv_5x5": partial(_separable, 5),
    "dil_conv_3x3": partial(_depthwise, 3, 2),
    "dil_conv_5x5": partial(_depthwise, 5, 2),
}
"""Each makes a module from (channels, stride, affine). The eighth operation, `none`, needs no module."""
