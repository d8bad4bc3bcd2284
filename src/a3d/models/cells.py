"""Networks of stacked cells. The supernet and the final network differ only in what is on a cell's edges."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from a3d.models.genotype import NODES, Genotype
from a3d.models.operations import OPERATIONS, Halving, projection, tidy

Wire = Callable[[int, bool], nn.Module]
"""Makes the inside of a cell, from its width and whether it reduces. That maps the two inputs to the output."""
Stem = Literal["cifar", "imagenet"]


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class CellNetwork(nn.Module):
    """A stem, `layers` cells of which two halve the resolution and double the width, and a linear head."""

    def __init__(
        self, wire: Wire, colours: int, classes: int, channels: int, layers: int, stem: Stem, *, affine: bool
    ) -> None:
        super().__init__()
        if reduced := stem == "imagenet":
            half = channels // 2
            self.stem = nn.Sequential(*convolution(colours, half, 2), nn.ReLU(), *convolution(half, channels, 2))
        else:
            self.stem = convolution(colours, 3 * channels)
        self.deeper = nn.Sequential(nn.ReLU(), *convolution(channels, channels, 2)) if reduced else nn.Identity()
        self.older, self.newer, self.cells = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        older = newer = channels if reduced else 3 * channels
        for layer in range(layers):
            reduces = layer in (layers // 3, 2 * layers // 3)
            channels *= 1 + reduces
            self.older.append((Halving if reduced else projection)(older, channels, affine=affine))
            self.newer.append(projection(newer, channels, affine=affine))
            self.cells.append(wire(channels, reduces))
            older, newer, reduced = newer, NODES * channels, reduces
        self.head = nn.Linear(newer, classes)

    def forward(self, images: Tensor, *context: Any) -> Tensor:
        newer = self.deeper(older := self.stem(images))
        for first, second, cell in zip(self.older, self.newer, self.cells, strict=True):
            older, newer = newer, cell([first(older), second(newer)], *context)
        return self.head(tidy(newer).mean((2, 3)))


def stride(source: int, *, reduces: bool) -> int:
    return 2 if reduces and source < 2 else 1


class FixedCell(nn.Module):
    drop_path = 0.0
    """In training, the chance that an image skips an edge other than an identity."""

    def __init__(self, genotype: Genotype, channels: int, reduces: bool) -> None:
        super().__init__()
        edges = genotype.reduce if reduces else genotype.normal
        self.sources = [source for _, source in edges]
        self.edges = nn.ModuleList(
            OPERATIONS[name](channels, stride(source, reduces=reduces), True) for name, source in edges
        )

    def forward(self, nodes: list[Tensor]) -> Tensor:
        for first in range(0, 2 * NODES, 2):
            left, right = (self._edge(at, nodes[self.sources[at]]) for at in (first, first + 1))
            nodes = [*nodes, tidy(left + right)]
        return torch.cat(nodes[2:], 1)

    def _edge(self, at: int, features: Tensor) -> Tensor:
        result = self.edges[at](features)
        if self.training and self.drop_path and result is not features:
            return result * F.dropout(result.new_ones(len(result), 1, 1, 1), self.drop_path)
        return result
