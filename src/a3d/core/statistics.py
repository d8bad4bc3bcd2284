"""Uncertainty of measured figures."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np


def wilson(share: float, n: int, confidence: float = 0.95) -> tuple[float, float]:
    """Wilson's two-sided interval for a proportion measured on `n` independent images."""
    weight = NormalDist().inv_cdf((1 + confidence) / 2) ** 2 / n
    centre = (share + weight / 2) / (1 + weight)
    half = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return max(min(centre - half, share), 0.0), min(max(centre + half, share), 1.0)


def bootstrap(statistic: Callable[..., Any], values: np.ndarray) -> tuple[float, float]:
    """The 95 % percentile interval of `statistic(resamples, axis=1)`, from 1,000 seeded resamples of the rows."""
    draw = np.random.default_rng(0).integers
    samples = [statistic(values[draw(len(values), size=(100, len(values)))], axis=1) for _ in range(10)]
    low, high = np.quantile(samples, [0.025, 0.975])
    return float(low), float(high)
