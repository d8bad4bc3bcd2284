"""Points that fool the surrogates under small crops, and so tend to fool other models too (Xie et al. 2019)."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from a3d.attacks.access.oracle import Oracle, View
from a3d.attacks.goal import Batch
from a3d.attacks.losses import LOSSES
from a3d.core.threat import Threat, unit

CROP = 0.15
"""The most that is cut from each edge."""


def transferred(
    surrogates: Sequence[Oracle], threat: Threat, batch: Batch, point: Tensor, steps: int, salt: int
) -> Tensor:
    """Ascend from `point` with momentum, by steps that could cross the ball. ReLUs' corners are rounded."""
    loss = LOSSES["l1" if batch.targeted else "ce" if batch.rival is None else "hinge"]
    draws, momentum = random.Random(salt), torch.zeros_like(point)
    for _ in range(steps):
        for surrogate in surrogates:
            margins = [
                min(int(draws.random() * (CROP * side + 1)), (side - 1) // 2)
                for side in point.shape[2:]
                for _ in range(2)
            ]
            oracle = surrogate.draft().soft(0.3)
            oracle = replace(oracle, view=partial(_cropped, oracle.view, margins))
            momentum += unit(oracle.evaluate(batch, point, loss, gradient=True).gradient)
        point = threat.project(point.add(threat.steepest(momentum), alpha=3 * threat.eps / steps), batch.origin)
    return point


def _cropped(view: View, margins: Sequence[int], images: Tensor) -> Tensor:
    (top, bottom, left, right), (height, width) = margins, images.shape[2:]
    return view(
        F.interpolate(images[..., top : height - bottom, left : width - right], (height, width), mode="bilinear")
    )
