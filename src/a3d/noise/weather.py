"""Snow and fog."""

import torch
from torch import Tensor

from a3d.core import seeding
from a3d.noise.filters import luma, streaked, zoomed


def snow(images: Tensor, key: Tensor, mean: float, deviation: float, zoom: float, least: float, *fall: float) -> Tensor:
    angles = -135 + 90 * seeding.uniform(seeding.fold(key, 1), ())
    return snowed(images, flakes(images, key, mean, deviation, zoom, least), angles, *fall)


def flakes(images: Tensor, key: Tensor, mean: float, deviation: float, zoom: float, least: float) -> Tensor:
    field = zoomed(seeding.normal(key, (1, *images.shape[2:])).mul_(deviation).add_(mean), zoom)
    return torch.threshold(field, least, 0).clamp_(max=1).mul_(255).floor_().div_(255)


def snowed(images: Tensor, flakes: Tensor, degrees: Tensor, radius: float, width: float, kept: float) -> Tensor:
    streaks = streaked(flakes, int(radius), width, degrees)
    glare = images.maximum(1.5 * luma(images) + 0.5)
    return glare.lerp_(images, kept).add_(streaks + streaks.flip(2, 3))


def fog(images: Tensor, key: Tensor, density: float, decay: float) -> Tensor:
    height, width = images.shape[2:]
    haze = _plasma(key, max(1, (max(height, width) - 1).bit_length()), decay)[:, None, :height, :width]
    brightest = images.amax((1, 2, 3), keepdim=True)
    return images.add(haze, alpha=density).mul_(brightest / (brightest + density))


def _plasma(key: Tensor, levels: int, decay: float) -> Tensor:
    """Diamond-square noise from 0 to 1, on a torus whose side is 2 ** levels."""
    draws, field = seeding.uniform(key, (4**levels,)).sub_(0.5), torch.zeros(len(key), 1, 1, device=key.device)
    for level in range(levels):
        side = 2**level
        noise = draws[:, side**2 : 4 * side**2].mul(decay ** (-2 * level)).view(-1, 3, side, side).unbind(1)
        across, down = field + field.roll(-1, 2), field + field.roll(-1, 1)
        centres = noise[0].add(across + across.roll(-1, 1), alpha=0.25)
        corners, field = field, field.new_empty(len(key), 2 * side, 2 * side)
        field[:, ::2, ::2], field[:, 1::2, 1::2] = corners, centres
        field[:, ::2, 1::2] = noise[1].add(across + centres + centres.roll(1, 1), alpha=0.25)
        field[:, 1::2, ::2] = noise[2].add(down + centres + centres.roll(1, 2), alpha=0.25)
    field -= field.amin((1, 2), keepdim=True)
    return field.div_(field.amax((1, 2), keepdim=True))
