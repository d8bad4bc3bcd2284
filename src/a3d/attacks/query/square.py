"""Square Attack (Andriushchenko et al. 2020): random search that changes one square window at a time."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache
from typing import Annotated, ClassVar, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from a3d.attacks.access.oracle import Seen
from a3d.attacks.attack import Job
from a3d.attacks.goal import Batch, Found
from a3d.attacks.loop import Rule
from a3d.attacks.losses import LossName
from a3d.attacks.query.base import Query
from a3d.core import rows, seeding
from a3d.core.geometry import TINY
from a3d.core.threat import unit

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


class _Best(NamedTuple):
    point: Tensor
    loss: Tensor


@dataclass(frozen=True)
class Squares(Rule):
    """Keeps a proposal only if it raises the loss. Every image draws its own windows."""

    gradients: ClassVar[bool] = False

    area: float
    pace: float = 1.0
    """How fast the schedule, which is written for 10,000 queries, runs."""
    redraw: bool = True
    """Whether a Linf proposal that would change nothing is replaced by one that does."""

    def start(self, batch: Batch) -> Tensor:
        """Vertical stripes under Linf; a grid of bumps under L2."""
        origin, (channels, height, width) = batch.origin, batch.origin.shape[1:]
        if self.threat.norm == "linf":
            return origin.add(seeding.signs(batch.key, (channels, 1, width)), alpha=self.threat.eps).clamp_(0, 1)
        side = max(min(height, width) // 5, 1)
        down, across = height // side, width // side
        draws = seeding.signs(batch.key, (channels + 1, down, 1, across, 1))
        bump = _bump(side, origin.device)
        tiles = draws[:, 1:] * torch.where(draws[:, :1] > 0, bump[:, None], bump.T[:, None])
        offset, top, left = torch.zeros_like(origin), height % side // 2, width % side // 2
        offset[..., top : top + down * side, left : left + across * side] = tiles.flatten(4).flatten(2, 3)
        return origin.add(unit(offset), alpha=self.threat.eps).clamp_(0, 1)

    def init(self, batch: Batch, start: Tensor) -> _Best:
        return _Best(start.clone(), start.new_full((len(start),), -torch.inf))

    def step(self, number: int, batch: Batch, state: _Best, seen: Seen) -> tuple[Tensor, _Best]:
        if len(better := (seen.loss > state.loss).nonzero()[:, 0]):
            rows.put(state, better, rows.take(_Best(seen.point, seen.loss), better))
        channels, height, width = batch.origin.shape[1:]
        area = self.area / 2 ** bisect_left(_HALVINGS, int(number * self.pace))
        side = min(max(round(math.sqrt(area * height * width)), 1), height, width)
        draws = seeding.uniform(batch.key + number, (5 + channels,))
        signs = (draws[:, 5:, None] - 0.5).sign_()
        propose = self._linf if self.threat.norm == "linf" else self._l2
        return propose(state.point, batch.origin, side, draws, signs), state

    def _linf(self, point: Tensor, origin: Tensor, side: int, draws: Tensor, signs: Tensor) -> Tensor:
        window = _window(origin, side, draws[:, :2])
        clean = origin.flatten(2).gather(2, window)
        patch = clean.add(signs, alpha=self.threat.eps).clamp_(0, 1)
        if self.redraw:
            same = (patch == point.flatten(2).gather(2, window)).all((1, 2))
            channels = origin.shape[1]
            subset = 1 + (draws[:, 2] * (2**channels - 1)).long()
            flips = (subset[:, None] >> torch.arange(channels, device=origin.device) & 1) * same[:, None]
            patch = clean.add(signs * (1 - 2 * flips[..., None]), alpha=self.threat.eps).clamp_(0, 1)
        return point.flatten(2).scatter(2, window, patch).view_as(point)

    def _l2(self, point: Tensor, origin: Tensor, side: int, draws: Tensor, signs: Tensor) -> Tensor:
        """Move the mass of a second window, and any unused budget, into a bump on the first."""
        side = min(max(side, 3) | 1, *origin.shape[2:])
        first, second = _window(origin, side, draws[:, :2]), _window(origin, side, draws[:, 2:4])
        offset, bump = (point - origin).flatten(2), _bump(side, origin.device)
        old, before = offset.gather(2, first), offset.square().sum(2, keepdim=True)
        offset.scatter_(2, second, 0.0).scatter_(2, first, 0.0)
        unused = (self.threat.eps**2 - before.sum(1, keepdim=True)).clamp(min=0) / origin.shape[1]
        mass = (before - offset.square().sum(2, keepdim=True) + unused).clamp(min=0).sqrt()
        shape = signs * torch.where(draws[:, 4, None, None] < 0.5, bump.flatten(), bump.T.flatten())
        shape = shape + old / (old.norm(dim=2, keepdim=True) + 1e-10)
        offset.scatter_(2, first, shape * mass / shape.norm(dim=2, keepdim=True).clamp(min=TINY))
        return origin.add(unit(offset.view_as(origin)), alpha=self.threat.eps).clamp_(0, 1)


def _window(images: Tensor, side: int, draws: Tensor) -> Tensor:
    """The flat pixel positions, per image and channel, of a square placed by two uniform draws."""
    channels, height, width = images.shape[1:]
    corner = (draws[:, 0] * (height - side + 1)).long() * width + (draws[:, 1] * (width - side + 1)).long()
    return (corner[:, None, None] + _square(side, width, images.device)).expand(-1, channels, -1)


@cache
def _square(side: int, width: int, device: torch.device) -> Tensor:
    steps = torch.arange(side, device=device)
    return (steps[:, None] * width + steps).flatten()


@cache
def _bump(side: int, device: torch.device) -> Tensor:
    """A peak above a trough, each made of nested rectangles, with norm 1."""

    def peak(height: int) -> Tensor:
        down, across = ((torch.arange(size) - size // 2).abs() for size in (height, side))
        weights = 1 / torch.arange(1, max(height, side) // 2 + 2) ** 2
        values = weights.flip(0).cumsum(0).flip(0)[down[:, None].maximum(across)]
        return values / values.norm()

    both = torch.cat([peak(side // 2), -peak(side - side // 2)])
    return (both / both.norm()).to(device)


class Square(Query):
    """Square Attack, which needs only the model's scores (Andriushchenko et al. 2020)."""

    name = "square"
    area: Annotated[float, Field(gt=0, le=1)] | None = None
    """The first window's share of the image, the paper's p. By default 0.05 under Linf and 0.1 under L2."""
    loss: LossName | None = None
    """By default the margin, or cross-entropy if targeted."""
    variant: Literal["original", "autoattack"] = "original"
    """AutoAttack's does not fit the schedule to the budget, and may spend a query on an unchanged image."""

    def spend(self, job: Job, queries: int) -> Found:
        original = self.variant == "original"
        area = self.area or (0.05 if job.threat.norm == "linf" else 0.1)
        rule = Squares(job.threat, queries - 1, area, 10_000 / queries if original else 1, original)
        start = rule.start(job.batch) if job.start is None else job.begin(random=False)
        return job.drive(start, rule, self.loss or ("ce" if job.batch.targeted else "hinge"))
