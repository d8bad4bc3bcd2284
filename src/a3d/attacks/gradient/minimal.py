"""Rules that look for the nearest adversarial example. Their points are free to leave the ball."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from a3d.attacks.access.oracle import Seen
from a3d.attacks.goal import Batch
from a3d.attacks.gradient.rules import cosine
from a3d.attacks.loop import Rule
from a3d.core import geometry
from a3d.core.geometry import TINY
from a3d.core.rows import dot, wide
from a3d.core.threat import length, unit


@dataclass(frozen=True)
class Unbounded(Rule):
    def bounded(self, number: int) -> bool:
        return False

    def widest(self, batch: Batch) -> Tensor:
        """The distance to the farthest corner of the box."""
        return length(batch.origin.maximum(1 - batch.origin), self.threat.norm)


@dataclass(frozen=True)
class Decoupled(Unbounded):
    """DDN (Rony et al. 2019): step along the gradient, then set the norm 5 % lower on success and higher if not.

    The paper has L2 only. Under Linf the steps are signs, in proportion to the radius, which starts at eps.
    """

    def init(self, batch: Batch, start: Tensor) -> tuple[Tensor, Tensor]:
        radius = start.new_full((len(start),), 1.0 if self.threat.norm == "l2" else self.threat.eps)
        return radius, self.widest(batch)

    def step(
        self, number: int, batch: Batch, state: tuple[Tensor, Tensor], seen: Seen
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        radius, widest = state
        radius = (radius * torch.where(seen.margin > 0, 0.95, 1.05)).minimum(widest)
        step = self.threat.steepest(seen.gradient).mul_(0.01 + 0.99 * cosine(number, self.steps))
        if self.threat.norm == "linf":
            return self.threat.project(seen.point.addcmul(step, wide(radius)), batch.origin, radius), (radius, widest)
        direction = unit(step.add_(seen.point).sub_(batch.origin))
        return batch.origin.addcmul(direction, wide(radius)).clamp_(0, 1), (radius, widest)


class _Radii(NamedTuple):
    current: Tensor
    best: Tensor
    widest: Tensor


@dataclass(frozen=True)
class FastMinimum(Unbounded):
    """FMN (Pintor et al. 2021): normalised steps, projected on a ball that shrinks on success and grows if not."""

    size: float

    def init(self, batch: Batch, start: Tensor) -> _Radii:
        infinite = start.new_full((len(start),), torch.inf)
        return _Radii(infinite, infinite, self.widest(batch))

    def step(self, number: int, batch: Batch, state: _Radii, seen: Seen) -> tuple[Tensor, _Radii]:
        decay = cosine(number, self.steps)
        distance = self.threat.distance(seen.point, batch.origin)
        success = seen.margin > 0
        change, best = 0.001 + 0.049 * decay, torch.where(success, distance.minimum(state.best), state.best)
        # The factor carries a row across the boundary, which it would otherwise only approach.
        to_boundary = (distance + seen.loss.abs() / self.threat.dual(seen.gradient).clamp(min=TINY)) * (1 + change / 10)
        grown = torch.where(best.isfinite(), state.current * (1 + change), to_boundary)
        radius = torch.where(success, (state.current * (1 - change)).minimum(best), grown).minimum(state.widest)
        moved = seen.point.add(unit(seen.gradient), alpha=self.size * (0.01 + 0.99 * decay))
        return self.threat.project(moved, batch.origin, radius), _Radii(radius, best, state.widest)


@dataclass(frozen=True)
class Boundary(Unbounded):
    """FAB (Croce and Hein 2020): project on the linearised boundary, with a pull towards the clean image.

    Even steps project. Odd steps only look whether that succeeded, and if so go a tenth of the way back.
    """

    def needs_gradient(self, number: int) -> bool:
        return number % 2 == 0

    def step(self, number: int, batch: Batch, state: Any, seen: Seen) -> tuple[Tensor, Any]:
        if number % 2:
            return seen.point.lerp(batch.origin, wide(0.1 * (seen.margin > 0))), state
        origin, point, loss, gradient, norm = batch.origin, seen.point, seen.loss, seen.gradient, self.threat.norm
        near = geometry.to_plane(gradient, -loss, point, norm)
        far = geometry.to_plane(gradient, dot(gradient, point - origin) - loss, origin, norm)
        near_length, far_length = length(near, norm).clamp(min=1e-8), length(far, norm).clamp(min=1e-8)
        pull = (near_length / (near_length + far_length)).clamp(max=0.1)
        return point.add(near, alpha=1.05).lerp_(origin.add(far, alpha=1.05), wide(pull)).clamp_(0, 1), state


class _Penalty(NamedTuple):
    free: Tensor
    """The point before tanh."""
    mean: Tensor
    square: Tensor
    weight: Tensor
    low: Tensor
    high: Tensor
    succeeded: Tensor


@dataclass(frozen=True)
class Penalised(Unbounded):
    """Carlini and Wagner's L2 attack (2017): Adam, in tanh space, on |offset|^2 + weight * max(-margin, 0).

    After every `span` steps it begins again, with each row's weight bisected.
    """

    span: int
    rate: float
    weight: float

    def init(self, batch: Batch, start: Tensor) -> _Penalty:
        zeros, blank = start.new_zeros(len(start)), torch.zeros_like(start)
        free = ((2 * start - 1) * (1 - 1e-6)).atanh()
        return _Penalty(free, blank, blank, zeros + self.weight, zeros, zeros + torch.inf, zeros > 0)

    def step(self, number: int, batch: Batch, state: _Penalty, seen: Seen) -> tuple[Tensor, _Penalty]:
        succeeded, count = state.succeeded | (seen.margin > 0), number % (self.span + 1) + 1
        if count > self.span:
            low = torch.where(succeeded, state.low, state.weight)
            high = torch.where(succeeded, state.weight, state.high)
            weight = torch.where(high.isfinite(), (low + high) / 2, state.weight * 10)
            return batch.origin, self.init(batch, batch.origin)._replace(weight=weight, low=low, high=high)
        pull = wide(state.weight * (seen.margin <= 0))
        slope = (
            (seen.point - batch.origin)
            .mul_(2)
            .addcmul_(seen.gradient, -pull)
            .mul_((1 - state.free.tanh().square_()) / 2)
        )
        mean, square = state.mean.lerp(slope, 0.1), state.square.lerp(slope.square(), 0.001)
        spread = (square / (1 - 0.999**count)).sqrt_().add_(1e-8)
        free = state.free.addcdiv(mean, spread, value=-self.rate / (1 - 0.9**count))
        return free.tanh().add_(1).div_(2), state._replace(free=free, mean=mean, square=square, succeeded=succeeded)
