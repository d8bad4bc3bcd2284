"""Fixed-step rules: projected gradient ascent, with and without momentum."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from a3d.attacks.access.oracle import Seen
from a3d.attacks.goal import Batch
from a3d.attacks.loop import Rule
from a3d.core.threat import unit


def cosine(number: int, steps: int) -> float:
    """Falls from 1 at step 0 to 0 at `steps`."""
    return (1 + math.cos(math.pi * number / steps)) / 2


@dataclass(frozen=True)
class Ascent(Rule):
    """Steps of `size` times eps along the steepest direction (Madry et al. 2018)."""

    size: float

    def step(self, number: int, batch: Batch, state: Any, seen: Seen) -> tuple[Tensor, Any]:
        moved = seen.point.add(self.threat.steepest(seen.gradient), alpha=self.size * self.threat.eps)
        return self.threat.project(moved, batch.origin), state


@dataclass(frozen=True)
class Momentum(Ascent):
    """The same along a running sum of L1-normalised gradients (Dong et al. 2018)."""

    decay: float

    def init(self, batch: Batch, start: Tensor) -> Tensor:
        return torch.zeros_like(start)

    def step(self, number: int, batch: Batch, state: Tensor, seen: Seen) -> tuple[Tensor, Tensor]:
        velocity = unit(seen.gradient, "l1").add_(state, alpha=self.decay)
        return super().step(number, batch, velocity, seen._replace(gradient=velocity))
