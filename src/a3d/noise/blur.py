"""The blurs, and the elastic warp."""

import numpy as np
import torch
from torch import Tensor

from a3d.core import seeding
from a3d.noise.filters import correlated, gaussian, positions, sampled, streaked, truncated, zoomed


def gaussian_blur(images: Tensor, key: Tensor, width: float) -> Tensor:
    return gaussian(images, width)


def defocus_blur(images: Tensor, key: Tensor, radius: float, softness: float) -> Tensor:
    half, rim = max(8, int(radius)), 1 if radius <= 8 else 2
    squares = torch.arange(-half, half + 1, device=images.device).square()
    disk = (squares[:, None] + squares <= radius**2).float()
    kernel, empty = gaussian(disk / disk.sum(), softness, rim / softness, "mirror"), max(0, half - int(radius) - rim)
    return correlated(images, kernel[None, empty : 2 * half + 1 - empty, empty : 2 * half + 1 - empty], "mirror")


def motion_blur(images: Tensor, key: Tensor, radius: int, width: float) -> Tensor:
    return streaked(images, radius, width, 90 * seeding.uniform(key, ()) - 45)


def zoom_blur(images: Tensor, key: Tensor, step: float, count: int) -> Tensor:
    total = 2 * images
    for factor in np.arange(1, 1 + step * (count - 0.5), step)[1:]:  # Its round-off decides some of the crops.
        total += zoomed(images, factor)
    return total.div_(count + 1)


def glass_blur(images: Tensor, key: Tensor, width: float, reach: int, passes: int) -> Tensor:
    pixels = truncated(gaussian(images, width)).flatten(2)
    for number in range(passes):
        pixels = pixels.gather(2, _scanned(seeding.fold(key, number), images.shape[2:], reach).expand_as(pixels))
    return gaussian(pixels.view_as(images) / 255, width)


def _scanned(key: Tensor, shape: torch.Size, reach: int) -> Tensor:
    """Where each pixel's value comes from, once a backward scan has overwritten each with a random neighbour.

    A neighbour that the scan has passed already holds a copy. Chains of copies are followed all at once, by doubling.
    """
    (height, width), size, span = shape, shape.numel(), 2 * reach
    draws = seeding.uniform(key, (max(0, height - span), max(0, width - span))).mul_(span * span).floor_()
    jumps = draws.new_zeros(len(key), height, width)
    jumps[:, reach + 1 : height - reach + 1, reach + 1 : width - reach + 1] = (
        (draws / span).floor_().mul_(width - span).add_(draws).sub_(reach * (width + 1))
    )
    jumps, own = jumps.flatten(1), torch.arange(size, device=key.device)
    sources, ends = jumps.long().add_(own), jumps.clamp_(min=0).long().add_(own)
    while not (further := ends.gather(1, ends)).equal(ends):
        ends = further
    return sources.gather(1, ends)[:, None]


def elastic_transform(images: Tensor, key: Tensor, strength: float, width: float, jitter: float) -> Tensor:
    """A random affine map, then a smooth random field of displacements."""
    (rows, columns), arm = images.shape[2:], max(1, min(images.shape[2:]) // 3)
    before = images.new_tensor([[arm, arm], [arm, -arm], [-arm, -arm]]) + images.new_tensor([columns // 2, rows // 2])
    after = before + jitter * (2 * seeding.uniform(key, (3, 2)) - 1)
    backwards, _ = torch.linalg.solve_ex(
        torch.cat([after, torch.ones_like(after[..., :1])], 2), before.expand_as(after)
    )
    grid = positions(images)
    images = sampled(images, (grid.flatten(0, 1) @ backwards).view(-1, rows, columns, 2), "mirror")
    draws = seeding.uniform(seeding.fold(key, 1), (2, rows, columns)).sub_(0.5)
    field = gaussian(draws, width, 3, "symmetric").permute(0, 2, 3, 1)
    return sampled(images, grid[..., :2].add(field, alpha=2 * strength), "symmetric")
