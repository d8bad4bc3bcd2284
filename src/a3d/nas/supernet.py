"""A network with every operation on every edge. It owns no architecture weights: each pass is given a mix."""

import torch
from torch import Tensor, nn

from a3d.models.cells import CellNetwork, stride
from a3d.models.genotype import NODES, Edges, Genotype
from a3d.models.operations import OPERATIONS

SOURCES = [source for node in range(NODES) for source in range(2 + node)]
"""The source node of each edge, node by node."""
MIX = (2, len(SOURCES), 1 + len(OPERATIONS))
"""A mix has a weight per kind of cell (normal, reduce), edge and operation, with `none` first."""


def supernet(colours: int, classes: int, channels: int, layers: int) -> nn.Module:
    """Called as `supernet(images, mix)`."""
    return CellNetwork(MixedCell, colours, classes, channels, layers, affine=False)


class MixedCell(nn.Module):
    def __init__(self, channels: int, reduces: bool) -> None:
        super().__init__()
        self.kind = int(reduces)
        self.edges = nn.ModuleList(MixedEdge(channels, stride(source, reduces=reduces)) for source in SOURCES)

    def forward(self, nodes: list[Tensor], mix: Tensor) -> Tensor:
        edges = zip(self.edges, mix[self.kind, :, 1:], strict=True)
        for _ in range(NODES):
            parts = [edge(node, weights) for node, (edge, weights) in zip(nodes, edges, strict=False)]
            nodes = [*nodes, sum(parts[1:], parts[0])]
        return torch.cat(nodes[2:], 1)


class MixedEdge(nn.ModuleList):
    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        for name, make in OPERATIONS.items():
            operation = make(channels, stride, False)
            self.append(
                nn.Sequential(operation, nn.BatchNorm2d(channels, affine=False)) if "pool" in name else operation
            )

    def forward(self, features: Tensor, weights: Tensor) -> Tensor:
        parts = [operation(features) * weight for operation, weight in zip(self, weights, strict=True)]
        return sum(parts[1:], parts[0])


def derive(mix: Tensor) -> Genotype:
    """Each node keeps its two strongest edges, and each of those its strongest operation other than `none`."""

    def wiring(table: Tensor) -> Edges:
        edges, names = [], list(OPERATIONS)
        for incoming in table[:, 1:].split([2 + node for node in range(NODES)]):
            strength, best = incoming.max(1)
            kept = strength.argsort(descending=True, stable=True)[:2].tolist()
            edges += [(names[best[source]], source) for source in kept]
        return tuple(edges)

    return Genotype(normal=wiring(mix[0]), reduce=wiring(mix[1]))
