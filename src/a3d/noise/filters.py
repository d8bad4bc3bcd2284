"""Blurs and warps of NCHW float images, batched, at any size and on any device."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

Border = Literal["edge", "mirror", "symmetric"]
"""Beyond `abc` lies `ccc`, `bab` or `cba`."""
_QUICK = sorted(odd * 2**power for odd in (1, 3, 5, 9, 15) for power in range(1, 20))
"""Lengths at which a Fourier transform is fast."""


def inside(positions: Tensor, size: int, border: Border) -> Tensor:
    """The pixel that stands in for each position, however far outside it lies."""
    if border == "edge" or size == 1:
        return positions.clamp(0, size - 1)
    period = 2 * size - 2 * (border == "mirror")
    positions = positions % period
    return positions.minimum(period - positions - int(border == "symmetric"))


@lru_cache(64)
def _blurring(size: int, width: float, radius: int, border: Border, device: torch.device) -> Tensor:
    taps = torch.arange(-radius, radius + 1)
    weights = (-0.5 * (taps / width).square()).softmax(0)
    weights[weights < 1e-12] = 0  # Their products would be denormal, which is very slow.
    sources = inside(torch.arange(size)[:, None] + taps, size, border)
    return torch.zeros(size, size).scatter_add_(1, sources, weights.expand(size, -1)).to(device)


def gaussian(images: Tensor, width: float, cut: float = 4, border: Border = "edge") -> Tensor:
    """A Gaussian blur of this standard deviation, cut off at `cut` times it."""
    if not (radius := int(cut * width + 0.5)):
        return images.clone()
    down, across = (_blurring(size, width, radius, border, images.device) for size in images.shape[-2:])
    return down @ (images @ across.T)


def correlated(images: Tensor, kernels: Tensor, border: Border) -> Tensor:
    """Each image filtered with its own kernel, or all with one. Kernels are square, with an odd side."""
    radius, (height, width) = kernels.shape[-1] // 2, images.shape[2:]
    sizes = [_QUICK[bisect_left(_QUICK, size + 2 * radius)] for size in (height, width)]
    rows, columns = (
        inside(torch.arange(padded, device=images.device) - radius, size, border)
        for padded, size in zip(sizes, (height, width), strict=True)
    )
    padded = images.gather(3, columns.expand(*images.shape[:3], -1)).index_select(2, rows)
    spectrum = torch.fft.rfft2(padded).mul_(torch.fft.rfft2(kernels.flip(1, 2), sizes)[:, None])
    return torch.fft.irfft2(spectrum, sizes)[..., 2 * radius : 2 * radius + height, 2 * radius : 2 * radius + width]


def streaked(images: Tensor, radius: int, width: float, degrees: Tensor) -> Tensor:
    """ImageMagick's motion blur: a one-sided Gaussian streak of 2 radius + 1 taps, at each image's own angle."""
    reach = min(2 * radius, math.ceil(5 * width))
    taps, angles = torch.arange(reach + 1, device=images.device), degrees.deg2rad()[:, None]
    rows, columns = ((taps * part - 0.5).ceil().long() + reach for part in (angles.sin(), angles.cos()))
    weights, side = (-0.5 * (taps / width).square()).softmax(0).expand_as(rows), 2 * reach + 1
    kernels = weights.new_zeros(len(rows), side * side).scatter_add_(1, rows * side + columns, weights)
    return correlated(images, kernels.view(-1, side, side), "edge")


def zoomed(images: Tensor, factor: float) -> Tensor:
    """The centre, enlarged bilinearly to the same size."""
    parts = [math.ceil(size / factor) for size in images.shape[2:]]
    larger = [round(part * factor) for part in parts]
    return centre(F.interpolate(centre(images, parts), larger, mode="bilinear", align_corners=True), images.shape[2:])


def centre(images: Tensor, size: Sequence[int]) -> Tensor:
    top, left = ((whole - part) // 2 for whole, part in zip(images.shape[-2:], size, strict=True))
    return images[..., top : top + size[0], left : left + size[1]]


def positions(images: Tensor) -> Tensor:
    """Each pixel's (column, row, 1), of shape (height, width, 3)."""
    rows, columns = (torch.arange(size, dtype=torch.float32, device=images.device) for size in images.shape[2:])
    return F.pad(torch.stack(torch.meshgrid(columns, rows, indexing="xy"), 2), [0, 1], value=1)


def sampled(images: Tensor, at: Tensor, border: Literal["black", "mirror", "symmetric"]) -> Tensor:
    """The bilinear value at each (column, row) of `at`, which has shape ([images,] height, width, 2)."""
    sizes, corners = at.new_tensor(images.shape[:1:-1]), border == "mirror"
    grid = at * (2 / (sizes - 1).clamp(min=1)) - 1 if corners else (2 * at + 1) / sizes - 1
    padding = "zeros" if border == "black" else "reflection"
    return F.grid_sample(images, grid.expand(len(images), -1, -1, -1), padding_mode=padding, align_corners=corners)


def luma(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def coloured(colours: Tensor, like: Tensor) -> Tensor:
    """NCHW colours from 0 to 255, as they appear in those images: from 0 to 1, and grey if they are."""
    colours = colours.to(like.device) / 255
    return colours if like.shape[1] == 3 else luma(colours)


def floats(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float32, memory_format=torch.contiguous_format).mul_(1 / 255)


def truncated(images: Tensor) -> Tensor:
    """As bytes, rounded down like the released sets; but round-off never costs a level. It overwrites `images`."""
    return images.mul_(255).add_(1e-3).clamp_(0, 255).short().byte()  # A CPU does the two steps in vectors.
