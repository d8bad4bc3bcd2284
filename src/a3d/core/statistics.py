"""Uncertainty of measured accuracies."""

import math
from statistics import NormalDist


def wilson(share: float, n: int, confidence: float = 0.95) -> tuple[float, float]:
    """Wilson's two-sided interval for a proportion measured on `n` independent images."""
    weight = NormalDist().inv_cdf((1 + confidence) / 2) ** 2 / n
    centre = (share + weight / 2) / (1 + weight)
    half = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return max(min(centre - half, share), 0.0), min(max(centre + half, share), 1.0)
