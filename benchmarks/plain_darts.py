"""DARTS's networks as they are usually written, from stock layers. The baseline of benchmarks and tests."""

import torch
from torch import nn

NAMES = ["none", "max_pool_3x3", "avg_pool_3x3", "skip_connect"]
NAMES += ["sep_conv_3x3", "sep_conv_5x5", "dil_conv_3x3", "dil_conv_5x5"]


class Zero(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.stride = stride

    def forward(self, x):
        return 0 * x[:, :, :: self.stride, :: self.stride]


class Reduce(nn.Module):
    def __init__(self, inputs, outputs, affine):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(inputs, outputs // 2, 1, 2, bias=False) for _ in range(2))
        self.norm = nn.BatchNorm2d(outputs, affine=affine)

    def forward(self, x):
        x = x.relu()
        return self.norm(torch.cat([self.convs[0](x), self.convs[1](x[:, :, 1:, 1:])], 1))


def unit(inputs, outputs, affine, *depthwise):
    pointwise = nn.Conv2d(inputs, outputs, 1, bias=False)
    return nn.Sequential(nn.ReLU(), *depthwise, pointwise, nn.BatchNorm2d(outputs, affine=affine))


def operation(name, width, stride, affine):
    if name == "none":
        return Zero(stride)
    if name == "skip_connect":
        return nn.Identity() if stride == 1 else Reduce(width, width, affine)
    if "pool" in name:
        pool = nn.MaxPool2d(3, stride, 1) if "max" in name else nn.AvgPool2d(3, stride, 1, count_include_pad=False)
        return pool if affine else nn.Sequential(pool, nn.BatchNorm2d(width, affine=False))
    size, gap = int(name[-1]), 1 + ("dil" in name)
    convs = (
        nn.Conv2d(width, width, size, step, gap * (size // 2), gap, width, False) for step in (stride, 1)[: 3 - gap]
    )
    return nn.Sequential(*(unit(width, width, affine, conv) for conv in convs))


class Mixed(nn.ModuleList):
    """With parts=4 it is PC-DARTS's: the first quarter of the channels is mixed, and then all are shuffled."""

    def __init__(self, width, stride, parts):
        super().__init__(operation(name, width // parts, stride, False) for name in NAMES)
        self.share, self.stride, self.parts = width // parts, stride, parts

    def forward(self, x, weights):
        if self.parts == 1:
            return sum(weight * op(x) for weight, op in zip(weights, self, strict=True))
        mixed = sum(weight * op(x[:, : self.share]) for weight, op in zip(weights, self, strict=True))
        rest = x[:, self.share :] if self.stride == 1 else nn.functional.max_pool2d(x[:, self.share :], 2)
        return nn.functional.channel_shuffle(torch.cat([mixed, rest], 1), self.parts)


class Network(nn.Module):
    """The supernet, called with a mix; or, given a genotype, the final network."""

    def __init__(self, width, layers, classes=10, genotype=None, parts=1):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 3 * width, 3, padding=1, bias=False), nn.BatchNorm2d(3 * width))
        self.older, self.newer, self.cells = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        self.genotype, self.kinds = genotype, [layer in (layers // 3, 2 * layers // 3) for layer in range(layers)]
        older, newer, affine = 3 * width, 3 * width, genotype is not None
        for reduced, reduces in zip([False, *self.kinds], self.kinds, strict=False):
            width *= 1 + reduces
            self.older.append((Reduce if reduced else unit)(older, width, affine))
            self.newer.append(unit(newer, width, affine))
            if genotype:
                edges = genotype.reduce if reduces else genotype.normal
                cell = [operation(name, width, 1 + (reduces and source < 2), True) for name, source in edges]
            else:
                cell = [Mixed(width, 1 + (reduces and at < 2), parts) for node in range(2, 6) for at in range(node)]
            self.cells.append(nn.ModuleList(cell))
            older, newer = newer, 4 * width
        self.head = nn.Linear(newer, classes)

    def forward(self, x, mix=None, edge_weights=None):
        older = newer = self.stem(x)
        for first, second, cell, reduces in zip(self.older, self.newer, self.cells, self.kinds, strict=True):
            nodes, kind, at = [first(older), second(newer)], int(reduces), 0
            for node in range(4):
                if self.genotype:
                    edges = self.genotype.reduce if reduces else self.genotype.normal
                    parts = [cell[edge](nodes[edges[edge][1]]) for edge in (2 * node, 2 * node + 1)]
                else:
                    parts = [cell[at + source](value, mix[kind, at + source]) for source, value in enumerate(nodes)]
                    if edge_weights is not None:
                        parts = [edge_weights[kind, at + source] * part for source, part in enumerate(parts)]
                at += len(nodes)
                nodes.append(sum(parts))
            older, newer = newer, torch.cat(nodes[2:], 1)
        return self.head(newer.mean((2, 3)))
