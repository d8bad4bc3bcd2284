"""How far the loss around an image may rise above what its tangent plane shows."""

from typing import NamedTuple

from torch import Tensor

from a3d.attacks.access.oracle import Survey
from a3d.core.rows import dot
from a3d.core.threat import unit

BENT = 0.3
"""Robust models with honest gradients turn less than this, and those that hide behind their ReLUs twice as much."""


def turn(near: Tensor, far: Tensor) -> Tensor:
    """1 minus the cosine between the gradients at an image and at the ball's edge: 0 on a linear model."""
    return 1 - dot(unit(near), unit(far))


class Terrain(NamedTuple):
    """Per row."""

    roughness: Tensor
    reach: Tensor
    """How much the tangent plane rises within the ball."""

    @classmethod
    def of(cls, turn: Tensor, reach: Tensor, survey: Survey) -> "Terrain":
        """No image counts as smoother or flatter than its model usually is: a flat spot may end in a cliff."""
        turn = turn.clamp(min=1 if survey.jagged else max(survey.turn, 0))
        roughness = (turn + 2 * (turn - BENT).clamp(min=0)).clamp(min=1.5 * survey.hidden).clamp(max=2.5)
        return cls(roughness, reach.clamp(min=survey.reach))

    def hope(self, base: float, slope: float) -> Tensor:
        """What further work may gain: `base` reaches on a flat loss, and `slope` more per unit of roughness."""
        return self.reach * (base + slope * self.roughness)
