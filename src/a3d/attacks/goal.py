"""What an attack is asked to do to each image, and what it found."""

from typing import NamedTuple

import torch
from torch import Tensor

from a3d.core import rows, seeding
from a3d.core.threat import Threat


class Fence(NamedTuple):
    """A ball that holds every point, when an attack's own ball lies around something else than the clean image."""

    centre: Tensor
    threat: Threat


class Batch(NamedTuple):
    """Rows under attack. An image may have several, one per rival class."""

    origin: Tensor
    """The clean image."""
    label: Tensor
    """The class to leave or, if `targeted`, to reach."""
    line: Tensor
    """The image's line in the bill."""
    key: Tensor
    """The source of its random draws."""
    targeted: bool = False
    rival: Tensor | None = None
    """A class to steer towards. Leaving `label` for any class still counts."""
    fence: Fence | None = None

    def margin(self, scores: Tensor) -> Tensor:
        """Positive where the attack has succeeded, in units of the scores."""
        lead = others(scores, self.label).amax(1) - pick(scores, self.label)
        return -lead if self.targeted else lead

    def salted(self, salt: int) -> "Batch":
        """The same rows with independent draws."""
        return self._replace(key=seeding.fold(self.key, salt))

    def against(self, rival: Tensor) -> "Batch":
        return self._replace(rival=rival, key=seeding.fold(self.key, -1 - rival))


class Found(NamedTuple):
    """The point that an attack keeps for each row. Only the verifier's word on it is ever reported."""

    point: Tensor
    merit: Tensor
    """How good the point is by the attack's own measure."""
    margin: Tensor
    broken: Tensor

    @classmethod
    def nothing(cls, batch: Batch) -> "Found":
        worst = batch.origin.new_full((len(batch.origin),), -torch.inf)
        return cls(batch.origin.clone(), worst, worst.clone(), torch.zeros_like(worst, dtype=torch.bool))

    def absorb(self, positions: Tensor, other: "Found", *, by_merit: bool = False) -> None:
        """Take over the rows of `other` that are closer to success. Several may compete for one position."""
        if not len(positions):
            return
        rank, held = (x.merit if by_merit else torch.where(x.broken, torch.inf, x.margin) for x in (other, self))
        best = held.scatter_reduce(0, positions, rank, "amax")
        winners = ((rank == best[positions]) & (rank > held[positions])).nonzero()[:, 0]
        first = torch.full_like(held, len(rank), dtype=torch.long).scatter_reduce(
            0, positions[winners], winners, "amin"
        )
        first = first[first < len(rank)]
        rows.put(self, positions[first], rows.take(other, first))


def pick(scores: Tensor, classes: Tensor) -> Tensor:
    return scores.gather(1, classes.unsqueeze(1)).squeeze(1)


def others(scores: Tensor, classes: Tensor) -> Tensor:
    """The scores with each row's own class out of the running."""
    return scores.scatter(1, classes.unsqueeze(1), -torch.inf)


def rivals(scores: Tensor, label: Tensor, count: int) -> Tensor:
    """The highest-scoring wrong classes, best first: at most `count` columns."""
    return others(scores, label).topk(min(count, scores.shape[1] - 1)).indices
