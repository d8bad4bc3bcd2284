"""CMA-ES (Hansen 2016) and its diagonal form (Ros and Hansen 2008), with the settings of pycma 2.7."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from a3d.attacks.query.optimisers.covariance import Covariance, Update
from a3d.attacks.query.optimisers.simple import LARGEST, Optimiser
from a3d.core import seeding
from a3d.core.geometry import TINY


@dataclass(frozen=True)
class Rates:
    """The constants for one dimension, under their usual names."""

    weights: list[float]
    """By rank. The positive ones sum to 1."""
    mueff: float
    cs: float
    damping: float
    cc: float
    c1: float
    cmu: float

    @classmethod
    def of(cls, d: int, *, diagonal: bool) -> "Rates":
        size = 4 + int(3 * math.log(d))
        raw = [math.log((size + 1) / 2 / rank) for rank in range(1, size + 1)]
        good, bad = raw[: size // 2], raw[size // 2 :]
        mueff, mueff_bad = (sum(part) ** 2 / sum(weight**2 for weight in part) for part in (good, bad))
        if diagonal:
            cc, c1 = (1 + 1 / d + mueff / d) / (d**0.5 + 1 / d + 2 * mueff / d), 1 / (d + 2 * d**0.5 + mueff / d)
            cmu = min(1 - c1, (mueff - 1.75 + 1 / mueff) / (d + 4 * d**0.5 + mueff / 2))
        else:
            cc, c1 = (4 + mueff / d) / (d + 4 + 2 * mueff / d), 2 / ((d + 1.3) ** 2 + mueff)
            cmu = min(1 - c1, 2 * (mueff - 1.75 + 1 / mueff) / ((d + 2) ** 2 + mueff))
        active = min(1 + c1 / cmu, 1 + 2 * mueff_bad / (mueff + 2), math.inf if diagonal else (1 - c1 - cmu) / d / cmu)
        weights = [weight / sum(good) for weight in good] + [-active * weight / sum(bad) for weight in bad]
        cs = (mueff + 2) / (d + mueff + 3)
        return cls(weights, mueff, cs, 1 + cs + 2 * max(0, ((mueff - 1) / (d + 1)) ** 0.5 - 1), cc, c1, cmu)

    def accumulate(self, path: Tensor, rate: float, step: Tensor) -> Tensor:
        return path.mul(1 - rate).add_(step, alpha=math.sqrt(rate * (2 - rate) * self.mueff))


class Evolving(Optimiser):
    """What the two share. A generation is drawn at once, and shown one candidate at a time."""

    diagonal: bool

    def __init__(self, key: Tensor, centre: Tensor, budget: int) -> None:
        super().__init__(key, centre, budget)
        self.rates = Rates.of(self.dimension, diagonal=self.diagonal)
        self.size, self.sigma = len(self.rates.weights), centre.new_ones(len(key), 1)
        self.ps, self.pc, self.scales = torch.zeros_like(centre), torch.zeros_like(centre), torch.ones_like(centre)
        self.draws, self.losses = (centre.new_empty(len(key), self.size, *shape) for shape in ([self.dimension], []))

    def steps(self) -> Tensor:
        """This generation's standard normal `draws`, with the covariance's correlations but not yet its `scales`."""
        return self.draws

    def ask(self) -> Tensor:
        if self.told % self.size == 0:
            seeding.normal(seeding.fold(self.key, self.told), self.draws.shape[1:], out=self.draws)
            self.shape()
        return self.centre.addcmul(self.steps()[:, self.told % self.size] * self.scales, self.sigma)

    def tell(self, loss: Tensor) -> None:
        self.losses[:, self.told % self.size] = loss
        super().tell(loss)
        if self.told % self.size:
            return
        rates, d = self.rates, self.dimension
        ranks = self.losses.argsort(dim=1, descending=True, stable=True).argsort(1)
        weights = loss.new_tensor(rates.weights)[ranks]
        draw, step = ((weights.clamp(min=0)[:, None] @ points)[:, 0] for points in (self.draws, self.steps()))
        self.centre = self.centre.addcmul(step * self.scales, self.sigma)
        self.ps = rates.accumulate(self.ps, rates.cs, draw)
        warm = 1 - (1 - rates.cs) ** (2 * self.told // self.size)
        steady = (self.ps.square().sum(1, keepdim=True) / (d * warm) < 2 + 4 / (d + 1)).to(loss.dtype)
        self.pc = rates.accumulate(self.pc, rates.cc, steady * step)
        self.adapt(weights, step, rates.c1 * (1 - (1 - steady) * rates.cc * (2 - rates.cc)))
        self.sigma = (self.sigma * self.growth().exp()).clamp_(1 / LARGEST, LARGEST)

    def growth(self) -> Tensor:
        """The change in log sigma, by cumulative step-size adaptation."""
        d = self.dimension
        expected = math.sqrt(d) * (1 - 1 / (4 * d) + 1 / (21 * d**2))
        return ((self.ps.norm(dim=1, keepdim=True) / expected - 1) * self.rates.cs / self.rates.damping).clamp_(-1, 1)

    def shape(self) -> None:
        """Make the `steps` of new draws."""
        raise NotImplementedError

    def adapt(self, weights: Tensor, step: Tensor, c1: Tensor) -> None:
        """Learn the covariance from each candidate's weight, and the mean's step."""
        raise NotImplementedError


class CMA(Evolving):
    """Like pycma, it samples from a covariance that is brought up to date only every so many generations."""

    diagonal = False

    def __init__(self, key: Tensor, centre: Tensor, budget: int) -> None:
        super().__init__(key, centre, budget)
        self.covariance, self.updates = Covariance.identity(centre), tuple[Update, ...]()
        self.correlated: Tensor | None = None
        self.lag = math.ceil(1 / (10 * self.dimension * (self.rates.c1 + self.rates.cmu)))
        self.last_refresh = (budget - 1) // (self.lag * self.size) * self.lag * self.size

    @classmethod
    def values(cls, dimension: int, budget: int) -> int:
        return dimension * (100 + min(budget, 3 * dimension // 2))

    def steps(self) -> Tensor:
        return self.draws if self.correlated is None else self.correlated

    def shape(self) -> None:
        if len(self.updates) == self.lag:
            self.covariance, self.updates = self.covariance.after(self.updates), ()
        if self.told >= self.lag * self.size:
            self.correlated = self.covariance.root_times(self.draws)

    def adapt(self, weights: Tensor, step: Tensor, c1: Tensor) -> None:
        if self.told > self.last_refresh:
            return  # The budget ends before this could change a sample.
        scaled = torch.where(weights > 0, weights, weights * self.dimension / self.draws.norm(dim=2).square())
        shrink = c1[:, 0] + self.rates.cmu * sum(self.rates.weights)
        vectors = torch.cat([self.pc[:, None], self.steps()], 1)
        self.updates += (Update(shrink, vectors, torch.cat([c1, self.rates.cmu * scaled], 1)),)


class DiagonalCMA(Evolving):
    """From 300 dimensions on, pycma adapts its step size by comparing two points along the mean's last step."""

    diagonal = True

    def __init__(self, key: Tensor, centre: Tensor, budget: int) -> None:
        super().__init__(key, centre, budget)
        self.last_step, self.trend = centre, torch.zeros_like(self.sigma)
        self.two_point = self.dimension >= 300

    @classmethod
    def values(cls, dimension: int, budget: int) -> int:
        return 100 * dimension

    def shape(self) -> None:
        if self.two_point and self.told:
            along = self.last_step / self.scales
            along *= self.draws[:, 0].norm(dim=1, keepdim=True) / along.norm(dim=1, keepdim=True).clamp(min=TINY)
            self.draws[:, 0], self.draws[:, 1] = along, -along

    def adapt(self, weights: Tensor, step: Tensor, c1: Tensor) -> None:
        if self.two_point:
            above = (self.losses[:, None] > self.losses[:, :2, None]).sum(2, dtype=step.dtype)
            lead = (above[:, 1:] - above[:, :1]) / (self.size - 1)
            self.trend = self.trend.lerp(lead.sign() * lead.abs().sqrt(), 0.3)
        change = (weights[:, None] @ self.draws.square_())[:, 0] - weights.sum(1, keepdim=True)
        change = c1 * (self.pc.square() - 1) + self.rates.cmu * change
        self.last_step = step * self.scales
        self.scales = (self.scales * (math.log(2) / 2 * change).exp()).clamp_(1 / LARGEST, LARGEST)

    def growth(self) -> Tensor:
        return self.trend / (0.7 + math.log(self.dimension)) if self.two_point else super().growth()
