"""Noise that strikes each channel of each pixel by itself."""

from functools import lru_cache

import torch
from torch import Tensor

from a3d.core import seeding

_QUANTILES = 4096


def gaussian_noise(images: Tensor, key: Tensor, deviation: float) -> Tensor:
    return seeding.normal(key, images.shape[1:]).mul_(deviation).add_(images)


def speckle_noise(images: Tensor, key: Tensor, deviation: float) -> Tensor:
    return seeding.normal(key, images.shape[1:]).mul_(deviation).add_(1).mul_(images)


def impulse_noise(images: Tensor, key: Tensor, share: float) -> Tensor:
    draws = seeding.uniform(key, images.shape[1:]).sub_(0.5)
    return draws.mul_(1 / (0.5 - share / 2)).trunc_().add_(images)  # A push of 1 or more ends at the edge of the box.


def shot_noise(images: Tensor, key: Tensor, photons: int) -> Tensor:
    quantiles = seeding.uniform(key, images.shape[1:]).mul_(_QUANTILES).floor_()
    entries = quantiles.add_((images * 255).round_(), alpha=_QUANTILES).int()
    return _poisson(photons, images.device).index_select(0, entries.flatten()).view_as(images) / photons


@lru_cache(16)
def _poisson(photons: int, device: torch.device) -> Tensor:
    """The quantiles of the count at each of the 256 levels, up to the count that gives white."""
    means = torch.arange(256.0).double()[:, None] * photons / 255
    below = torch.special.gammaincc(torch.arange(1.0, photons + 1).double(), means)
    steps = torch.zeros(256, _QUANTILES + 1, dtype=torch.int16)
    steps.scatter_add_(1, (below * _QUANTILES).round().long(), torch.ones_like(below, dtype=torch.int16))
    return steps[:, :-1].cumsum(1, dtype=torch.int16).flatten().to(device)
