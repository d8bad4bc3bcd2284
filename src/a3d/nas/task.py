"""What every method is given: the images, split in two; the objective; and the space of cells."""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from a3d.core import devices
from a3d.core.fit_options import SearchArchitectureOptions
from a3d.models.blueprint import Blueprint, Normalised
from a3d.nas.relaxations import Darts
from a3d.nas.supernet import Supernet
from a3d.training.feed import Feed
from a3d.training.objectives import Objective
from a3d.training.subject import Subject

Relaxed = TypeVar("Relaxed", bound=Darts)
JUDGED = 1000
"""The most validation images that a candidate is scored on."""


@dataclass(frozen=True)
class Task:
    feed: Feed
    """Its first set trains the weights, and its second judges the architecture."""
    objective: Objective
    blueprint: Blueprint
    options: SearchArchitectureOptions

    @property
    def training(self) -> Feed:
        return replace(self.feed, sets=self.feed.sets[:1])

    @property
    def judged(self) -> torch.Tensor:
        return self.feed.sets[1][:JUDGED]

    def supernet(self, relaxation: type[Relaxed]) -> tuple[Relaxed, Subject]:
        plan, options, device = self.blueprint, self.options, self.feed.device
        network = Supernet(len(plan.mean), plan.classes, plan.channels, plan.layers, plan.stem, relaxation.parts)
        model = relaxation(Normalised(network, plan.mean, plan.std))
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        heavy = plan.channels * math.prod(self.feed.images.shape[1:]) >= 2**13
        exact = options.precision == "full" or options.order == 2 or self.objective.delicate
        return model, Subject(model, heavy and not exact and devices.has_fast_bfloat16(device))
