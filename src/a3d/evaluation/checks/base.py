"""What a check is, and the few images that it is handed at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from a3d.core import seeding
from a3d.core.classifier import Classifier
from a3d.data.images import Images
from a3d.data.photos import as_bytes
from a3d.runtime.files import Record

Values = dict[str, Tensor]
"""By the name of a score, one value per image. The score is their mean."""


@dataclass
class Part:
    """A few images before a model, and the passes that each has cost."""

    classifier: Classifier
    images: Images
    seed: int
    forwards: int = 0
    backwards: Tensor | int = 0

    @cached_property
    def pixels(self) -> Tensor:
        return as_bytes(self.images.pixels).to(self.classifier.device)

    @cached_property
    def key(self) -> Tensor:
        return seeding.keys(self.seed, self.images.ids).to(self.classifier.device)

    def scores(self, pixels: Tensor) -> Tensor:
        """The unmodified model's, in full precision, on a uint8 version of each image."""
        self.forwards += 1
        return self.classifier.exact(pixels.to(self.classifier.device) / 255, self.classifier.fastest).cpu()

    def right(self, pixels: Tensor) -> Tensor:
        return (self.classifier.decide(self.scores(pixels)) == self.images.labels).float()


@dataclass
class Check:
    tasks: dict[str, Callable[[Part], Values]]
    """Each gives the values of its own name, and maybe others. A task is what a killed run has to repeat."""
    source: str
    """Where the images or the numbers come from, in words."""
    summary: Callable[[Values], Values] = lambda values: {}
    """The values that follow from the tasks' and from `clean`."""
    settings: Record = field(default_factory=dict)
    """What else decides the result."""
    samples: Callable[[Part], Mapping[str, Tensor]] = lambda part: {}
    """Versions of the part's images, for the report."""


def means(values: Values, groups: Mapping[str, Iterable[str]]) -> Values:
    """The mean of each group whose members were all measured, so that a part never passes for the whole."""
    whole = {name: members for name, group in groups.items() if set(members := list(group)) <= values.keys()}
    return {name: mean([values[member] for member in members]) for name, members in whole.items()}


def mean(columns: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(columns)).mean(0)
