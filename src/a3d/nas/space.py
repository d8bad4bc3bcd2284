"""The cells as a space of genomes, with limits on their network's parameters and latency."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, product

import numpy as np
import torch
from torch import Tensor, nn

from a3d.core.errors import InputError
from a3d.models.blueprint import Blueprint
from a3d.models.cells import FixedCell
from a3d.models.genotype import NODES, Genotype
from a3d.models.operations import OPERATIONS
from a3d.nas.structure import Edge, described
from a3d.search.driver import Genome

NAMES = list(OPERATIONS)
PAIRS = [list(combinations(range(2 + node), 2)) for node in range(NODES)]
SIZES = 2 * [size for pairs in PAIRS for size in (len(pairs), len(NAMES), len(NAMES))]
_BARE = (("avg_pool_3x3", 0), ("avg_pool_3x3", 1)) * NODES
BARE = Genotype(normal=_BARE, reduce=_BARE)
Prices = dict[str, Tensor]
"""By `parameters` and `latency`: `base`, and what each edge adds by (kind of cell, reads an input, operation)."""


def _decoded(genome: Genome) -> Genotype:
    edges = [
        (NAMES[genome[first + 1 + side]], source)
        for first in range(0, len(genome), 3)
        for side, source in enumerate(PAIRS[first // 3 % NODES][genome[first]])
    ]
    return Genotype(normal=tuple(edges[: 2 * NODES]), reduce=tuple(edges[2 * NODES :]))


def random_cells(seed: int) -> Genotype:
    return _decoded(np.random.default_rng(seed).integers(SIZES).tolist())


def price_list(blueprint: Blueprint, image: Tensor, *, timed: bool) -> Prices:
    """Each operation is built, and if `timed` run, at every width and size at which the network would have it."""
    model = blueprint.model_copy(update={"architecture": BARE}).build().to(image.device).eval()
    cells, shapes = [module for module in model.modules() if isinstance(module, FixedCell)], []
    for cell in cells:
        cell.register_forward_hook(lambda _, given, out: shapes.append((given[0][0].shape, out.shape[2:])))
    with torch.no_grad():
        model(image)

    def price(module: nn.Module, shape: Sequence[int]) -> Tensor:
        times, features = [], torch.rand(*shape, device=image.device)
        with torch.no_grad():
            for _ in range(9 * timed):
                started = time.perf_counter()
                module(features).flatten()[0].item()
                times.append(1000 * (time.perf_counter() - started))
        return torch.tensor([sum(w.numel() for w in module.parameters()), statistics.median(times or [0])]).double()

    @cache
    def edge(name: str, channels: int, size: torch.Size, stride: int) -> Tensor:
        return price(OPERATIONS[name](channels, stride, True).to(image.device).eval(), (1, channels, *size))

    table = torch.zeros(2, 2, 2, len(NAMES), dtype=torch.float64)
    for layer, (given, size) in enumerate(shapes[: len(cells)]):
        kind = int(layer in (len(cells) // 3, 2 * len(cells) // 3))
        for outer, at in product((0, 1), range(len(NAMES))):
            table[:, kind, outer, at] += edge(NAMES[at], given[1], given[2:] if outer else size, 1 + kind * outer)
    base = price(model, image.shape) - 2 * NODES * table[:, :, 1, NAMES.index("avg_pool_3x3")].sum(1)
    return {"base": base, "table": table}


@dataclass(frozen=True)
class CellSpace:
    """Per node: which two earlier nodes it reads, and an operation for each. Cells beyond a limit are trimmed to it."""

    prices: Prices
    limits: Mapping[str, float | None]
    """Of the parameters, then of the milliseconds."""

    @property
    def sizes(self) -> list[int]:
        return SIZES

    def decode(self, genome: Genome) -> Genotype:
        return self.trimmed(_decoded(genome))

    def price(self, genotype: Genotype) -> np.ndarray:
        """The network's parameters and milliseconds."""
        table, edges = self.prices["table"].numpy(), enumerate((*genotype.normal, *genotype.reduce))
        parts = [table[:, at // (2 * NODES), int(source < 2), NAMES.index(name)] for at, (name, source) in edges]
        return self.prices["base"].numpy() + np.sum(parts, 0)

    def trimmed(self, genotype: Genotype) -> Genotype:
        """While a limit is passed, the edge that costs most of it gets the next cheaper operation."""
        limits, table = np.array([limit or np.inf for limit in self.limits.values()]), self.prices["table"].numpy()
        edges = [*genotype.normal, *genotype.reduce]
        for _ in range(len(edges) * len(NAMES)):
            if ((price := self.price(genotype)) <= limits).all():
                return genotype
            over, swaps = int((price / limits).argmax()), []
            for at, (name, source) in enumerate(edges):
                row = table[over, at // (2 * NODES), int(source < 2)]
                if cheaper := [
                    (cost, other) for other, cost in zip(NAMES, row, strict=True) if cost < row[NAMES.index(name)]
                ]:
                    swaps.append((row[NAMES.index(name)], at, max(cheaper)[1]))
            if not swaps:
                break
            _, at, name = max(swaps)
            edges[at] = name, edges[at][1]
            genotype = Genotype(normal=tuple(edges[: 2 * NODES]), reduce=tuple(edges[2 * NODES :]))
        raise InputError(
            f"No cells meet {list(self.limits)[over]}: the least is about {price[over]:,.{over}f}. "
            "Raise it, or lower channels or layers."
        )

    def describe(self, genome: Genome) -> tuple[float, np.ndarray]:
        """For the predictor: the size, and the structure of both cells."""
        genotype, sizes = self.decode(genome), self.prices["table"].numpy()[0]
        parts = [
            described(
                [
                    Edge(source, 2 + at // 2, NAMES.index(name), sizes[kind, 0, NAMES.index(name)])
                    for at, (name, source) in enumerate(edges)
                ],
                inputs=2,
                outputs=NODES,
                nodes=2 + NODES,
                operations=len(NAMES),
            )
            for kind, edges in enumerate((genotype.normal, genotype.reduce))
        ]
        return sum(size for size, _ in parts), np.concatenate([features for _, features in parts])
