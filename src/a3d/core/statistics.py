"""Uncertainty of measured figures."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np


def wilson(share: float, n: float, confidence: float = 0.95) -> tuple[float, float]:
    """Wilson's two-sided interval for a proportion measured on `n` independent images."""
    weight = NormalDist().inv_cdf((1 + confidence) / 2) ** 2 / n
    centre = (share + weight / 2) / (1 + weight)
    half = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return max(min(centre - half, share), 0.0), min(max(centre + half, share), 1.0)


def standard_error(values: np.ndarray) -> float | None:
    """Of the mean of independent values. One value has none."""
    return float(values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else None


def around_mean(values: np.ndarray, *, shares: bool) -> tuple[float, float] | None:
    """A 95 % interval. For shares it is Wilson's, on as many coin tosses as would give their variance."""
    mean, error = float(values.mean()), standard_error(values)
    if error:  # Student's t in place of the normal, to within a tenth.
        error *= 1 + 1.2 / (len(values) - 1) + 1.5 / (len(values) - 1) ** 2 + 2.8 / (len(values) - 1) ** 4
    if shares:
        return wilson(mean, max(len(values), mean * (1 - mean) / error**2 if error and error > 1e-9 else 0))
    return None if error is None else (mean - 1.96 * error, mean + 1.96 * error)


def bootstrap(statistic: Callable[..., Any], values: np.ndarray) -> tuple[float, float]:
    """The 95 % percentile interval of `statistic(resamples, axis=1)`, from 1,000 seeded resamples of the rows."""
    draw = np.random.default_rng(0).integers
    samples = [statistic(values[draw(len(values), size=(100, len(values)))], axis=1) for _ in range(10)]
    low, high = np.quantile(samples, [0.025, 0.975])
    return float(low), float(high)
