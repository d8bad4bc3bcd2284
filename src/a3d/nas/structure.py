"""A cell's graph as numbers from which its quality can be predicted. It suits any space of cells."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Edge(NamedTuple):
    source: int
    target: int
    operation: int
    parameters: float


def described(
    edges: Sequence[Edge], *, inputs: int, outputs: int, nodes: int, operations: int
) -> tuple[float, np.ndarray]:
    """The parameters and the features of the edges that lead from the first `inputs` nodes to the last `outputs`."""
    edges, reached, needed = sorted(edges), set(range(inputs)), set(range(nodes - outputs, nodes))
    for edge in edges:
        reached |= {edge.target} if edge.source in reached else set()
    for edge in reversed(edges):
        needed |= {edge.source} if edge.target in needed else set()
    edges = [edge for edge in edges if edge.source in reached and edge.target in needed]
    placed, pairs = np.zeros((nodes, nodes, operations)), np.zeros((operations, operations))
    # For each node, how many paths reach it through 0, 1, ... operations with weights.
    depths = np.zeros((nodes, nodes))
    depths[:inputs, 0] = 1
    for edge in edges:
        placed[edge[:3]] += 1
        pairs[:, edge.operation] += placed[:, edge.source].sum(0)
        depths[edge.target] += np.roll(depths[edge.source], int(edge.parameters > 0))
    paths = depths[-outputs:].sum(0)
    parts = placed, placed.sum((0, 1)), pairs / 2, np.sqrt(paths)
    return float(sum(edge.parameters for edge in edges)), np.concatenate([part.ravel() for part in parts])
