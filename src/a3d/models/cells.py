"""Networks of stacked cells. The supernet and the final network differ only in what is on a cell's edges."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from a3d.models.genotype import NODES, Genotype
from a3d.models.operations import OPERATIONS, Halving, projection

Wire = Callable[[int, bool], nn.Module]
"""Makes the inside of a cell, from its width and whether it reduces. That maps the two inputs to the output."""


class CellNetwork(nn.Module):
    """A stem, `layers` cells of which two halve the resolution and double the width, and a linear head."""

    def __init__(self, wire: Wire, colours: int, classes: int, channels: int, layers: int, *, affine: bool) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(colours, 3 * channels, 3, padding=1, bias=False), nn.BatchNorm2d(3 * channels)
        )
        self.older, self.newer, self.cells = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        older, newer, reduced = 3 * channels, 3 * channels, False
        for layer in range(layers):
            reduces = layer in (layers // 3, 2 * layers // 3)
            channels *= 1 + reduces
            self.older.append((Halving if reduced else projection)(older, channels, affine=affine))
            self.newer.append(projection(newer, channels, affine=affine))
            self.cells.append(wire(channels, reduces))
            older, newer, reduced = newer, NODES * channels, reduces
        self.head = nn.Linear(newer, classes)

    def forward(self, images: Tensor, *context: Any) -> Tensor:
        older = newer = self.stem(images)
        for first, second, cell in zip(self.older, self.newer, self.cells, strict=True):
            older, newer = newer, cell([first(older), second(newer)], *context)
        return self.head(newer.mean((2, 3)))


def stride(source: int, *, reduces: bool) -> int:
    return 2 if reduces and source < 2 else 1


class FixedCell(nn.Module):
    def __init__(self, genotype: Genotype, channels: int, reduces: bool) -> None:
        super().__init__()
        edges = genotype.reduce if reduces else genotype.normal
        self.sources = [source for _, source in edges]
        self.edges = nn.ModuleList(
            OPERATIONS[name](channels, stride(source, reduces=reduces), True) for name, source in edges
        )

    def forward(self, nodes: list[Tensor]) -> Tensor:
        for first in range(0, 2 * NODES, 2):
            left, right = (self.edges[at](nodes[self.sources[at]]) for at in (first, first + 1))
            nodes = [*nodes, left + right]
        return torch.cat(nodes[2:], 1)
