"""The result of `experiment`, and its stored form."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from a3d.core.metrics import metric
from a3d.core.statistics import around_mean
from a3d.runtime.files import Record


class Replicate(NamedTuple):
    """One arm under one seed."""

    parameters: int
    seconds: float
    values: dict[str, Tensor]
    reasons: list[str]


@dataclass(frozen=True)
class Arm:
    """Its figures are means over the seeds."""

    name: str
    objective: str | None
    parameters: float
    seconds: float
    """Of its search."""
    scores: dict[str, float]
    intervals: dict[str, list[float] | None]
    """Of 95 %, over the choice of images and, if there are several, of seeds."""
    by_seed: dict[str, list[float]]
    reasons: list[str]

    @classmethod
    def of(cls, name: str, objective: str | None, replicates: Sequence[Replicate]) -> "Arm":
        tables = {
            score: torch.stack([one.values[score] for one in replicates]).double() for score in replicates[0].values
        }
        parameters, seconds = (
            sum(column) / len(replicates) for column in zip(*(one[:2] for one in replicates), strict=True)
        )
        return cls(
            name,
            objective,
            parameters,
            seconds,
            {score: float(table.mean()) for score, table in tables.items()},
            {
                score: _interval(table, shares=metric(score).kind in ("accuracy", "share"))
                for score, table in tables.items()
            },
            {score: table.mean(1).tolist() for score, table in tables.items()},
            list(dict.fromkeys(reason for one in replicates for reason in one.reasons)),
        )


def _interval(table: Tensor, *, shares: bool) -> list[float] | None:
    """From values by (seed, image). The two sources of error add in squares."""
    mean, images = float(table.mean()), around_mean(table.mean(0).numpy(), shares=shares)
    seeds = around_mean(table.mean(1).numpy(), shares=False) or (mean, mean)
    if images is None:
        return None
    below, above = (math.hypot(a - mean, b - mean) for a, b in zip(images, seeds, strict=True))
    return [max(0, mean - below), min(1 if shares else math.inf, mean + above)]


@dataclass(frozen=True)
class Experiment:
    arms: list[Arm]
    n: int
    seeds: int

    @property
    def conclusive(self) -> bool:
        return not any(arm.reasons for arm in self.arms)

    def record(self) -> Record:
        return asdict(self)

    @classmethod
    def load(cls, folder: Path, record: Record) -> "Experiment":
        return cls([Arm(**arm) for arm in record["arms"]], record["n"], record["seeds"])
