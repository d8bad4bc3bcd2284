"""What a query attack's successes cost."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a3d.core.statistics import bootstrap, wilson

Interval = tuple[float, float]


@dataclass(frozen=True)
class QueryStatistics:
    """Over the images that were classified right. A figure is None if no image counts towards it."""

    budget: int
    attacked: int
    success_rate: float | None
    median: float | None
    """Of the successes' queries alone, as the papers count."""
    mean: float | None
    """Likewise. It rewards giving up on hard images."""
    charged_mean: float | None
    """Of all, with each failure charged the whole budget."""
    intervals: dict[str, Interval]
    """The 95 % interval of each of those four, over the choice of images."""
    curve: list[tuple[int, float]]
    """(queries, the share broken within so many), at every change."""
    outside: int
    """The images shown to the model outside the budget: the clean ones, and the verifier's."""

    @classmethod
    def of(cls, queries: Tensor, broken: Tensor, budget: int, outside: int) -> "QueryStatistics":
        spent, charged = queries[broken].numpy(), torch.where(broken, queries, budget).numpy()
        samples: dict[str, Any] = {
            "median": (np.median, spent),
            "mean": (np.mean, spent),
            "charged_mean": (np.mean, charged),
        }
        figures = {name: float(how(values)) if len(values) else None for name, (how, values) in samples.items()}
        intervals = {name: bootstrap(*sample) for name, sample in samples.items() if len(sample[1])}
        rate = len(spent) / len(charged) if len(charged) else None
        intervals |= {} if rate is None else {"success_rate": wilson(rate, len(charged))}
        steps, counts = np.unique(spent, return_counts=True)
        curve = list(zip(steps.tolist(), (counts.cumsum() / len(charged)).tolist(), strict=True))
        return cls(budget, len(charged), rate, **figures, intervals=intervals, curve=curve, outside=outside)
