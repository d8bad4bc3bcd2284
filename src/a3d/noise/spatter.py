"""Drops of water and mud. The water's shading follows OpenCV's steps, in tensor code."""

import torch
from torch import Tensor
from torch.nn import functional as F

from a3d.core import seeding
from a3d.noise.filters import coloured, gaussian

WATER, MUD = (torch.tensor(colour).view(1, 3, 1, 1) for colour in ([175, 238, 238], [63, 42, 20]))
_FARTHEST = 20


def spatter(
    images: Tensor, key: Tensor, mean: float, deviation: float, blur: float, least: float, amount: float, mud: bool
) -> Tensor:
    field = drops(images, key, mean, deviation, blur, least)
    if not mud:
        return wet(images, field, amount)
    return images.lerp(coloured(MUD, images), torch.threshold(gaussian(field.sign_(), amount), 0.8, 0))


def drops(images: Tensor, key: Tensor, mean: float, deviation: float, blur: float, least: float) -> Tensor:
    field = gaussian(seeding.normal(key, (1, *images.shape[2:])), blur).mul_(deviation).add_(mean)
    return torch.threshold(field, least, 0)


def wet(images: Tensor, drops: Tensor, amount: float) -> Tensor:
    liquid = (255 * drops).short() & 255  # The benchmark lets values above 1 wrap around.
    a, b, _, d, e, f, _, h, i = _around(_equalised(_box(_distances(_canny(liquid, 50, 150))).long()), "reflect")
    relief = (e + f + h - b - d).add_(i - a, alpha=2).clamp_(0, 255)
    shine = _box(relief).round_().mul_(liquid)
    shine *= amount / shine.amax((1, 2, 3), keepdim=True).clamp_(min=1)
    return images.addcmul(shine, coloured(WATER, images))


def _around(planes: Tensor, border: str) -> list[Tensor]:
    """Each pixel's 3x3 neighbourhood, row by row."""
    height, width = planes.shape[2:]
    padded = F.pad(planes, [1] * 4, border)
    return [padded[..., row : row + height, column : column + width] for row in range(3) for column in range(3)]


def _box(planes: Tensor) -> Tensor:
    padded = F.pad(planes, [1] * 4, "reflect")
    rows = (padded[..., :-2] + padded[..., 1:-1]).add_(padded[..., 2:])
    return (rows[:, :, :-2] + rows[:, :, 1:-1]).add_(rows[:, :, 2:]) / 9


def _canny(levels: Tensor, low: int, high: int) -> Tensor:
    """1 on the edges, and 0 elsewhere. Comparisons are written as arithmetic, which a CPU does in vectors."""

    def exceeds(a: Tensor, b: Tensor | int) -> Tensor:
        return (a - b).clamp_(0, 1)

    a, b, c, d, _, f, g, h, i = _around(levels, "replicate")
    dx, dy = (c - a + i - g).add_(f - d, alpha=2), (g - a + i - c).add_(h - b, alpha=2)
    wide, tall = dx.abs(), dy.abs()
    a, b, c, d, size, f, g, h, i = _around(wide + tall, "constant")
    flat, steep = exceeds(12 * wide, 29 * tall), exceeds(12 * tall, 29 * wide)  # 12 / 29 is tan 22.5 degrees.
    falling = (dx.sign_() * dy.sign_()).clamp_(min=0)
    rivals = (falling * a.maximum(i)).addcmul_(1 - falling, c.maximum(g)).mul_(1 - flat - steep)
    rivals.addcmul_(flat, d.maximum(f - 1)).addcmul_(steep, b.maximum(h - 1))
    weak = exceeds(size, rivals.clamp_(min=low))
    edges, weak = exceeds(size, high).mul_(weak).byte(), weak.byte()
    while not (grown := _dilated(_dilated(edges) & weak) & weak).equal(edges):
        edges = grown
    return edges


def _dilated(mask: Tensor) -> Tensor:
    padded = F.pad(mask, [1] * 4)
    rows = padded[..., :-2] | padded[..., 1:-1] | padded[..., 2:]
    return rows[:, :, :-2] | rows[:, :, 1:-1] | rows[:, :, 2:]


def _distances(edges: Tensor) -> Tensor:
    """From each pixel to the nearest edge, up to a limit: first within each row, then across the rows."""
    near = (1 - edges).mul_(_FARTHEST)
    for step in (1, 2, 4, 8, 16):
        padded = F.pad(near + step, [step, step], value=_FARTHEST)
        near = near.minimum(padded[..., : -2 * step]).minimum(padded[..., 2 * step :])
    squares, height = near.short().square_(), near.shape[2]
    padded = F.pad(squares, [0, 0, _FARTHEST, _FARTHEST], value=_FARTHEST**2)
    for step in range(1, _FARTHEST):
        above, below = (padded.narrow(2, _FARTHEST + offset, height) for offset in (-step, step))
        torch.minimum(squares, above.minimum(below).add_(step**2), out=squares)
    return squares.float().sqrt_()


def _equalised(levels: Tensor) -> Tensor:
    flat = levels.flatten(1)
    counts = flat.new_zeros(len(flat), _FARTHEST + 1).scatter_add_(1, flat, flat.new_ones(1).expand_as(flat))
    above = counts.cumsum(1) - counts.gather(1, flat.amin(1, keepdim=True))
    return (255 * above / above[:, -1:].clamp(min=1)).round().short().gather(1, flat).view_as(levels)
