"""Batched augmentation, seeded per image."""

import torch
from torch import Tensor
from torch.nn import functional as F

from a3d.core import seeding


def shift(images: Tensor, key: Tensor, *, flip: bool) -> Tensor:
    """Move each image by up to an eighth of its side (4 of 32 pixels), padding with black; mirror half if `flip`."""
    count, _, height, width = images.shape
    pad, draws = min(height, width) // 8, seeding.uniform(key, (3,))
    top, left = (draws[:, :2] * (2 * pad + 1)).long().unbind(1)
    rows = top[:, None] + torch.arange(height, device=key.device)
    columns = left[:, None] + torch.arange(width, device=key.device)
    if flip:
        columns = torch.where(draws[:, 2:] < 0.5, columns.flip(1), columns)
    which = torch.arange(count, device=key.device)[:, None, None]
    return F.pad(images, [pad] * 4)[which, :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def cut_out(images: Tensor, key: Tensor, share: float, colour: tuple[float, ...]) -> Tensor:
    """Paint over a square around a random pixel, clipped at the border (DeVries and Taylor 2017)."""
    half, centres = share * min(images.shape[2:]) / 2, seeding.uniform(key, (2, 1))
    rows, columns = (
        (torch.arange(size, device=key.device) + 0.5 - (centres[:, axis] * size).floor()).abs() < half
        for axis, size in enumerate(images.shape[2:])
    )
    return torch.where((rows[:, :, None] & columns[:, None])[:, None], images.new_tensor(colour).view(-1, 1, 1), images)
