"""A network with every operation on every edge. It owns no architecture weights: each pass is given a mix.

It computes what DARTS's supernet does with less work. `none` is skipped; a node's ReLU and pools serve all its edges;
the edges that leave a node run side by side, as one grouped convolution; and each mixing weight is the scale of its
operation's last batch norm.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from a3d.models.cells import CellNetwork, Stem, stride
from a3d.models.genotype import NODES, Edges, Genotype
from a3d.models.operations import OPERATIONS, Halving, tidy

SOURCES = [source for node in range(NODES) for source in range(2 + node)]
"""The source node of each edge, node by node."""
FAN_IN = [2 + node for node in range(NODES)]
MIX = (2, len(SOURCES), 1 + len(OPERATIONS))
"""A mix has a weight per kind of cell (normal, reduce), edge and operation, with `none` first."""
_SIDE_BY_SIDE = 2**20
"""Bytes up to which a CPU gains by running edges together. Beyond that they leave its cache."""
_SKIP = list(OPERATIONS).index("skip_connect")
_TARGETS = [node for node, count in enumerate(FAN_IN) for _ in range(count)]
_LEAVING = [[edge for edge, origin in enumerate(SOURCES) if origin == source] for source in range(1 + NODES)]


class Supernet(CellNetwork):
    """With `parts`, only that fraction of the channels is mixed, as in PC-DARTS."""

    def __init__(
        self, colours: int, classes: int, channels: int, layers: int, stem: Stem = "cifar", parts: int = 1
    ) -> None:
        super().__init__(partial(MixedCell, parts), colours, classes, channels, layers, stem, affine=False)

    def forward(self, images: Tensor, mix: Tensor, sparse: bool = False) -> Tensor:
        """If `sparse`, an operation whose weight is zero is not run, and so gets no gradient."""
        used = (mix != 0 if sparse else torch.ones(MIX)).flatten().tolist()
        weights = [weight if runs else None for weight, runs in zip(mix.flatten().split(1), used, strict=True)]
        plans = [[_plan(weights, kind, edges) for edges in _LEAVING] for kind in range(2)]
        return super().forward(images, plans, mix.sum(2))


Plan = dict[tuple[int, ...], dict[int, list[Tensor]]]
"""For one source node: by a set of its edges, the operations that run on just those, with a weight for each."""


def _plan(weights: list[Tensor | None], kind: int, leaving: list[int]) -> Plan:
    plan: Plan = {}
    for at in range(len(OPERATIONS)):
        column = {edge: weights[(kind * MIX[1] + edge) * MIX[2] + 1 + at] for edge in leaving}
        if running := {edge: weight for edge, weight in column.items() if weight is not None}:
            plan.setdefault(tuple(running), {})[at] = list(running.values())
    return plan


class MixedCell(nn.Module):
    def __init__(self, parts: int, channels: int, reduces: bool) -> None:
        super().__init__()
        self.kind, self.parts, self.width = int(reduces), parts, channels // parts
        self.edges = nn.ModuleList(
            _operations(self.width, stride(source, reduces=reduces), pools=edge == _LEAVING[source][0])
            for edge, source in enumerate(SOURCES)
        )

    def forward(self, nodes: list[Tensor], plans: list[list[Plan]], totals: Tensor) -> Tensor:
        sums, nodes = dict[int, Tensor](), list(nodes)
        for source, plan in enumerate(plans[self.kind]):
            for edge, part in self._leaving(source, nodes[source], plan):
                sums[_TARGETS[edge]] = sums[_TARGETS[edge]] + part if _TARGETS[edge] in sums else part
            if source:
                node, weights = tidy(sums.pop(source - 1)), totals[self.kind].split(FAN_IN)[source - 1]
                nodes.append(self._rejoined(node, nodes, weights) if self.parts > 1 else node)
        return torch.cat(nodes[2:], 1)

    def _leaving(self, source: int, node: Tensor, plan: Plan) -> Iterator[tuple[int, Tensor]]:
        """What each edge from this node adds to its target."""
        owner: Any = self.edges[_LEAVING[source][0]]
        node = (node[:, : self.width] if self.parts > 1 else node).contiguous(memory_format=torch.channels_last)
        free, used = range(_SKIP + isinstance(owner[_SKIP], nn.Identity)), {at for ops in plan.values() for at in ops}
        values = {at: owner[at](node) for at in free if at in used}
        rectified = tidy(node.relu()) if used - values.keys() else node
        size = max(1, _SIDE_BY_SIDE // node.nbytes) if node.is_cpu else NODES
        for group, table in plan.items():
            for first in range(0, len(group), size):
                edges: list[Any] = [self.edges[edge] for edge in group[first : first + size]]
                weights = {at: _joined(column[first : first + size]) for at, column in table.items()}
                outputs = _fan(edges, weights, values, rectified)
                yield from zip(
                    group[first:], outputs.split(self.width, 1) if len(edges) > 1 else [outputs], strict=False
                )

    def _rejoined(self, mixed: Tensor, nodes: list[Tensor], weights: Tensor) -> Tensor:
        """The other channels pass each edge at its whole weight. Then the channels are shuffled."""
        rests = [node[:, self.width :] for node in nodes]
        rests[:2] = [F.max_pool2d(rest, 2, ceil_mode=True) if self.kind else rest for rest in rests[:2]]
        first, *rest = (weight * rest for weight, rest in zip(weights, rests, strict=True))
        groups = torch.cat([mixed, sum(rest, first)], 1).permute(0, 2, 3, 1).unflatten(3, (self.parts, -1))
        return tidy(groups.mT.flatten(3).permute(0, 3, 1, 2))


def _operations(channels: int, stride: int, *, pools: bool) -> nn.ModuleList:
    """Only the first edge from a node has pools: their batch norms have no weights, so all would be alike."""
    modules = [make(channels, stride, False) for make in OPERATIONS.values()]
    normed = (nn.Sequential(pool, nn.BatchNorm2d(channels, affine=False)) for pool in modules[:_SKIP])
    return nn.ModuleList([*(pool if pools else nn.Identity() for pool in normed), *modules[_SKIP:]])


def _fan(edges: list[Any], weights: dict[int, Tensor], values: dict[int, Tensor], rectified: Tensor) -> Tensor:
    """The outputs of several edges from one node, side by side. `values` are the operations without weights."""
    total, repeated = None, _joined([rectified] * len(edges), 1) if max(weights) > _SKIP else rectified
    for at in sorted(weights, reverse=True):
        modules, scale = [edge[at] for edge in edges], weights[at].repeat_interleave(rectified.shape[1])
        if at in values:
            part, scale = _joined([values[at]] * len(edges), 1), scale.to(rectified.dtype).view(-1, 1, 1)
            total = part * scale if total is None else total.addcmul_(part, scale)
        else:
            part = _halved(modules, rectified, scale) if at == _SKIP else _separable(modules, repeated, scale)
            total = part if total is None else total.add_(part)
    assert total is not None
    return tidy(total)


def _halved(halvings: list[Halving], features: Tensor, scale: Tensor) -> Tensor:
    """Each is a strided 2x2 convolution, with half its outputs from the first pixel and half from the last."""
    taps = [(half.even, [0, 1, 0, 1]) if first else (half.odd, [1, 0, 1, 0]) for half in halvings for first in (1, 0)]
    kernel = torch.cat([F.pad(conv.weight, padding) for conv, padding in taps])
    features = F.pad(features, [0, features.shape[3] % 2, 0, features.shape[2] % 2])
    return _normed(partial(F.conv2d, features, stride=2), kernel, [half.norm for half in halvings], scale)


def _separable(operations: list[nn.Sequential], features: Tensor, scale: Tensor) -> Tensor:
    """Their layers come in runs of ReLU, depthwise, pointwise and batch norm. The first ReLU has been applied."""
    layers: list[Any] = list(zip(*operations, strict=True))
    for first in range(0, len(layers), 4):
        _, depthwise, pointwise, norms = layers[first : first + 4]
        kernel, mixer = (_joined([conv.weight for conv in convs]) for convs in (depthwise, pointwise))
        features = depthwise[0].convolve(features.relu_() if first else features, kernel)
        last = first + 4 == len(layers)
        features = _normed(partial(F.conv2d, features, groups=len(operations)), mixer, norms, scale if last else None)
    return features


def _normed(convolve: Callable[..., Tensor], kernel: Tensor, norms: Sequence[Any], scale: Tensor | None) -> Tensor:
    """A convolution, then several edges' batch norms as one. In eval mode they are folded into its kernel."""
    means, variances = [norm.running_mean for norm in norms], [norm.running_var for norm in norms]
    mean, variance, norm = _joined(means), _joined(variances), norms[0]
    if not norm.training:
        factor = (variance + norm.eps).rsqrt() * (1 if scale is None else scale)
        return convolve(kernel * factor.view(-1, 1, 1, 1), -mean * factor)
    result = F.batch_norm(convolve(kernel), mean, variance, scale, None, True, norm.momentum, norm.eps)
    if len(norms) > 1:
        torch._foreach_copy_([*means, *variances], [*mean.chunk(len(norms)), *variance.chunk(len(norms))])
    return result


def _joined(tensors: list[Tensor], axis: int = 0) -> Tensor:
    return torch.cat(tensors, axis) if len(tensors) > 1 else tensors[0]


def derive(mix: Tensor) -> Genotype:
    """Each node keeps its two strongest edges, and each of those its strongest operation other than `none`."""

    def wiring(table: Tensor) -> Edges:
        edges, names = [], list(OPERATIONS)
        for incoming in table[:, 1:].split(FAN_IN):
            strength, best = incoming.max(1)
            kept = strength.argsort(descending=True, stable=True)[:2].tolist()
            edges += [(names[best[source]], source) for source in kept]
        return tuple(edges)

    return Genotype(normal=wiring(mix[0]), reduce=wiring(mix[1]))


def path(genotype: Genotype) -> Tensor:
    """The mix of zeros and ones that runs these cells."""
    mix = torch.zeros(MIX)
    for kind, edges in enumerate((genotype.normal, genotype.reduce)):
        for at, (name, source) in enumerate(edges):
            mix[kind, sum(FAN_IN[: at // 2]) + source, 1 + list(OPERATIONS).index(name)] += 1
    return mix
