"""A model for 224 px images that costs almost nothing, so that a benchmark measures a3d itself."""

from torch import nn


def build():
    layers = nn.Conv2d(3, 64, 8, 8), nn.ReLU(), nn.Conv2d(64, 64, 4, 4)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 1000))
