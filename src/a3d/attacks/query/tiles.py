"""The attacks of Meunier, Atif and Teytaud (2019): a derivative-free optimiser chooses the noise of each tile."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor
from torch.nn import functional as F

from a3d.attacks.attack import PRESETS, Job
from a3d.attacks.goal import Batch, Found
from a3d.attacks.loop import Rule
from a3d.attacks.losses import LossName
from a3d.attacks.query.base import Proposer, Proposing, Query
from a3d.attacks.query.optimisers.cma import CMA, DiagonalCMA
from a3d.attacks.query.optimisers.plugged import nevergrad
from a3d.attacks.query.optimisers.powell import Powell
from a3d.attacks.query.optimisers.simple import (
    CauchyOnePlusOne,
    DifferentialEvolution,
    OnePlusOne,
    Optimiser,
    RandomSearch,
)
from a3d.core import devices, rows, seeding
from a3d.core.errors import unknown
from a3d.core.spec import Count, Name, fold_case
from a3d.core.threat import Threat

OPTIMISERS: dict[str, type[Optimiser]] = {
    "cauchy": CauchyOnePlusOne,
    "gaussian": OnePlusOne,
    "diagonal-cma": DiagonalCMA,
    "cma": CMA,
    "de": DifferentialEvolution,
    "random": RandomSearch,
    "powell": Powell,
}
PLUGGED = "nevergrad."
Problem = Literal["continuous", "softmax", "sigmoid"]


@dataclass(frozen=True)
class Grid:
    """Tiles over images of one shape, apart for each channel. No side has more tiles than pixels."""

    image: tuple[int, ...]
    tiles: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.image[0], *(min(self.tiles, side) for side in self.image[1:]))

    @property
    def cells(self) -> int:
        return torch.Size(self.shape).numel()

    def enlarged(self, values: Tensor) -> Tensor:
        """From one value per cell to one per pixel."""
        values = values.view(-1, *self.shape)
        if self.shape == self.image:
            return values
        down, across = (
            _cell_of_pixel(*sizes, values.device) for sizes in zip(self.image[1:], self.shape[1:], strict=True)
        )
        return values.gather(3, across.expand(*values.shape[:3], -1)).index_select(2, down)

    def pooled(self, images: Tensor) -> Tensor:
        return F.interpolate(images, self.shape[1:], mode="nearest-exact").flatten(1)


@cache
def _cell_of_pixel(pixels: int, cells: int, device: torch.device) -> Tensor:
    return torch.arange(pixels, device=device) * cells // pixels


class Tiled(Proposer):
    """Turns an optimiser's variables into images."""

    def __init__(self, optimiser: Optimiser, batch: Batch, eps: float, grid: Grid, problem: Problem) -> None:
        self.optimiser, self.origin, self.key = optimiser, batch.origin, seeding.fold(batch.key, -1)
        self.eps, self.grid, self.problem = eps, grid, problem

    def ask(self) -> Tensor:
        variables = self.optimiser.ask()
        if self.problem == "continuous":
            noise = variables.tanh()
        else:
            odds = variables if self.problem == "sigmoid" else variables[:, ::2] - variables[:, 1::2]
            self.key = self.key + 1
            noise = odds.sigmoid().sub_(seeding.uniform(self.key, odds.shape[1:])).sign_()
        return self.origin.add(self.grid.enlarged(noise), alpha=self.eps)

    def tell(self, loss: Tensor) -> None:
        self.optimiser.tell(loss)


def _optimiser_name(value: Any) -> str:
    if not isinstance(value, str):  # One of Nevergrad's classes, or a configured one.
        return PLUGGED + getattr(value, "__name__", repr(value))
    if value.lower().startswith(PLUGGED):
        return PLUGGED + value[len(PLUGGED) :]
    if fold_case(value) not in OPTIMISERS:
        raise unknown("optimizer", value, [*OPTIMISERS, f"{PLUGGED}NAME"])
    return fold_case(value)


class DFO(Query):
    """Tiled noise, chosen by a derivative-free optimiser (Meunier, Atif and Teytaud 2019)."""

    name = "dfo"
    norms: ClassVar[tuple[str, ...]] = ("linf",)
    optimizer: Annotated[str, BeforeValidator(_optimiser_name)] = "cma"
    """One of `OPTIMISERS`, or any in Nevergrad's registry: the optimiser itself, or nevergrad.NAME."""
    problem: Annotated[Problem, Name] = "continuous"
    """A tile's noise is eps times a tanh, or a sign drawn from a softmax of two variables, or a sigmoid of one."""
    tiles: Count = 50
    """Per side."""
    loss: LossName = "ce"
    start: Annotated[Literal["zero", "noise"], Name] = "zero"
    """The search begins at the clean image, or at a draw of tiled noise."""

    def check(self, threat: Threat) -> None:
        super().check(threat)
        self._optimiser()

    def _optimiser(self) -> type[Optimiser]:
        return OPTIMISERS.get(self.optimizer) or nevergrad(self.optimizer.removeprefix(PLUGGED))

    def spend(self, job: Job, queries: int) -> Found:
        grid, optimiser, eps = Grid(job.batch.origin.shape[1:], self.tiles), self._optimiser(), job.threat.eps

        def make(batch: Batch, start: Tensor) -> Tiled:
            centre = grid.pooled((start - batch.origin) / eps).clamp_(-0.99, 0.99).atanh_()
            centre = {"softmax": torch.stack([centre, -centre], 2).flatten(1), "sigmoid": 2 * centre}.get(
                self.problem, centre
            )
            return Tiled(optimiser(batch.key, centre, queries), batch, eps, grid, self.problem)

        noisy = self.start == "noise" and job.start is None
        job = replace(job, start=_noisy(job, grid) if noisy else job.begin(random=False))
        # Twice the state, for while it is copied, at four bytes a number.
        size = 8 * optimiser.values(grid.cells * (2 if self.problem == "softmax" else 1), queries)
        count, device = len(job.batch.key), job.batch.key.device
        groups = torch.arange(count, device=device).tensor_split(
            min(count, -(-count * size // devices.search_memory(device)))
        )
        rule = Proposing(job.threat, queries - 1, make)
        return rows.concat([part.drive(part.begin(random=False), rule, self.loss) for part in map(job.subset, groups)])


for _letter, _problem in {"c": "continuous", "d": "softmax"}.items():
    PRESETS |= {f"dfo-{_letter}-{name}": {"name": "dfo", "problem": _problem, "optimizer": name} for name in OPTIMISERS}


class TiledNoise(Query):
    """A single query: a random sign for each tile (Meunier, Atif and Teytaud 2019)."""

    name = "tiled-noise"
    norms: ClassVar[tuple[str, ...]] = ("linf",)
    needs_scores: ClassVar[bool] = False
    budget: Annotated[int, Field(ge=1, le=1)] = 1
    tiles: Count = 50
    """Per side."""

    def within(self, budget: int) -> Self:
        return self

    def spend(self, job: Job, queries: int) -> Found:
        return job.drive(_noisy(job, Grid(job.batch.origin.shape[1:], self.tiles)), Once(job.threat, 0), "hinge")


class Once(Rule):
    gradients: ClassVar[bool] = False


def _noisy(job: Job, grid: Grid) -> Tensor:
    signs = seeding.signs(seeding.fold(job.batch.key, -2), (grid.cells,))
    return job.batch.origin.add(grid.enlarged(signs), alpha=job.threat.eps)
