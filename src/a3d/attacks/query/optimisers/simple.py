"""The optimisers of Nevergrad 0.2 that need no covariance, with its settings."""

import math

import torch
from torch import Tensor

from a3d.attacks.query.base import Proposer
from a3d.core import rows, seeding

LARGEST = 1e12
"""Step sizes stop growing here, far beyond where a tanh saturates and far short of overflow."""


class Optimiser(Proposer):
    """Searches around `centre`, of shape (rows, dimension), at a scale of 1."""

    def __init__(self, key: Tensor, centre: Tensor, budget: int) -> None:
        self.key, self.centre, self.dimension, self.told = key, centre, centre.shape[1], 0

    @classmethod
    def values(cls, dimension: int, budget: int) -> int:
        """About how many numbers one run holds at most."""
        return 2 * dimension

    def tell(self, loss: Tensor) -> None:
        self.told += 1

    def normal(self) -> Tensor:
        """This query's draws."""
        return seeding.normal(seeding.fold(self.key, self.told), (self.dimension,))


class RandomSearch(Optimiser):
    def ask(self) -> Tensor:
        return self.normal().add_(self.centre)


class OnePlusOne(Optimiser):
    """The (1+1) evolution strategy with the one-fifth rule. Its first candidate is the centre."""

    def __init__(self, key: Tensor, centre: Tensor, budget: int) -> None:
        super().__init__(key, centre, budget)
        self.sigma, self.best = centre.new_ones(len(key)), centre.new_full((len(key),), -torch.inf)

    def mutation(self) -> Tensor:
        return self.normal()

    def ask(self) -> Tensor:
        self.candidate = self.centre.addcmul(self.mutation(), self.sigma[:, None]) if self.told else self.centre
        return self.candidate

    def tell(self, loss: Tensor) -> None:
        better = loss >= self.best
        self.centre, self.best = rows.where(better, (self.candidate, loss), (self.centre, self.best))
        self.sigma = (self.sigma * torch.where(better, 2, 0.84)).clamp_(1 / LARGEST, LARGEST)
        super().tell(loss)


class CauchyOnePlusOne(OnePlusOne):
    def mutation(self) -> Tensor:
        return seeding.uniform(seeding.fold(self.key, self.told), (self.dimension,)).sub_(0.5).mul_(math.pi).tan_()


class DifferentialEvolution(Optimiser):
    """Current-to-best with binomial crossover. A child replaces its parent at once."""

    SIZE = 30

    def __init__(self, key: Tensor, centre: Tensor, budget: int) -> None:
        super().__init__(key, centre, budget)
        self.members = centre.new_empty(len(key), self.SIZE, self.dimension)
        self.losses = centre.new_full((len(key), self.SIZE), -torch.inf)

    @classmethod
    def values(cls, dimension: int, budget: int) -> int:
        return cls.SIZE * dimension

    def ask(self) -> Tensor:
        if self.told < self.SIZE:
            self.candidate = self.normal().add_(self.centre)
            return self.candidate
        draws = seeding.uniform(key := seeding.fold(self.key, self.told), (3,))
        chosen = torch.cat([(draws[:, :2] * self.SIZE).long(), self.losses.argmax(1, keepdim=True)], 1)
        chosen += torch.arange(len(chosen), device=chosen.device)[:, None] * self.SIZE
        first, second, best = (self.members.flatten(0, 1).index_select(0, column) for column in chosen.T)
        parent = self.members[:, self.told % self.SIZE]
        crossed = seeding.coins(~key, self.dimension).float().scatter_(1, (draws[:, 2:] * self.dimension).long(), 1.0)
        self.candidate = parent.addcmul(first.sub_(second).add_(best).sub_(parent), crossed, value=0.8)
        return self.candidate.clamp_(-LARGEST, LARGEST)

    def tell(self, loss: Tensor) -> None:
        member = self.members[:, self.told % self.SIZE], self.losses[:, self.told % self.SIZE]
        better = (loss >= member[1]).nonzero()[:, 0]
        rows.put(member, better, rows.take((self.candidate, loss), better))
        super().tell(loss)
