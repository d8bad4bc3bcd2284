"""Bandits with time and data priors (Ilyas, Engstrom and Madry 2019): ascent along an estimate of the gradient."""

from torch import Tensor
from torch.nn import functional as F

from a3d.attacks.attack import Job
from a3d.attacks.goal import Batch, Found
from a3d.attacks.losses import LOSSES, LossName
from a3d.attacks.query.base import Proposer, Proposing, Query
from a3d.attacks.query.tiles import Grid
from a3d.core import seeding
from a3d.core.rows import wide
from a3d.core.spec import Count, Positive
from a3d.core.threat import Threat, length, unit

_SETTINGS = {"linf": (0.1, 1.0, 100.0, 0.2), "l2": (0.01, 0.01, 0.1, 0.1)}
"""The probes' length, the exploration, the prior's rate, and the image's step as a share of eps."""


class Prior(Proposer):
    """Two probes around the point update the prior; then the point steps along it.

    The probes are moved into the ball and the box, both alike. They are then valid images and can succeed, so
    the point itself needs no query.
    """

    def __init__(self, batch: Batch, start: Tensor, threat: Threat, grid: Grid, step_size: float | None) -> None:
        self.key, self.origin, self.point, self.threat, self.grid = batch.key, batch.origin, start, threat, grid
        self.reach, self.exploration, self.rate, share = _SETTINGS[threat.norm]
        self.stride, self.linf = (step_size or share) * threat.eps, threat.norm == "linf"
        self.prior, self.told = start.new_zeros(len(start), grid.cells), 0
        self.second = start

    def ask(self) -> Tensor:
        if self.told % 2:
            return self.second
        self.key = self.key + 1
        self.noise = seeding.normal(self.key, (self.grid.cells,)).mul_(self.exploration / self.grid.cells**0.5)
        prior = self.prior.tanh() if self.linf else self.prior
        up, down = (unit(self.grid.enlarged(prior.add(self.noise, alpha=sign))) for sign in (1, -1))
        centre, half = self.point.add(up + down, alpha=self.reach / 2), (up - down).mul_(self.reach / 2)
        self.widening = half.new_ones(len(half))
        if self.threat.bits:  # Rounding would erase a smaller difference.
            self.widening = (half[0].numel() ** 0.5 / 255 / length(half)).clamp(min=1).nan_to_num(1, 1)
            half *= wide(self.widening)
        room, eps = half.abs(), self.threat.eps if self.linf else 1
        centre.clamp_((self.origin - eps).clamp_(min=0).add_(room), (self.origin + eps).clamp_(max=1).sub_(room))
        self.second = self.threat.project(centre - half, self.origin)
        return self.threat.project(centre.add_(half), self.origin)

    def tell(self, loss: Tensor) -> None:
        self.told += 1
        if self.told % 2:
            self.first_loss = loss
            return
        slope = (self.first_loss - loss) / (self.widening * self.reach * self.exploration)
        self.prior = self.prior.addcmul(self.noise, slope.clamp(-1e6, 1e6)[:, None], value=self.rate)
        direction = self.threat.steepest(self.grid.enlarged(self.prior))
        self.point = self.threat.project(self.point.add(direction, alpha=self.stride), self.origin)


def _cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    """Cross-entropy itself and not the log-odds, since the rates are meant for its scale."""
    sign = -1 if batch.targeted else 1
    return sign * F.softplus(sign * LOSSES["ce"](logits, batch))


class Bandits(Query):
    """Gradient estimation with a tiled prior, two queries a step (Ilyas, Engstrom and Madry 2019)."""

    name = "bandits"
    tiles: Count = 50
    """Per side."""
    step_size: Positive | None = None
    """As a share of eps. By default 0.2 under Linf and 0.1 under L2."""
    loss: LossName = "ce"

    def spend(self, job: Job, queries: int) -> Found:
        grid = Grid(job.batch.origin.shape[1:], self.tiles)
        rule = Proposing(
            job.threat, queries - 1, lambda batch, start: Prior(batch, start, job.threat, grid, self.step_size)
        )
        return job.drive(job.begin(random=False), rule, _cross_entropy if self.loss == "ce" else self.loss)
