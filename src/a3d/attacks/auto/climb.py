"""The step rule of `auto`."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from a3d.attacks.access.oracle import Oracle, Seen
from a3d.attacks.goal import Batch
from a3d.attacks.gradient.rules import cosine
from a3d.attacks.loop import Rule
from a3d.core import seeding
from a3d.core.geometry import TINY
from a3d.core.threat import Threat, unit


class _State(NamedTuple):
    centre: Tensor
    mean: Tensor
    square: Tensor


@dataclass(frozen=True)
class Climb(Rule):
    """Ascent whose step falls from `size` times eps to nothing along a cosine.

    Under Linf each pixel's gradient is divided by its recent root mean square, not reduced to a sign: a pixel whose
    gradient has just become small then moves little, which is most of why few steps suffice.
    """

    size: float = 2.0
    softness: float = 0.0
    """The width of the ReLUs' corners in the first third of the steps. It is a third of that in the next, then 0."""
    noise: float = 0.0
    """Gradients are taken this many eps around the path, less and less, which smooths any kind of model."""
    momentum: float = 0.0
    widening: float = 0.0
    """The ball starts this many eps wider, and closes in over 60 % of the steps: it passes over dips on the way."""

    def by_noise(self) -> "Climb":
        """The nearest thing, for a model whose corners cannot be rounded."""
        return replace(self, softness=0, noise=max(self.noise, 2 * self.softness), momentum=max(self.momentum, 0.6))

    def bounded(self, number: int) -> bool:
        return self._ball(number).eps == self.threat.eps

    def _ball(self, number: int) -> Threat:
        return self.threat.scaled(1 + self.widening * max(0, 1 - number / (0.6 * self.steps)) * (number > 0))

    def lens(self, number: int, oracle: Oracle) -> Oracle:
        return oracle.soft(self.softness * (1, 1 / 3, 0, 0)[3 * number // max(self.steps, 1)])

    def init(self, batch: Batch, start: Tensor) -> _State:
        zeros, unused = torch.zeros_like(start), start.new_empty(len(start), 0)
        return _State(start, zeros if self.momentum else unused, zeros if self.threat.norm == "linf" else unused)

    def step(self, number: int, batch: Batch, state: _State, seen: Seen) -> tuple[Tensor, _State]:
        (centre, mean, square), decay, ball = state, cosine(number, self.steps), self._ball(number + 1)
        direction = gradient = unit(seen.gradient)
        if self.momentum:
            mean = mean.lerp(gradient, 1 - self.momentum)
            direction = mean / (1 - self.momentum ** (number + 1))
        if ball.norm == "linf":
            square = square.lerp(gradient.square(), 0.1)
            direction = (square / (1 - 0.9 ** (number + 1))).add_(TINY).rsqrt_().mul_(direction)
        reach = math.sqrt(ball.eps) if ball.norm == "l1" else ball.eps
        point = centre = ball.nearest(centre.add(direction, alpha=self.size * reach * decay), batch.origin)
        if self.noise and number + 1 < self.steps:
            draws = seeding.normal(batch.key + number, centre.shape[1:])
            draws = draws if ball.norm == "linf" else unit(draws)
            point = ball.project(centre.add(draws, alpha=self.noise * reach * decay), batch.origin)
        return point, _State(centre, mean, square)
