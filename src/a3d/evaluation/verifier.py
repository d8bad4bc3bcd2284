"""The source of every reported number: fresh passes of the user's own model, in full precision.

It shares nothing with the attacks. Whatever they did for speed can cost strength here, but never truth.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from a3d.core import rows
from a3d.core.classifier import Classifier
from a3d.core.threat import Threat

DRAWS = 32
"""Passes on which a random model is judged."""


class Verdict(NamedTuple):
    examples: Tensor
    """The attack's point where it is allowed and succeeds, else the clean image."""
    success: Tensor
    """The share of draws on which the example succeeds: 0 or 1, unless the model is random."""
    predictions: Tensor
    """The commonest class that the attack's point is given."""
    distances: Tensor
    """How far the point is if it succeeds, inside the ball or not; otherwise infinite."""


@dataclass(frozen=True)
class Verifier:
    classifier: Classifier
    threat: Threat
    draws: int

    def classify(self, images: Tensor) -> Tensor:
        """The class of each image on each draw, of shape (images, draws)."""
        return self._shown(images)[0]

    def _shown(self, images: Tensor) -> tuple[Tensor, Tensor]:
        draws = [self.classifier.exact(images) for _ in range(self.draws)]
        return torch.stack([self.classifier.decide(scores) for scores in draws], 1), draws[0]

    def judge(self, points: Tensor, origin: Tensor, label: Tensor, *, targeted: bool) -> tuple[Verdict, Tensor]:
        """The verdict, and the first draw's scores. `label` is the class to leave or, if `targeted`, to reach."""
        valid = ((points >= 0) & (points <= 1)).flatten(1).all(1) & self.threat.on_grid(points)
        points = rows.where(valid, points, origin)
        classes, scores = self._shown(points)
        success = ((classes == label[:, None]) == targeted).float().mean(1)
        distances = self.threat.distance(points.cpu().double(), origin.cpu().double())
        allowed = self.threat.within(distances).to(success.device) & (success > 0)
        distances = torch.where(success > 0.5, distances.float().to(success.device), torch.inf)
        return Verdict(rows.where(allowed, points, origin), success * allowed, commonest(classes), distances), scores


def commonest(classes: Tensor) -> Tensor:
    return classes.cpu().mode(1).values.to(classes.device)
